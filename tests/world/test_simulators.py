"""The replay simulator, and the SUMO adapter against libsumo."""

import math

import numpy as np
import pytest
from twins import make_circling_twin, make_twin

from cpcore.world import road_network
from cpcore.world.scene import Timeline, make_scene, roundabout
from cpcore.world.simulators import Replay, Sumo, make_simulator
from cpcore.world.simulators.replay import find_site


@pytest.fixture
def libsumo():
    return pytest.importorskip("libsumo", reason="needs the [sumo] extra")


def test_replay_gives_the_scene_and_the_twin():
    replay, twin = Replay(start=20), make_circling_twin(7)
    frame, truth = replay.step(twin), Timeline(roundabout()).frame(20.7)
    assert frame.actors == tuple(sorted((*truth.actors, "real"))) and frame.time == 0.7
    row = frame.actors.index("real")
    np.testing.assert_array_equal(frame.boxes[row], twin.boxes[0])
    np.testing.assert_array_equal(np.delete(frame.boxes, row, axis=0), truth.boxes)


def test_short_scene_repeats_with_new_actor_names():
    replay = Replay(make_scene({"time": [0, 0.4], "actor": "van", "x": [0, 4], "y": 0}))
    assert replay.step(make_circling_twin(4)).actors == ("real", "van")
    again = replay.step(make_circling_twin(6))
    assert again.actors == ("real", "van (lap 2)") and again.boxes[1, 0] == pytest.approx(1)


@pytest.mark.parametrize("direction", [1, -1])
def test_ring_is_found_at_any_offset_and_direction(direction):
    scene = roundabout().isel(state=slice(0, 30000))
    moved = scene.assign(x=scene.x + 5e5, y=direction * scene.y + 5e6, vy=direction * scene.vy)
    site = find_site(moved)
    assert site.center == pytest.approx((5e5, 5e6), abs=0.3) and site.clockwise == (direction < 0)
    # A box's centre runs a little inside the lane that its bumper follows.
    assert min(abs(site.radii[0] - lane) for lane in (19.9, 23.4)) < 0.6


def test_ring_is_found_in_a_real_recording(real_data):
    replay = Replay(real_data / "interaction/vehicle_tracks_000.csv")
    site, scene = find_site(replay.scene), replay.scene
    radial = (scene.x - site.center[0] + 1j * (scene.y - site.center[1])).values
    lane = (abs(abs(radial) - site.radii[0]) < 1) & (scene.kind == "car").values
    assert lane.mean() > 0.1 and not site.clockwise
    assert np.median(np.angle(np.exp(1j * scene.yaw.values) / radial)[lane]) == pytest.approx(
        math.pi / 2, abs=0.15
    )


def test_straight_road_has_no_ring():
    assert (
        find_site(make_scene({"time": [0, 1, 2], "actor": "a", "x": [0, 9, 18], "y": 5})).radii
        == ()
    )


def test_sumo_traffic_brakes_for_the_twin(libsumo):
    def find_passing_actors(x):
        simulator, crossed = Sumo(warm_up=0), set()
        with simulator.open(seed=1):
            for step in range(900):  # On the eastern approach's outer lane, or in the field.
                frame = simulator.step(make_twin(step / 10, x, 5.25, math.pi))
                lane = (abs(frame.boxes[:, 1] - 5.25) < 1) & (frame.kinds != "pedestrian")
                crossed |= set(np.array(frame.actors)[lane & (abs(frame.boxes[:, 0] - 55) < 2)])
        return crossed, frame, lane

    assert len(find_passing_actors(500.0)[0]) >= 3
    crossed, frame, lane = find_passing_actors(65.0)
    assert not crossed
    behind = lane & (frame.boxes[:, 0] > 65)
    gaps = frame.boxes[behind, 0] - frame.boxes[behind, 3] / 2 - (65 + 4.5 / 2)
    assert 1.7 < gaps.min() < 3  # At least the drivers' minGap, bumper to bumper.
    assert np.abs(frame.velocities[behind][gaps.argmin()]).max() < 0.05


def test_sumo_routes_the_twin_and_boxes_move_along_their_heading(libsumo):
    simulator = Sumo(warm_up=30)
    with simulator.open() as site:
        assert site.radii == pytest.approx((19.9, 23.4), abs=0.05) and not site.clockwise
        frames = [simulator.step(make_circling_twin(step, 19.9)) for step in range(300)]
        route = libsumo.vehicle.getRoute("cpcore_twin")[
            libsumo.vehicle.getRouteIndex("cpcore_twin") :
        ]
        assert len(route) >= 3 and all(edge.startswith("ring") for edge in route)
        assert libsumo.vehicle.getSpeed("cpcore_twin") == pytest.approx(6)
    before, after = (dict(zip(f.actors, f.boxes, strict=True)) for f in frames[-2:])
    moves = [(after[a][:2] - before[a][:2], after[a][2]) for a in before.keys() & after.keys()]
    slips = [
        abs(np.angle(m @ (1, 1j) * np.exp(-1j * yaw))) for m, yaw in moves if np.hypot(*m) > 0.3
    ]
    assert len(slips) > 10 and np.median(slips) < 0.02
    assert {"car", "pedestrian"} <= set(frames[-1].kinds)


def test_sumo_runs_a_configuration_and_closes_after_an_error(libsumo, tmp_path):
    road_network.write_scenario(tmp_path)
    (config := tmp_path / "my.sumocfg").write_text(
        '<configuration><net-file value="roundabout.net.xml"/>'
        '<route-files value="roundabout.rou.xml"/></configuration>'
    )
    simulator = make_simulator(config)
    with pytest.raises(ZeroDivisionError), simulator.open() as site:
        assert site.center == pytest.approx((0, 0), abs=0.05) and not len(site.obstacles)
        assert len(simulator.step(make_circling_twin(0)).actors) > 10
        with pytest.raises(RuntimeError, match="one simulation per process"):
            Sumo().open().__enter__()
        raise ZeroDivisionError
    assert not libsumo.isLoaded()
    config.write_text('<configuration><net-file value="absent.net.xml"/></configuration>')
    with pytest.raises(ValueError, match=r"cannot load .*my\.sumocfg"):
        simulator.open().__enter__()
    assert not libsumo.isLoaded()


def test_unknown_simulator_is_refused_with_the_choices():
    with pytest.raises(ValueError, match='simulator must be "replay", "sumo"'):
        make_simulator("smuo")


def test_sumo_tolerates_a_twin_that_leaves_the_road(libsumo):
    rng, simulator, on_road = np.random.default_rng(0), Sumo(warm_up=20), 0
    with simulator.open():
        for leg in range(60):
            x, y = rng.normal(0, (1e5, 30, 12)[leg % 3], 2)
            yaw = rng.uniform(-math.pi, math.pi)
            for step in range(20):
                twin = make_twin(
                    step / 10, x + step * math.cos(yaw), y + step * math.sin(yaw), yaw, 10
                )
                frame = simulator.step(twin)
                assert (frame.boxes[frame.actors.index("real")] == twin.boxes[0]).all()
                on_road += "cpcore_twin" in libsumo.vehicle.getIDList()
    assert 100 < on_road < 700
