"""XML read as a stream, within stated limits.

A document type declaration is refused, so no entity is ever defined, expanded or fetched. Memory
holds one record and one piece of input, however long the document is.
"""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser
from xml.parsers import expat

from vmplan import values
from vmplan.errors import InputError

MAX_BYTES = 1024 * 2**20
MAX_RECORD_BYTES = 16 * 2**20
MAX_DEPTH = 32
PIECE = 2**17

Source = str | bytes | Iterable[bytes]
"""Text, or bytes whole or in pieces of any size. Bytes are in the encoding that they declare."""

_WHOLE = re.compile(r"[+-]?[0-9]{1,20}")
_DECIMAL = re.compile(r"[+-]?(?:[0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?")


def document(source: Source, root: str, *, limit: int = MAX_RECORD_BYTES) -> Element:
    """A whole document of at most `limit` bytes, whose root must be called `root`."""
    tree = _Tree(root, limit, decoded=isinstance(source, str))
    for piece in _pieces(source):
        tree.feed(piece)
    top = tree.close()
    _check_depth(top, 1)
    return top


def records(source: Source, root: str, *, depth: int = 1) -> Iterator[tuple[str, Element]]:
    """Each element that is `depth` levels under the root, with its parent's name, in order.

    A fault may come to light after some records were given out: act on none before the last.
    """
    tree = _Tree(root, MAX_BYTES, decoded=isinstance(source, str))
    held = 0
    for piece in _pieces(source):
        tree.feed(piece)
        held += len(piece)
        for top in tree.holder:
            for record in _take(top, 1, depth, growing=True):
                held = 0
                yield record
        if held > MAX_RECORD_BYTES:
            raise InputError(f"one record is larger than the limit of {_size(MAX_RECORD_BYTES)}")
    yield from _take(tree.close(), 1, depth, growing=False)


def text(element: Element, path: str, default: str = "") -> str:
    """The text at `path`, without surrounding space; `default` if it is absent or blank."""
    return (element.findtext(path) or "").strip() or default


def integer(element: Element, path: str, default: int | None = None) -> int:
    """The whole number at `path`. Without a `default` it must be there."""
    found = text(element, path)
    if not found and default is not None:
        return default
    return int(_matched(_WHOLE, found, path, "a whole number"))


def number(element: Element, path: str, default: float | None = None) -> float:
    """The finite number at `path`. Without a `default` it must be there."""
    found = text(element, path)
    if not found and default is not None:
        return default
    return float(_matched(_DECIMAL, found, path, "a number"))


def _matched(pattern: re.Pattern[str], found: str, path: str, kind: str) -> str:
    if not found:
        raise InputError(f"{path} is missing")
    if not pattern.fullmatch(found):
        raise InputError(f"{path} must be {kind}, not {values.shown(found)}")
    return found


class _Tree:
    """A tree that grows in C, with no Python call for each element, and can be seen meanwhile."""

    def __init__(self, root: str, limit: int, *, decoded: bool) -> None:
        encoding = "utf-8" if decoded else None
        builder = TreeBuilder()
        self.holder = builder.start("holder", {})
        self._parser = XMLParser(target=builder, encoding=encoding)
        self._root, self._limit, self._read = root, limit, 0
        # The fast parser cannot refuse a declaration, so another reads up to the root before it.
        self._scout = expat.ParserCreate(encoding)
        self._scout.StartDoctypeDeclHandler = self._refuse_doctype
        self._scout.StartElementHandler = self._check_root
        self._in_prolog = True
        # Expat 2.6 may put off a long token, which would let the fast parser get ahead.
        if hasattr(self._scout, "SetReparseDeferralEnabled"):
            self._scout.SetReparseDeferralEnabled(False)

    def feed(self, piece: bytes) -> None:
        self._read += len(piece)
        if self._read > self._limit:
            raise InputError(f"it is larger than the limit of {_size(self._limit)}")
        with _explained():
            if self._in_prolog:
                self._scout.Parse(piece)
            self._parser.feed(piece)
        # Only the open elements can go on nesting, so this stops an endless descent at once.
        node = self.holder
        for _ in range(MAX_DEPTH + 1):
            if not len(node):
                return
            node = node[-1]
        raise _too_deep()

    def close(self) -> Element:
        if not self._read:
            raise InputError("it is empty")
        with _explained():
            if self._in_prolog:
                self._scout.Parse(b"", True)
            self._parser.close()
        return self.holder[0]

    def _refuse_doctype(self, *_: object) -> None:
        line = self._scout.CurrentLineNumber
        raise InputError(f"line {line}: a DOCTYPE is not accepted, nor are its entities; delete it")

    def _check_root(self, name: str, _: object) -> None:
        if name != self._root:
            raise InputError(f"the root element must be {self._root}, not {values.shown(name)}")
        self._in_prolog = False
        self._scout.StartElementHandler = None


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ParseError, expat.ExpatError) as error:
        line, column = (
            error.position if isinstance(error, ParseError) else (error.lineno, error.offset)
        )
        cause = expat.ErrorString(error.code)
        raise InputError(f"line {line}, column {column + 1}: not valid XML: {cause}") from None
    except (LookupError, ValueError):
        raise InputError("line 1: its encoding cannot be read; save it as UTF-8") from None


def _pieces(source: Source) -> Iterator[bytes]:
    """Pieces of one size: short ones would make the parser read a long token again and again."""
    if isinstance(source, str):
        source = source.encode(errors="surrogatepass")
    pending = bytearray()
    for chunk in [source] if isinstance(source, bytes) else source:
        for start in range(0, len(chunk), PIECE):
            pending += chunk[start : start + PIECE]
            if len(pending) >= PIECE:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending)


def _take(node: Element, level: int, depth: int, *, growing: bool) -> Iterator[tuple[str, Element]]:
    """Cut the finished records out of the tree. While it grows, a last child may be unfinished."""
    finished = node[:-1] if growing else node[:]
    del node[: len(finished)]
    for child in finished:
        if level == depth:
            _check_depth(child, level + 1)
            yield node.tag, child
        else:
            yield from _take(child, level + 1, depth, growing=False)
    if level < depth and len(node):
        yield from _take(node[0], level + 1, depth, growing=True)


def _check_depth(element: Element, level: int) -> None:
    parents = list(filter(len, [element]))
    while parents:
        level += 1
        if level > MAX_DEPTH:
            raise _too_deep()
        parents = list(filter(len, itertools.chain.from_iterable(parents)))


def _too_deep() -> InputError:
    return InputError(f"it is nested more than {MAX_DEPTH} deep")


def _size(limit: int) -> str:
    return f"{limit // 2**20:,} MiB" if limit % 2**20 == 0 else f"{limit:,} bytes"
