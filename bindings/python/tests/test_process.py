"""Whole programs: the founding report F2, interpreter exit and fork."""

import importlib.util
import sys
import sysconfig

import exits
import pytest


def test_f2_dropping_a_pending_copy_stops_no_other_thread(backend, child):
    done = child("f2.py", backend, "60")
    assert (done.stdout, done.stderr, done.returncode) == ("finished\n", "", 0)


@pytest.mark.usefixtures("pocl")
def test_f2_hangs_on_pyopencl(child, monkeypatch):
    if importlib.util.find_spec("pyopencl") is None:
        pytest.skip("the naive twin of F2: PyOpenCL is not installed")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        # The collection must be what hangs. Only one thread ever gets into PyOpenCL.
        monkeypatch.setenv("PYTHON_GIL", "0")
    done = child("f2.py", "pyopencl", "3")
    assert done.stdout == ""
    assert "Timeout" in done.stderr
    assert " in drop\n" in done.stderr


@pytest.mark.usefixtures("pocl")
def test_f2_is_cured_on_pyopencl_by_our_copy(child):
    if importlib.util.find_spec("pyopencl") is None:
        pytest.skip("F2 on PyOpenCL's queues: PyOpenCL is not installed")
    done = child("f2.py", "gpu_tether.pyopencl", "60")
    assert (done.stdout, done.stderr, done.returncode) == ("finished\n", "", 0)


@pytest.mark.usefixtures("pocl")
def test_exit_is_quiet_with_a_copy_held_on_pyopencl(child):
    if importlib.util.find_spec("pyopencl") is None:
        pytest.skip("exit with PyOpenCL's arrays: PyOpenCL is not installed")
    done = child("exiting_pyopencl.py")
    assert (done.stdout, done.stderr, done.returncode) == ("pending\n", "", 0)


def test_the_gil_is_on_only_where_the_build_has_one():
    is_enabled = getattr(sys, "_is_gil_enabled", lambda: True)()
    assert is_enabled != bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def test_exit_is_quiet_with_work_held_and_threads_inside(backend, child):
    done = child("exiting.py", backend)
    assert (done.stdout.split(), done.stderr, done.returncode) == (["usable"], "", 0)


@pytest.mark.parametrize("first", ["main", "thread", "handler", "global"])
def test_the_gpu_serves_python_code_to_the_last(backend, child, first):
    done = child("last_words.py", backend, first)
    stages = ["main", "thread", "finalize", "handler", "global"]
    assert (done.stdout.split(), done.stderr) == (stages[stages.index(first) :], "")
    assert done.returncode == 0


def test_exit_is_quiet_with_daemon_threads_anywhere_inside():
    assert exits.failures(len(exits.SCENES)) == []


def test_a_forked_child_is_refused_and_harms_nothing(backend, child):
    done = child("forking.py", backend)
    lines = ["fork first: tether", "child: 0", "fork: refused", "spawn: tether", "parent"]
    assert (done.stdout.splitlines(), done.stderr, done.returncode) == (lines, "", 0)
