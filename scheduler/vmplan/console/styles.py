"""The colours of states and loads, which all views share."""

from vmplan.cluster.record import VMState

STYLES = {
    "applying": "cyan",
    "done": "green",
    "error": "red",
    "timeout": "magenta",
    "proposed": "yellow",
    "cancelled": "dim",
    "moving": "cyan",
    "blocked": "red",
    "cached": "green",
    "downloading": "cyan",
    "unknown": "magenta",
    "absent": "dim",
}
"""By the state of an action, a plan, a drain or a host's copy of an image."""
VM_STYLES = {
    VMState.WAITING: "yellow",
    VMState.STARTING: "cyan",
    VMState.RUNNING: "green",
    VMState.PAUSED: "magenta",
    VMState.OFF: "dim",
    VMState.PARKED: "red",
}


def load_style(load: float, normal: str) -> str:
    """Red above a load of 1, yellow from 0.9, and otherwise `normal`."""
    if load > 1:
        return "red"
    return "yellow" if load >= 0.9 else normal
