"""Files of queues and quotas, and of applications."""

from pathlib import Path

import attrs

from vmplan.errors import InputError, at
from vmplan.formats.document import read_document
from vmplan.formats.settings_file import TenantScheduler, read_settings
from vmplan.formats.structure import structure
from vmplan.tenants.application import Application


@attrs.frozen
class _Applications:
    applications: list[Application]


def read_sharing(path: Path) -> TenantScheduler:
    """From a file of their own, or from the service's settings."""
    data = read_document(path)
    if "database" in (key.strip().lower() for key in data):
        sharing: TenantScheduler = read_settings(path)
    else:
        with at(path):
            sharing = structure(data, TenantScheduler)
    if sharing.queues is None and sharing.quotas is None:
        raise InputError(f"{path}: it has neither queues nor quotas")
    return sharing


def read_applications(path: Path) -> list[Application]:
    data = read_document(path)
    with at(path):
        if not (applications := structure(data, _Applications).applications):
            raise InputError("it has no applications")
        return applications
