"""Files of queues and quotas, and of applications."""

from pathlib import Path

import attrs

from vmplan.errors import InputError, at
from vmplan.formats.document import read_document
from vmplan.formats.settings_file import TenancySettings, read_settings
from vmplan.formats.structure import structure
from vmplan.tenants.application import Application


@attrs.frozen
class _Applications:
    applications: list[Application]


def read_tenancy(path: Path) -> TenancySettings:
    """Queues and quotas, from a file of their own or from the service's settings file."""
    data = read_document(path)
    if "database" in (key.strip().lower() for key in data):
        tenancy: TenancySettings = read_settings(path)
    else:
        with at(path):
            tenancy = structure(data, TenancySettings)
    if tenancy.queues is None and tenancy.quotas is None:
        raise InputError(f"{path}: it has neither queues nor quotas")
    return tenancy


def read_applications(path: Path) -> list[Application]:
    data = read_document(path)
    with at(path):
        if not (applications := structure(data, _Applications).applications):
            raise InputError("it has no applications")
        return applications
