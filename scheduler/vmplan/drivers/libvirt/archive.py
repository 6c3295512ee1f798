"""Definitions kept in files, which outlast a VM's row in the database."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from vmplan.errors import InputError

AUTOSTART = "autostart"
CURRENT_SNAPSHOT = "current-snapshot"
_ALERTS = "alerts"


class Archive:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def keep(
        self,
        name: str,
        xml: str,
        others: Mapping[str, str] | None = None,
        marks: Mapping[str, str | None] | None = None,
    ) -> Path:
        """Write a definition and other XML to the disk for certain, and return their folder.

        Each is named for its content, so none is ever lost, and a repeat adds nothing. `marks` are
        small files that say how the domain last was; None removes one.
        """
        stem = re.sub(r"^\.|[^\w.-]", "_", name, flags=re.ASCII)[:200]
        folder = self.folder / f"{stem}.{digest(xml)}"
        files = {f"{key}.{digest(text)}.xml": text for key, text in (others or {}).items()}
        with self._failing("its definition"):
            self._put(folder, {"domain.xml": xml, **files, **(marks or {})})
            os.utime(folder)  # The newest folder is the latest definition, even after a revert.
        return folder

    def read(self, name: str) -> str:
        """A file of the archive's own; empty if there is none."""
        with self._failing(name), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return (self.folder / name).read_text()
        return ""

    def write(self, name: str, text: str) -> None:
        with self._failing(name):
            self._put(self.folder, {name: text})

    def add_alert(self, about: Path, text: str) -> None:
        """An alert about a definition's folder, which stands until someone deletes its file."""
        with self._failing("an alert"):
            self._put(self.folder / _ALERTS, {f"{about.name}.txt": text})

    def alerts(self) -> list[str]:
        found = []
        for path in sorted((self.folder / _ALERTS).glob("*.txt")):
            with contextlib.suppress(OSError):
                found.append(f"{path.read_text(errors='replace')}; then delete {path}")
        return found

    def _put(self, folder: Path, files: Mapping[str, str | None]) -> None:
        for each in (self.folder, folder):  # Definitions can hold passwords.
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, text in files.items():
            if text is None:
                (folder / name).unlink(missing_ok=True)
            else:
                _replace(folder / name, text.encode())
        for each in (folder, self.folder, self.folder.parent):
            _flush(each)

    @contextlib.contextmanager
    def _failing(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            why = f"{what} cannot be kept in {self.folder}: {error.strerror}"
            raise InputError(f"{why}; see the setting `archive`") from None


def autostart_mark(autostart: bool) -> dict[str, str | None]:
    return {AUTOSTART: "" if autostart else None}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _replace(path: Path, content: bytes) -> None:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        _flush(Path(name))
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
