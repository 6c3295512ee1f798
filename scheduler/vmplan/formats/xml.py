"""Reads XML as a stream, with limits on size and nesting.

A document type declaration is refused, so no entity is ever defined, expanded or fetched.

`document` reads all or nothing. `records` cuts a long document into its records and parses each
alone, so a fault inside one spoils no other, and memory holds little more than one record.
"""

import codecs
import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple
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

# Inside these three, `<` starts no tag.
_OPAQUE = rb"<!\[CDATA\[[^\]]*+(?:\](?!\]>)[^\]]*+)*\]\]>|<!--.*?-->|<\?.*?\?>"
_ANY_NAME = rb"[^\s<>/!?]++"
_TAG = re.compile(rb"<(/?)(%b)[^<>\"']*+(?:(?:\"[^<\"]*+\"|'[^<']*+')[^<>\"']*+)*>" % _ANY_NAME)
_OPAQUE_OR_TAG = re.compile(_OPAQUE + b"|" + _TAG.pattern, re.DOTALL)
_PLAIN_NAME = re.compile(rb"[A-Za-z_][A-Za-z0-9_]*")


class Record(NamedTuple):
    parent: str
    element: Element
    """If the record is malformed, only what came before the error."""
    fault: str
    """Why the record is malformed. Empty if it is not."""


def document(source: Source, root: str, *, limit: int = MAX_RECORD_BYTES) -> Element:
    """A whole document of at most `limit` bytes, whose root must be called `root`."""
    encoding = "utf-8" if isinstance(source, str) else None
    # ElementTree cannot refuse a DOCTYPE, so a second parser checks the prolog first.
    validator, tree, size = _Validator(root, encoding), _Tree(encoding), 0
    with _as_input_errors():
        for piece in _pieces(source):
            if (size := size + len(piece)) > limit:
                raise _too_large(limit)
            if validator.in_prolog:
                validator.feed(piece)
            tree.feed(piece)
        if not size:
            raise InputError("it is empty")
        if validator.in_prolog:
            validator.feed(b"", last=True)
        return tree.close()


def records(source: Source, root: str, *, depth: int = 1) -> Iterator[Record]:
    """Each element that is `depth` levels under the root, in order. At 0 that is the root itself.

    Names within a record are taken as they are written, with no namespaces. A fault between
    records, or a record with no end, raises `InputError`, perhaps after some were yielded. So read
    all the records before acting on any.
    """
    pieces = _pieces(source)
    first = next(pieces)
    pieces = itertools.chain([first], pieces)
    if wide := first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        pieces = (part.encode() for part in codecs.iterdecode(pieces, "utf-16"))
    scanner = _TagScanner(pieces)
    validator = _Validator(root, "utf-8" if wide or isinstance(source, str) else None)
    parents = [""]
    with _as_input_errors():
        while (tag := scanner.next_tag(_ANY_NAME)) is not None:
            validator.feed(scanner.cut(tag.start))
            name = tag.name.decode(validator.encoding or "utf-8", "replace")
            if tag.nesting >= 0 and len(parents) > depth:
                if depth == 0:
                    validator.feed(b"<%b/>" % tag.name)
                raw = scanner.cut(scanner.end_of(tag))
                validator.skip(raw)
                yield Record(parents[-1], *_read_record(raw, name, validator.encoding))
            else:
                validator.feed(scanner.cut(scanner.position))
                if tag.nesting > 0:
                    parents.append(name)
                elif tag.nesting < 0 and len(parents) > 1:
                    parents.pop()
        validator.feed(scanner.rest(), last=True)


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


class _Validator:
    """A parser that builds nothing. It checks the root's name, and refuses a DOCTYPE."""

    def __init__(self, root: str, encoding: str | None) -> None:
        self.encoding = encoding
        self.in_prolog = True
        self._root = root
        self._parser = expat.ParserCreate(encoding)
        self._parser.XmlDeclHandler = self._note_encoding
        self._parser.StartDoctypeDeclHandler = self._refuse_doctype
        self._parser.StartElementHandler = self._check_root
        # Expat 2.6 may put off a long token, which would let another parser get ahead.
        if hasattr(self._parser, "SetReparseDeferralEnabled"):
            self._parser.SetReparseDeferralEnabled(False)

    def feed(self, piece: bytes, *, last: bool = False) -> None:
        self._parser.Parse(piece, last)

    def skip(self, raw: bytes) -> None:
        """Feed blanks in place of `raw`, so that a later fault keeps its line and column."""
        self.feed(b"\n" * raw.count(b"\n") + b" " * (len(raw) - raw.rfind(b"\n") - 1))

    def _note_encoding(self, _version: str, encoding: str | None, _standalone: int) -> None:
        self.encoding = self.encoding or encoding

    def _refuse_doctype(self, *_: object) -> None:
        line = self._parser.CurrentLineNumber
        raise InputError(f"line {line}: a DOCTYPE is not accepted, nor are its entities; delete it")

    def _check_root(self, name: str, _: object) -> None:
        if name != self._root:
            raise InputError(f"the root element must be {self._root}, not {values.shown(name)}")
        self.in_prolog = False
        self._parser.StartElementHandler = None


