"""A Griffe extension by which the API page shows plain types and defaults.

The source has `size: Size = attrs.field(factory=dict)`, where `Size` is a private alias of an
`Annotated` type. The page shows that as `size: Mapping[str, float] = {}`.
"""

import dataclasses

import griffe

_EMPTY = {"dict": "{}", "list": "[]"}


class PlainSignatures(griffe.Extension):
    def on_package(self, *, pkg, **_):
        self._package = pkg
        public = [
            member.final_target if member.is_alias else member
            for module in (pkg, pkg["testing"])
            for name, member in module.members.items()
            if not name.startswith("_") and (module.imports.get(name) or "").startswith(pkg.name)
        ]
        self._public = {each.path for each in public}
        for each in public:
            for owner in (each, *(each.mro() if each.is_class else ())):
                for member in (owner, *owner.members.values()):
                    self._simplify(member)

    def _simplify(self, member):
        if member.is_attribute:
            member.annotation = self._plain(member.annotation)
            member.value = None if _is_set_in_init(member) else self._plain(_default(member.value))
        elif member.is_function:
            for function in (member, *(member.overloads or ())):
                function.returns = self._plain(function.returns)
                for parameter in function.parameters:
                    parameter.annotation = self._plain(parameter.annotation)
                    parameter.default = self._plain(parameter.default)

    def _plain(self, expression):
        """An expression without `Annotated`, and with private aliases and constants spelt out."""
        match expression:
            case list():
                return [self._plain(each) for each in expression]
            case griffe.ExprSubscript(canonical_path="typing.Annotated"):
                return self._plain(expression.slice.elements[0])
            case griffe.ExprName() | griffe.ExprAttribute():
                value = self._private_value(expression.canonical_path)
                return expression if value is None else self._plain(value)
            case griffe.Expr():
                names = (field.name for field in dataclasses.fields(expression))
                parts = {name: self._plain(getattr(expression, name)) for name in names}
                return dataclasses.replace(expression, **parts)
        return expression

    def _private_value(self, path):
        """The value of one of the package's private aliases or constants. None for other names."""
        package, _, inner = path.partition(".")
        if package != self._package.name or path in self._public:
            return None
        try:
            found = self._package[inner]
        except KeyError:  # A type parameter, or a name in a function's scope.
            return None
        is_constant = found.is_attribute and found.parent.is_module
        return found.value if is_constant and not isinstance(found.value, griffe.ExprCall) else None


def _is_set_in_init(attribute):
    """Whether an attribute's value is an expression inside `__init__`, and so is no default."""
    init = attribute.parent.members.get("__init__")
    return init is not None and init.lineno <= attribute.lineno <= init.endlineno


def _default(value):
    """The default that `attrs.field(...)` or `attrs.Factory(...)` gives, or None if it has none."""
    match value:
        case griffe.ExprCall(canonical_path="attrs.Factory", arguments=[factory]):
            return _made_by(factory)
        case griffe.ExprCall(canonical_path="attrs.field"):
            given = {keyword.name: keyword.value for keyword in value.arguments}
            return _made_by(given["factory"]) if "factory" in given else given.get("default")
    return value


def _made_by(factory):
    return _EMPTY.get(str(factory), f"{factory}()")
