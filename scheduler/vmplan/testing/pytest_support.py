"""Lets pytest run a class's async tests whichever plugins it has, and however they are set."""

import asyncio
import inspect
import sys
import unittest
from typing import Any


def run_without_a_plugin(suite: type) -> None:
    """Give a class a fixture that runs each async test that no plugin has taken, on a new loop."""
    if "pytest" not in sys.modules or issubclass(suite, unittest.TestCase):
        return
    import pytest

    @pytest.fixture(autouse=True)
    def on_a_new_loop(self: object, request: pytest.FixtureRequest) -> None:
        item, test = request.node, request.node.obj
        taken = item.get_closest_marker("asyncio") or "anyio_backend" in request.fixturenames
        if inspect.iscoroutinefunction(test) and not taken:

            def run(**fixtures: Any) -> None:
                asyncio.run(test(**fixtures))

            item.obj = run

    suite._on_a_new_loop = on_a_new_loop  # type: ignore[attr-defined]
