"""A pytest plug-in that calls `install`, if asked to, and notes whose memory each array has."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import pyopencl as cl
import pyopencl.array
import pytest
from gpu_tether.pyopencl import Allocator, install

outcomes = {}
arrays = defaultdict(Counter)


def pytest_addoption(parser):
    parser.addoption("--allocator", choices=["default", "gpu_tether"])
    parser.addoption("--outcomes", type=Path)


def pytest_configure(config):
    if config.getoption("allocator") == "gpu_tether":
        install()


def kind_of(array):
    """Asks the buffer and the pool too, and not only which allocator the array names."""
    if array.allocator is None:
        return "default"
    if not isinstance(array.allocator, Allocator):
        return "with the test's own allocator"
    is_counted = array.allocator.context.stats().live_bytes >= array.nbytes
    return "pooled" if is_counted and hasattr(array.base_data, "_gpu_tether") else "default"


@pytest.fixture(autouse=True)
def _count_arrays(request, monkeypatch):
    construct = cl.array.Array.__init__

    def wrapped(self, cq, shape, dtype, order="C", allocator=None, data=None, *rest, **more):
        construct(self, cq, shape, dtype, order, allocator, data, *rest, **more)
        if data is None and self.nbytes:
            arrays[request.node.nodeid][kind_of(self)] += 1

    monkeypatch.setattr(cl.array.Array, "__init__", wrapped)


def pytest_runtest_logreport(report):
    # A failure in a test's set-up or teardown counts too.
    if outcomes.get(report.nodeid, "passed") == "passed":
        outcomes[report.nodeid] = "xfailed" if hasattr(report, "wasxfail") else report.outcome


def pytest_sessionfinish(session):
    notes = {name: {"outcome": it, "arrays": arrays[name]} for name, it in outcomes.items()}
    session.config.getoption("outcomes").write_text(json.dumps(notes))
