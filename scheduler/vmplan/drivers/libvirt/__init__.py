"""The libvirt driver. Only `link` and `calls` import libvirt-python."""

import importlib.util
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from pathlib import Path
from typing import Any

from vmplan.drivers.libvirt.definitions import Definitions
from vmplan.drivers.libvirt.settings import Settings
from vmplan.errors import VmplanError
from vmplan.formats.structure import structure
from vmplan.runtime.driver import Driver


def open_driver(settings: Mapping[str, Any], folder: Path) -> AbstractAsyncContextManager[Driver]:
    given = structure(settings, Settings)
    definitions = Definitions(folder / given.domains)
    if importlib.util.find_spec("libvirt") is None:
        raise VmplanError(
            "this driver needs libvirt-python; in vmplan's checkout: pip install '.[libvirt]'"
        )
    from vmplan.drivers.libvirt.driver import LibvirtDriver

    return aclosing(LibvirtDriver(given, definitions))
