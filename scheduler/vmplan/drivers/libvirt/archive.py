"""An archive of domain definitions in files, which outlive a VM's row in the database."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from vmplan.drivers.files import fsync, replace_file
from vmplan.errors import InputError

CURRENT_SNAPSHOT = "current-snapshot"
_ALERTS = "alerts"


class Archive:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(
        self,
        name: str,
        xml: str,
        others: Mapping[str, str] | None = None,
        marks: Mapping[str, str | None] | None = None,
    ) -> Path:
        """Durably write a definition and related XML, and return the folder that has them.

        Names include a checksum of the content, so no version is overwritten and a repeat adds
        nothing. `marks` are small files that record the domain's last state. A mark of None is
        removed.
        """
        stem = re.sub(r"^\.|[^\w.-]", "_", name, flags=re.ASCII)[:200]
        folder = self.folder / f"{stem}.{digest(xml)}"
        files = {f"{key}.{digest(text)}.xml": text for key, text in (others or {}).items()}
        with self._reporting_errors("its definition"):
            self._put(folder, {"domain.xml": xml, **files, **(marks or {})})
            os.utime(folder)  # The newest folder is the latest definition, even after a revert.
        return folder

    def read(self, name: str) -> str:
        """Read a top-level file of the archive. Returns an empty string if it is missing."""
        with self._reporting_errors(name):
            try:
                return (self.folder / name).read_text()
            except (FileNotFoundError, NotADirectoryError):
                return ""

    def write(self, name: str, text: str) -> None:
        with self._reporting_errors(name):
            self._put(self.folder, {name: text})

    def add_alert(self, about: Path, text: str) -> None:
        """Store an alert about a definition's folder. It lasts until its file is deleted."""
        with self._reporting_errors("an alert"):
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
                replace_file(folder / name, text.encode(), mode=0o600, durable=True)
        for each in (folder, self.folder, self.folder.parent):
            fsync(each)

    @contextlib.contextmanager
    def _reporting_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            why = f"{what} cannot be kept in {self.folder}: {error.strerror}"
            raise InputError(f"{why}; see the setting `archive`") from None


def autostart_mark(autostart: bool) -> dict[str, str | None]:
    return {"autostart": "" if autostart else None}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
