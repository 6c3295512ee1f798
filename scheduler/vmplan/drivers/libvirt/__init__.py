"""The libvirt driver.

- `driver` hands each action to `deploy`, `start`, `shutdown`, `migration`, `reboot` or `resize`.
  `abort` stops an action, and `outcome` tells how one ended.
- `discovery` polls the hosts, `missing` and `inventory` turn the results into VMs, and `leftovers`
  removes stale definitions.
- Actions and discovery share one `DriverContext`. For both, `aliases` keeps one daemon from being
  seen as two hosts, and `split_brain` keeps one domain from running twice.
- `definitions`, `storage`, `images` and `hotplug` parse libvirt's XML, and `mobility` decides from
  that which hosts a domain can move to. `sizing` rewrites it for a new size.
- `cells` finds a host's NUMA cells, and `pins` reads where a domain is bound. `binding` and
  `guest_cells` rewrite its XML for the cells of an action's allocation.
- `client` runs the blocking calls of `calls`, `reading` and `pool_reader`. Only these four and
  `error_codes` import libvirt-python.
"""

import importlib.util
import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

from vmplan.drivers.fencing import Fencing
from vmplan.drivers.libvirt.archive import Archive
from vmplan.drivers.libvirt.settings import LibvirtSettings, MigrationFlag
from vmplan.errors import InputError, VmplanError
from vmplan.formats.structure import structure
from vmplan.runtime.driver import Driver

log = logging.getLogger("vmplan")


@asynccontextmanager
async def open_driver(settings: Mapping[str, Any], folder: Path) -> AsyncIterator[Driver]:
    given = structure(settings, LibvirtSettings)
    if not os.path.isdir(domains := folder / given.domains):
        raise InputError(f"domains: {domains} is not a folder")
    # Under systemd the service may not write in the settings' folder.
    state = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    archive = folder / (given.archive or Path(state, "archive"))
    if MigrationFlag.NON_SHARED_DISK in given.migration_flags:
        log.warning("non_shared_disk has no effect; name the domains in `copy_disks`")
    await (fencing := Fencing(given.fence, folder)).check()
    if importlib.util.find_spec("libvirt") is None:
        raise VmplanError(
            "this driver needs libvirt-python; in vmplan's checkout: pip install '.[libvirt]'"
        )
    from vmplan.drivers.libvirt.driver import LibvirtDriver

    async with aclosing(LibvirtDriver(given, domains, Archive(archive), fencing)) as driver:
        yield driver