class _Tree:
    """ElementTree's C parser, with access to the partial tree while it is being fed."""

    def __init__(self, encoding: str | None) -> None:
        builder = TreeBuilder()
        self.holder = builder.start("holder", {})
        self._parser = XMLParser(target=builder, encoding=encoding)

    def feed(self, piece: bytes) -> None:
        self._parser.feed(piece)
        # Only the open elements can go on nesting, so this stops an endless descent at once.
        node = self.holder
        for _ in range(MAX_DEPTH + 1):
            if not len(node):
                return
            node = node[-1]
        raise _too_deep()

    def close(self) -> Element:
        self._parser.close()
        _check_depth(self.holder[0])
        return self.holder[0]


class _Tag(NamedTuple):
    name: bytes
    start: int
    nesting: int
    """1 if it opens an element, -1 if it closes one, and 0 if it does both."""


class _TagScanner:
    """Finds tags in a stream without parsing it. Positions count from the last cut."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.position = 0
        self._pieces, self._held, self._read = pieces, bytearray(), 0

    def next_tag(self, name: bytes) -> _Tag | None:
        """Advance past the next tag whose name matches a pattern. None at the end of the stream."""
        others = _all_but(name)
        while True:
            while passed := others.match(self._held, self.position):
                self.position = passed.end()
            if found := _TAG.match(self._held, self.position):
                # The stream may have stopped just after a tag of another name.
                if re.fullmatch(name, found[2]):
                    self.position = found.end()
                    nesting = -1 if found[1] else int(not found[0].endswith(b"/>"))
                    return _Tag(bytes(found[2]), found.start(), nesting)
                self.position = found.end()
            elif not self._read_more():
                return None

    def end_of(self, tag: _Tag) -> int:
        """Advance to the end of the element that `tag` opened, and return that position."""
        name, level = re.escape(tag.name), tag.nesting
        while level:
            if (inner := self.next_tag(name)) is None:
                shown = values.shown(tag.name.decode(errors="replace"))
                offset = self._read - len(self._held) + 1
                raise InputError(f"byte {offset:,}: not valid XML: the element {shown} never ends")
            level += inner.nesting
        return self.position

    def cut(self, end: int) -> bytes:
        front = bytes(self._held[:end])
        del self._held[:end]
        self.position -= end
        return front

    def rest(self) -> bytes:
        if not self._read:
            raise InputError("it is empty")
        return self.cut(len(self._held))

    def _read_more(self) -> bool:
        """Read enough to double the unscanned bytes, so that a long token takes linear time."""
        before, wanted = self._read, len(self._held) - self.position
        for piece in self._pieces:
            self._held += piece
            self._read += len(piece)
            if self._read > MAX_BYTES:
                raise _too_large(MAX_BYTES)
            if self._read - before > wanted:
                break
        return self._read > before


@functools.lru_cache(64)
def _all_but(name: bytes) -> re.Pattern[bytes]:
    """Matches text, and any finished markup that is not a tag whose name matches `name`."""
    other_tag = rb"<(?!!\[CDATA\[|!--|\?|/?%b[\s/>])[^<]*+(?=<)" % name
    return re.compile(rb"(?:%b|%b|[^<]++){1,1000}" % (other_tag, _OPAQUE), re.DOTALL)


def _read_record(raw: bytes, name: str, encoding: str | None) -> tuple[Element, str]:
    if len(raw) > MAX_RECORD_BYTES:
        return _parse(raw[:PIECE], name, encoding)[0], str(_too_large(MAX_RECORD_BYTES))
    element, fault = _parse(raw, name, encoding)
    if not fault:
        return element, ""
    # Expat knows only the names of XML's 4th edition, and takes a colon for a namespace. Other
    # parsers allow more, so try again with an alias for each unusual name.
    aliases: dict[bytes, bytes] = {}

    def plain(found: re.Match[bytes]) -> bytes:
        if (tag := found[2]) is None:
            return found[0]
        if not _PLAIN_NAME.fullmatch(tag):
            tag = aliases.setdefault(tag, b"_.%d" % len(aliases))
        return b"<%b%b%b>" % (found[1], tag, b"/" if found[0].endswith(b"/>") else b"")

    element, fault = _parse(_OPAQUE_OR_TAG.sub(plain, raw), name, encoding)
    names = {
        new.decode(): old.decode(encoding or "utf-8", "replace") for old, new in aliases.items()
    }
    for inner in element.iter():
        inner.tag = names.get(inner.tag, inner.tag)
    return element, fault


def _parse(raw: bytes, name: str, encoding: str | None) -> tuple[Element, str]:
    tree = _Tree(encoding)
    try:
        for start in range(0, len(raw), PIECE):
            tree.feed(raw[start : start + PIECE])
        return tree.close(), ""
    except ParseError as error:
        fault = f"not valid XML: {expat.ErrorString(error.code)}"
    except InputError as error:
        fault = str(error)
    return next(iter(tree.holder), Element(name)), fault


@contextlib.contextmanager
def _as_input_errors() -> Iterator[None]:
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
    """Re-chunk the input to about `PIECE` bytes. Small chunks make expat rescan long tokens."""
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


def _check_depth(element: Element) -> None:
    parents, level = list(filter(len, [element])), 1
    while parents:
        level += 1
        if level > MAX_DEPTH:
            raise _too_deep()
        parents = list(filter(len, itertools.chain.from_iterable(parents)))


def _too_deep() -> InputError:
    return InputError(f"it is nested more than {MAX_DEPTH} deep")


def _too_large(limit: int) -> InputError:
    size = f"{limit // 2**20:,} MiB" if limit % 2**20 == 0 else f"{limit:,} bytes"
    return InputError(f"it is larger than the limit of {size}")
