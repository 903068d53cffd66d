"""The CARLA adapter and its worker process, with the real client's types and a fake server."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from twins import make_circling_twin, make_twin

from cpcore.world.simulators import Carla, make_simulator

FAKE_SCRIPT = Path(__file__).parents[1] / "fake_carla.py"
HOST = "carla.invalid"


@pytest.fixture
def client_python():
    if not (python := os.environ.get("CPCORE_CARLA_PYTHON")):
        pytest.skip(
            "set CPCORE_CARLA_PYTHON to an interpreter with CARLA's client (make test does)"
        )
    return python


@pytest.fixture
def start_server(client_python, tmp_path, monkeypatch):
    """Return a function that makes the adapter run its worker against a fake server's scenario."""
    launcher, state_path = tmp_path / "python", tmp_path / "state.json"
    monkeypatch.setenv("CPCORE_CARLA_PYTHON", str(launcher))

    def read_states():
        deadline = time.monotonic() + 60
        while not state_path.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return json.loads(state_path.read_text())

    def start_server(scenario):
        command = shlex.join(map(str, [client_python, FAKE_SCRIPT, scenario, state_path]))
        launcher.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        launcher.chmod(0o700)
        return read_states

    return start_server


def assert_world_is_restored(state):
    assert state["settings"] == [False, 0.05] and not state["traffic_manager"][0]
    assert set(state["actors"]) == {"spectator", "vehicle.other"}


def test_fakes_match_the_client_signatures(client_python):
    assert int(subprocess.check_output([client_python, FAKE_SCRIPT])) > 25


def test_worker_imports_the_client_and_not_the_adapter(client_python, tmp_path, monkeypatch):
    # The real script runs here. This hook stops it after the import, before it creates a client.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def stop_worker(frame, event, _):\n"
        "    if frame.f_code.co_qualname == 'Session.__init__':\n"
        "        raise ValueError(frame.f_locals['carla'].Location(1, 2, 3).y)\n"
        "sys.setprofile(stop_worker)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ValueError, match=r"^2\.0$"), Carla(HOST).open():
        pass


def test_actors_are_converted_to_right_handed_boxes(start_server):
    start_server("add_road_users")
    simulator = Carla(HOST, attach=True)
    with simulator.open():
        for step in range(11):
            frame = simulator.step(make_circling_twin(step))
    assert frame.kinds.tolist() == ["bus", "motorcycle", "pedestrian", "car"]
    # CARLA's numbers are float32.
    np.testing.assert_allclose(frame.boxes[0], (10, -23.5, -math.pi / 2, 10, 2.5), atol=1e-4)
    np.testing.assert_allclose(frame.velocities[0], (0, -3))
    np.testing.assert_allclose(frame.boxes[1], (0, -30, 0, 2.0, 0.8))  # Its box is degenerate.
    np.testing.assert_allclose(frame.heights, (3.0, 1.5, 1.8, 1.5), atol=1e-4)


def test_twin_box_is_centered_on_the_vehicle_at_road_level(start_server):
    read_states = start_server("add_other_client")
    simulator = Carla(HOST, traffic=0)
    with simulator.open():
        simulator.step(make_twin(0.0, 12.0, 16.0, math.radians(30)))
    twin = read_states()["running"]["actors"]["vehicle.lincoln.mkz_2020"]
    assert twin["pose"] == pytest.approx((12, -16, 0.25, -30), abs=1e-4) and not twin["physics"]


def test_only_nearby_occluders_are_obstacles(start_server):
    start_server("add_static_objects")
    with Carla(HOST, attach=True).open() as site:
        np.testing.assert_allclose(site.obstacles, [(40, -30, -math.radians(30), 12, 8)], atol=1e-5)


def test_default_site_loads_town03_and_maintains_traffic(start_server):
    read_states = start_server("load_other_town")
    simulator = make_simulator(f"carla://{HOST}:2010")
    with simulator.open(seed=3) as site:
        frames = [simulator.step(make_circling_twin(step)) for step in range(200)]
    state = read_states()["running"]
    assert state["address"] == [HOST, 2010] and state["map"].endswith("/Town03")
    assert state["settings"] == [True, 0.1] and state["traffic_manager"] == [True, 3]
    assert site.radii == (19.9, 23.4) and all(15 <= len(frame.actors) <= 21 for frame in frames)
    assert len({actor for frame in frames for actor in frame.actors}) > 30  # Traffic is replaced.


