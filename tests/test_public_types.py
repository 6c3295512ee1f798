"""Every type that a caller can come to hold imports from `vmplan`, and type checkers know it."""

import ast
import inspect
import re
import typing
from pathlib import Path

import vmplan

_ONLY_TAKEN = {"Store", "Options"}
"""Those of `open`'s `database`, and of the keywords of `Action.deploy` and the like."""


def public(name):
    return not name.startswith("_") or name in ("__aenter__", "__anext__")


def classes_in(annotation):
    if isinstance(annotation, type) and not typing.get_args(annotation):
        yield annotation
    elif isinstance(annotation, list):
        for each in annotation:
            yield from classes_in(each)
    elif typing.get_origin(annotation) is not typing.Literal:
        origin = typing.get_origin(annotation)
        yield from classes_in([*filter(None, [origin]), *typing.get_args(annotation)])


def annotations_of(value):
    """Those of a function, or of a class's public attributes, properties and methods."""
    names = {"VM": vmplan.VM, "Facts": vmplan.Facts, "CollectorRegistry": object}
    if not isinstance(value, type):
        return list(typing.get_type_hints(value, localns=names).values())
    hints = typing.get_type_hints(value, localns=names)
    found = [hint for name, hint in hints.items() if public(name)]
    for name, member in inspect.getmembers(value):
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if public(name) and inspect.isfunction(function):
            found += annotations_of(function)
    return found


def test_every_type_that_public_names_lead_to_is_public():
    exported = [getattr(vmplan, name) for name in vmplan.__all__]
    ours = [value for value in exported if value.__module__.startswith("vmplan")]
    missing = {
        f"{kind.__module__}.{kind.__name__}"
        for value in ours
        for kind in classes_in(annotations_of(value))
        if kind.__module__.startswith("vmplan") and kind.__name__ not in _ONLY_TAKEN
        if getattr(vmplan, kind.__name__, None) is not kind
    }
    assert vmplan.Controller in ours
    assert missing == set()


def test_type_checkers_see_the_same_names_as_programs():
    tree = ast.parse(Path(vmplan.__file__).read_text("utf-8"))
    imported = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)}
    assert imported - {None} == set(vmplan.__all__)


def test_the_manual_lists_every_kind_of_wait():
    text = (Path(__file__).parents[1] / "docs/rules.md").read_text("utf-8")
    rows = re.findall(r"^\| (`.*?`) \|", text.partition("| `kind` |")[2].partition("\n\n")[0], re.M)
    assert set(re.findall(r"\w+", " ".join(rows))) == set(typing.get_args(vmplan.WaitKind))
