"""The service's metrics and health checks, over HTTP.

They are served from threads, so a standby answers, and so does a service whose event loop is stuck.
"""

import asyncio
import contextlib
import errno
import logging
import socket
import socketserver
import threading
from collections.abc import AsyncIterator
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Gauge, MetricsHandler, ProcessCollector

from vmplan import values
from vmplan.errors import VmplanError
from vmplan.formats.settings_file import MetricsTable
from vmplan.runtime.engine import Engine
from vmplan.runtime.metrics import on_loop
from vmplan.state.persistence.tables import HEARTBEAT

log = logging.getLogger("vmplan")


class Endpoints(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, table: MetricsTable) -> None:
        self.registry = CollectorRegistry()
        self.engine: Engine | None = None
        """Set once this process owns the database."""
        self._loop = asyncio.get_running_loop()
        ProcessCollector(registry=self.registry)
        ready = Gauge("vmplan_ready", "1 if it is the owner, and can act", registry=self.registry)
        ready.set_function(lambda: not self.readiness_problem())
        self.reload_failed = Gauge(
            "vmplan_reload_failed", "1 if the last reload was refused", registry=self.registry
        )
        self.address_family = socket.AF_INET6 if ":" in table.address else socket.AF_INET
        super().__init__((table.address, table.port), _Handler)

    def liveness_problem(self) -> str:
        """Why the service is not alive, or empty."""
        return "" if on_loop(self._loop, asyncio.sleep(0, True)) else "the event loop is stuck"

    def readiness_problem(self) -> str:
        """Why the service is not ready, or empty. Reads only single values, so is thread-safe."""
        if (engine := self.engine) is None or engine.writer.closed:
            return "it does not own the database"
        if not engine.lease.held:
            return "its lease has run out"
        silent = engine.writer.clock() - engine.writer.committed_at
        if silent > 3 * max(HEARTBEAT, engine.setup.tick or 0):
            return f"nothing was committed for {values.span(silent)}"
        return ""

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("a request for metrics failed", exc_info=True)


class _Handler(MetricsHandler):
    server: Endpoints
    timeout = 30

    def do_GET(self) -> None:
        checks = {
            "/healthz": self.server.liveness_problem,
            "/readyz": self.server.readiness_problem,
        }
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        elif path not in checks:
            self._answer(HTTPStatus.NOT_FOUND, "there are /metrics, /healthz and /readyz")
        elif problem := checks[path]():
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, problem)
        else:
            self._answer(HTTPStatus.OK, "ok")

    def _answer(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())


@contextlib.asynccontextmanager
async def listening(table: MetricsTable) -> AsyncIterator[Endpoints]:
    try:
        server = Endpoints(table)
    except OSError as error:
        place = f"{table.address}, port {table.port}"
        why = error.strerror
        if error.errno == errno.EADDRINUSE:
            why = f"{why}; each controller and standby on a machine needs its own port"
        raise VmplanError(f"metrics: cannot listen on {place}: {why}") from None
    with server:
        threading.Thread(
            target=server.serve_forever, args=[0.1], name="vmplan metrics", daemon=True
        ).start()
        log.info("serving metrics on %s, port %d", *server.server_address[:2])
        try:
            yield server
        finally:
            server.shutdown()
