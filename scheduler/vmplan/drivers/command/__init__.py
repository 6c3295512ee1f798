"""The command driver: an operator's own programs do the actions."""

from vmplan.drivers.command.driver import open_driver

__all__ = ["open_driver"]
