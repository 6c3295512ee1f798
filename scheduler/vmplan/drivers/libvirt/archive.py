"""Definitions kept in files, which outlast a VM's row in the database."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from vmplan.errors import InputError


class Archive:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, name: str, xml: str, others: Mapping[str, str] | None = None) -> Path:
        """Write a definition and other XML to the disk for certain, and return their folder.

        Each is named for its content, so nothing is ever replaced, and a repeat adds nothing.
        """
        stem = re.sub(r"^\.|[^\w.-]", "_", name, flags=re.ASCII)[:200]
        folder = self._folder / f"{stem}.{_digest(xml)}"
        files = {f"{key}.{_digest(text)}.xml": text for key, text in (others or {}).items()}
        try:
            for each in (self._folder, folder):  # Definitions can hold passwords.
                each.mkdir(mode=0o700, parents=True, exist_ok=True)
            for file_name, text in {"domain.xml": xml, **files}.items():
                _write(folder / file_name, text.encode())
            os.utime(folder)  # The newest folder is the latest definition, even after a revert.
            for each in (folder, self._folder, self._folder.parent):
                _flush(each)
        except OSError as error:
            why = f"its definition cannot be kept in {self._folder}: {error.strerror}"
            raise InputError(f"{why}; see the setting `archive`") from None
        return folder


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _write(path: Path, content: bytes) -> None:
    # Not truncated: whatever it holds is the same content, or the start of it.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(content)
    _flush(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