@pytest.mark.parametrize("scenario", ["add_other_client", "fail_during_warm_up", "fail_during_run"])
def test_world_is_restored_after_an_error(start_server, scenario):
    read_states = start_server(scenario)
    simulator = Carla(HOST)
    expected_error = RuntimeError if scenario.startswith("fail") else KeyboardInterrupt
    with pytest.raises(expected_error, match="time-out"), simulator.open():
        for step in range(30):
            simulator.step(make_circling_twin(step))
        raise KeyboardInterrupt("time-out")
    assert_world_is_restored(read_states()["final"])


def test_world_is_restored_when_the_parent_is_killed(start_server):
    read_states = start_server("add_other_client")
    script = f"""
import os, signal, twins, cpcore.hybrid
simulator = cpcore.hybrid.Carla({HOST!r})
with simulator.open():
    simulator.step(twins.make_circling_twin(0))
    os.killpg(0, signal.SIGKILL)
"""
    parent = subprocess.run(
        [sys.executable, "-c", script], cwd=FAKE_SCRIPT.parent, start_new_session=True
    )
    states = read_states()
    assert parent.returncode == -signal.SIGKILL and states["running"]["settings"] == [True, 0.1]
    assert_world_is_restored(states["final"])


def test_attach_follows_the_other_client_without_ticking(start_server):
    read_states = start_server("add_other_client")
    simulator = make_simulator(f"carla://{HOST}?attach")
    with simulator.open():
        for step in range(21):
            simulator.step(make_circling_twin(step))
    running, final = read_states().values()
    assert len(running["actors"]) == 3 and running["settings"] == [False, 0.05]
    assert final["ticks"] == 0 and final["elapsed"] == pytest.approx(502)
    assert_world_is_restored(final)


@pytest.mark.parametrize(
    ("scenario", "query", "error", "message"),
    [
        (
            "remove_town03",
            "",
            ValueError,
            r"0\.10\.0 server has no map Town03, only Mine_01.*center=",
        ),
        ("load_other_town", "?attach", ValueError, "Town10HD_Opt, not Town03.*center="),
        ("stop_server", "", ConnectionError, f"no CARLA server at {HOST}:2000"),
    ],
)
def test_missing_map_or_server_is_reported(start_server, scenario, query, error, message):
    start_server(scenario)
    with pytest.raises(error, match=message), make_simulator(f"carla://{HOST}{query}").open():
        pass


def test_center_selects_a_site_on_the_current_map(start_server):
    read_states = start_server("remove_town03")
    with make_simulator(f"carla://{HOST}?center=5,-6").open() as site:
        assert (site.center, site.radii) == ((5, -6), ())
    assert read_states()["final"]["map"].endswith("Town10HD_Opt")


@pytest.mark.parametrize("python", [sys.executable, "missing/python"])
def test_missing_client_is_reported(python):
    with pytest.raises(ImportError, match="CPCORE_CARLA_PYTHON"), Carla(HOST, python=python).open():
        pass


@pytest.mark.parametrize("url", ["carla", "carla://", "carla://:2000", "carla://host?atach"])
def test_invalid_url_is_rejected(url):
    with pytest.raises(ValueError, match="carla://HOST:PORT"):
        make_simulator(url)


@pytest.mark.skipif(
    "CPCORE_CARLA" not in os.environ, reason="set CPCORE_CARLA=HOST:PORT of a server"
)
def test_real_server():
    simulator = make_simulator(f"carla://{os.environ['CPCORE_CARLA']}")
    with simulator.open() as site:
        frames = [simulator.step(make_circling_twin(step)) for step in range(100)]
    assert len(site.obstacles) and len(frames[-1].actors) > 6
    yaw = np.concatenate([frame.boxes[:, 2] for frame in frames])
    velocity = np.concatenate([frame.velocities for frame in frames]) @ (1, 1j)
    assert np.median(np.abs(np.angle(velocity * np.exp(-1j * yaw)))[np.abs(velocity) > 2]) < 0.1
