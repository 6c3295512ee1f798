"""The demo's live view: what each host downloads and boots, above the controller's own status."""

import math

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from vmplan.console.layout import Row, bar, fitted, table
from vmplan.console.status_view import StatusView
from vmplan.plan.action import Operation
from vmplan.simulation.frames import Frame, HostFrame
from vmplan.values import counted, span

_WIDE = 120
"""From this width on, there is room for longer bars and for the VMs' names."""
_MIN_STATUS_HEIGHT = 10


class FarmView:
    def __init__(self, frame: Frame, height: int) -> None:
        self._frame = frame
        self._height = height

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        status, width, ascii_only = self._frame.status, options.max_width, options.ascii_only
        title = f"Simulated: the busy farm under vmplan, {span(status.time)} in"
        lines = [
            Text(title, "bold"),
            self._totals(),
            Text(),
            *self._grid(width, ascii_only),
            Text(),
        ]
        spare = self._height - len(lines)
        if spare < _MIN_STATUS_HEIGHT:
            waits: list[Row] = [
                (Text(wait.vm, "bold"), f"has waited {span(status.time - wait.since)}", wait.reason)
                for wait in status.waits
                if wait.vm and (wait.action is None or wait.action.operation is Operation.DEPLOY)
            ]
            lines += fitted(waits, width, ascii_only)
        for line in lines[: self._height]:
            line.truncate(width, overflow="crop" if ascii_only else "ellipsis")
            yield line
        if spare >= _MIN_STATUS_HEIGHT:
            yield StatusView(status, height=spare)

    def _totals(self) -> Text:
        hosts = self._frame.hosts
        downloading = sum(host.downloading for host in hosts)
        booting = sum(host.deploy is not None for host in hosts)
        return Text.assemble(
            (f"{counted(downloading, 'host')} downloading", "magenta"),
            ", ",
            (f"{counted(booting, 'VM')} booting", "cyan"),
            ", ",
            (f"{self._frame.boots_beside_downloads} of them beside a download", "bold green"),
        )

    def _grid(self, width: int, ascii_only: bool) -> list[Text]:
        """The hosts in two columns. Cells have fixed widths, so that frames line up."""
        wide, hosts = width >= _WIDE, self._frame.hosts
        heads = ["host", "load", "download", "boots"]
        cells = [_cells(host, wide, ascii_only) for host in hosts]
        half = math.ceil(len(cells) / 2)
        columns = [table(heads, rows, "dim") for rows in (cells[:half], cells[half:])]
        widths = [max(len(host.host) for host in hosts), *((10, 20, 19) if wide else (5, 14, 9))]
        lines = [Text() for _ in columns[0]]
        for rows in columns:
            for line, row in zip(lines, rows, strict=False):
                for cell, cell_width in zip(row, widths, strict=True):
                    padded = Text.assemble(cell)
                    padded.align("left", cell_width)
                    line.append_text(padded).append(" ")
                line.append("  ")
        for line in lines:
            line.rstrip()
        return lines


def _cells(host: HostFrame, wide: bool, ascii_only: bool) -> Row:
    download = Text(host.image or "", "dim")
    if host.downloading:
        progress = bar([(host.downloaded, "magenta")], 1, 10 if wide else 4, ascii_only)
        download = Text.assemble((f"{host.image:9} ", "magenta"), progress)
    elif host.image is not None:
        download.append(" done".rjust(14 - len(host.image)))
    boot = ""
    if host.deploy is not None and host.deploy.spec is not None:
        boot = f"{host.deploy.spec.image or '':9} {host.deploy.vm if wide else ''}"
    return (
        host.host,
        bar([(host.load, "blue")], 1, 10 if wide else 5, ascii_only),
        download,
        Text(boot, "bold green" if host.boots_beside_download else "cyan"),
    )
