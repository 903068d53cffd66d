import importlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import psutil
import pytest
import xarray as xr

import cpcore as cp
from cpcore.utils import parallel
from cpcore.utils.parallel import map_on_cluster, map_on_processes

SMALL_SWEEP = {"frames": 4, "agents": 2, "noise": 2, "seeds": 3, "progress": False}
USER_MODULE = "WEIGHT = 2\ndef scale_key(offset, key):\n    return WEIGHT * key + offset\n"


@pytest.fixture
def fork(monkeypatch):
    """Fork even if another test has loaded an OpenMP runtime, which these tasks do not use."""
    monkeypatch.setattr(parallel, "_can_fork", lambda: True)


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    (tmp_path / "user_rules.py").write_text(USER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("user_rules")
    del sys.modules["user_rules"]


@pytest.fixture(scope="module")
def client():
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None, **options) as pool,
        Client(pool) as client,
    ):
        yield client


def test_process_count_equals_workers_above_core_count(fork):
    worker_count = os.cpu_count() + 3
    barrier = multiprocessing.get_context("fork").Barrier(worker_count)
    existing = {process.pid for process in psutil.Process().children(recursive=True)}

    def list_processes(parent, _):
        barrier.wait(60)
        return os.getpid(), {process.pid for process in parent.children(recursive=True)} - existing

    keys = range(2 * worker_count)
    results = dict(map_on_processes(list_processes, psutil.Process(), keys, worker_count))
    worker_ids = {pid for pid, _ in results.values()}
    assert len(worker_ids) == worker_count
    assert all(children == worker_ids for _, children in results.values())
    assert not any(map(psutil.pid_exists, worker_ids))


@pytest.mark.parametrize(("keys", "workers"), [([0, 1], 1), ([0], 4), ([0], None)])
def test_one_worker_or_one_key_starts_no_process(keys, workers):
    results = map_on_processes(lambda *_: os.getpid(), None, keys, workers, warm_up=pytest.fail)
    assert dict(results) == dict.fromkeys(keys, os.getpid())


def test_forked_workers_inherit_warm_up_and_module_state(fork, user_module):
    def scale_key(offset, key):
        import user_rules

        return user_rules.scale_key(offset, key)

    for weight in 0, 5:
        user_module.WEIGHT = weight - 1

        def warm_up():
            user_module.WEIGHT += 1

        results = dict(map_on_processes(scale_key, 1, range(4), 2, warm_up))
        assert results == {key: weight * key + 1 for key in range(4)}


def test_spawned_workers_receive_current_module_state(user_module, monkeypatch):
    monkeypatch.setattr(parallel, "_can_fork", lambda: False)
    user_module.WEIGHT = 5
    assert dict(map_on_processes(user_module.scale_key, 1, [1, 2], 2)) == {1: 6, 2: 11}


def test_openmp_runtime_prevents_forking(monkeypatch):
    for library, expected in ("libm.so.6", sys.platform == "linux"), ("libgomp.so.1", False):
        monkeypatch.setattr(parallel.Path, "read_text", lambda *_, name=library, **__: name)
        assert parallel._can_fork() == expected


def test_exception_propagates_and_stops_other_workers(fork):
    def fail_or_block(_, key):
        return signal.pause() if key else 1 / 0

    with pytest.raises(ZeroDivisionError):
        list(map_on_processes(fail_or_block, None, [0, 1], 2))


def test_killed_worker_raises(fork):
    with pytest.raises(BrokenProcessPool):
        list(map_on_processes(lambda *_: os.kill(os.getpid(), signal.SIGKILL), None, [0, 1], 2))


def test_sweep_is_independent_of_worker_count(fork):
    serial, concurrent = (cp.sweep(cp.roundabout(), workers=n, **SMALL_SWEEP) for n in (1, 2))
    xr.testing.assert_identical(concurrent, serial)


def test_cluster_receives_current_module_state(client, user_module):
    for weight in 0, 5:
        user_module.WEIGHT = weight
        results = dict(map_on_cluster(user_module.scale_key, 1, [1, 2], client))
        assert results == {1: weight + 1, 2: 2 * weight + 1}


def test_cluster_reruns_tasks_of_killed_worker(client, tmp_path):
    parent_id, marker_path = os.getpid(), tmp_path / "killed"

    def kill_first_worker(reports, _):
        if os.getpid() != parent_id and not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return reports

    options = SMALL_SWEEP | {"link": kill_first_worker}
    expected = cp.sweep(cp.roundabout(), **options)
    xr.testing.assert_equal(cp.sweep(cp.roundabout(), client=client, **options), expected)
    assert marker_path.exists()


def test_manual_cluster_example_runs_as_script(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/scaling.md").read_text(encoding="utf-8")
    script = re.search(r"(?s)from distributed import.*?(?=```)", manual)[0]
    options = "n_workers=1, host='127.0.0.1', dashboard_address='127.0.0.1:0'"
    script = script.replace("n_workers=4", options).replace("seeds=200", "seeds=1, frames=1")
    (tmp_path / "example.py").write_text(script)
    output = subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path, timeout=300)
    assert b"coverage" in output
