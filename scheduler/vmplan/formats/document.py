"""Reads users' files as text, and parses JSON or TOML, with limits on size and nesting."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from vmplan import values
from vmplan.errors import InputError, at

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 16

# tomllib takes quadratic time over the parts of one dotted key.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){128}""")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"


def read_text(path: Path) -> str:
    """A file in UTF-8, or in UTF-16 or UTF-32, with or without a byte order mark."""
    with at(path):
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot be read: {getattr(error, 'strerror', error)}") from None
        if len(data) > MAX_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            if b"\0" in data:
                raise InputError("it is not a text file") from None
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(f"line {line}: not valid UTF-8; save the file as UTF-8") from None


def read_document(path: Path) -> dict[str, Any]:
    """Parse a JSON or TOML file. The extension says which, or else the first character does."""
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    suffix = path.suffix.lower()
    is_json = suffix == ".json" or (suffix != ".toml" and text.lstrip().startswith("{"))
    with at(path):
        if not text.strip():
            raise InputError("it is empty")
        if not is_json and _ENDLESS_KEY.search(text):
            raise InputError(_TOO_DEEP)
        try:
            data = json.loads(text, object_pairs_hook=_object) if is_json else tomllib.loads(text)
        except RecursionError:
            raise InputError(_TOO_DEEP) from None
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise InputError(f"{place}: not valid JSON: {error.msg}") from None
        except ValueError as error:
            if "int_max_str_digits" in str(error):
                # Python's own words are advice for programmers.
                raise InputError("it holds a number with thousands of digits") from None
            kind = "JSON" if is_json else "TOML" if suffix == ".toml" else "TOML, nor JSON"
            raise InputError(f"not valid {kind}: {error}") from None
        if not isinstance(data, dict):
            raise InputError(f"it must hold an object with keys, not {values.shown(data)}")
        _check_depth(data)
        return data


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"the key {values.shown(key)} is given twice in one object")
        found[key] = value
    return found


def _check_depth(data: object) -> None:
    level = [data]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for node in level
            if isinstance(node, (dict, list))
            for child in (node.values() if isinstance(node, dict) else node)
        ]
    if level:
        raise InputError(_TOO_DEEP)
