"""The explorer without a browser. tests/browser drives it in JupyterLab."""

import io

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from PIL import Image, ImageColor

import cpcore as cp
from cpcore.plot.explorer import rendering
from cpcore.plot.explorer.player import get_lanes_or_paths
from cpcore.plot.explorer.scene_player import ScenePlayer
from cpcore.plot.explorer.view import LAYERS
from cpcore.world.faults import FAULT_KINDS, PHANTOM_ID

ORIGIN = np.array([500_000.0, 5_700_000.0])  # UTM-sized, as recordings often are.
TRUCK, BEHIND_EGO, BEHIND_TRUCK = (1.1, 5.1), (-16.1, -8.1), (0.1, 7.1)


def create_street_options(**options):
    """Two cars face a parked truck between them, and a third car drives along the top."""
    parked = {"west": (-12, 0, 0, "car"), "east": (12, 0, np.pi, "car"), "t": (0, 5, 0, "truck")}
    rows = [
        (time, actor, x + ORIGIN[0], y + ORIGIN[1], yaw, kind)
        for time in range(11)
        for actor, (x, y, yaw, kind) in (parked | {"mover": (time - 15, 15, 0, "car")}).items()
    ]
    columns = zip(("time", "actor", "x", "y", "yaw", "kind"), zip(*rows, strict=True), strict=True)
    settings = cp.Settings(sensor_range=40, sensor_fov=np.pi, miss_rate=0, particles=100)
    fixed = {"grid": cp.Grid(40, 160, ORIGIN), "settings": settings, "connected": ["west", "east"]}
    return {"scene": cp.make_scene(dict(columns)), "noise": 0, "agents": 2} | fixed | options


@pytest.fixture
def explorer():
    return cp.explore(**create_street_options(fusion="paper", names=False))


def get_probability(explorer, point):
    (fused,) = explorer.fused.values()
    return fused.probability[fused.grid.index(*(ORIGIN + point))]


def get_color(explorer, point):
    """Return the colour of the first map at a point, from the image that the page receives."""
    image = Image.open(io.BytesIO(explorer.maps.panels[0]["png"])).convert("RGB")
    scale = image.width / 40
    return image.getpixel((round((point[0] + 20) * scale), round((20 - point[1]) * scale)))


def click_map(explorer, x, y, event="click"):
    explorer.maps._handle_custom_msg({"event": event, "x": x, "y": y}, [])


@pytest.mark.parametrize("method", ["paper", "robust"])
def test_outcomes_equal_those_of_the_step_loop(method):
    options = create_street_options(fusion=method, noise=1.5, seed=3)
    player = ScenePlayer(**options, time=4, latency=0.2, loss=0.1)
    options["settings"] = cp.Settings(**vars(options["settings"]) | {"latency": 0.2, "loss": 0.1})
    for step, expected in enumerate(cp.play(start=4, frames=3, **options)):
        (outcome,) = player.compute_outcomes(
            player.update_view(player.initial_view, time=4 + step / 10)
        )
        # The two reach the same ticks by different sums, so times differ in the last bit.
        np.testing.assert_allclose(outcome.fused.probability, expected.fused.probability, atol=1e-4)
    assert step == 2


def test_controls_change_the_grid_according_to_bayes_rule(explorer):
    controls = explorer.controls.widgets
    assert get_probability(explorer, TRUCK) == pytest.approx(0.49 / (0.49 + 0.09))
    controls["fault"].value = "omit"
    assert get_probability(explorer, TRUCK) == 0.5
    controls["agents"].value = 1
    assert get_probability(explorer, TRUCK) == pytest.approx(0.7)
    assert explorer.maps.notices == ["There is no agent 2 to have the fault."]


def test_latency_delays_reports_and_loss_removes_them(explorer):
    explorer.controls.widgets["latency"].value = 0.5
    ages = {
        report.agent: explorer.view.time - report.time for report in explorer.outcomes[0].reports
    }
    assert ages == pytest.approx({"west": 0, "east": 0.5})
    explorer.controls.widgets["loss"].value = 1
    assert explorer.maps.notices == ["The ego has no current report from 2: east."]
    assert get_probability(explorer, BEHIND_EGO) == 0.5


@pytest.mark.parametrize(
    ("layer", "viewer", "point", "key"),
    [
        ("conflicts", 1, TRUCK, "agents disagree"),
        ("conflicts", 1, BEHIND_EGO, "one agent"),
        ("conflicts", 1, (0.1, -9.1), "agents agree"),
        ("errors", 1, TRUCK, "false negative"),
        ("errors", 1, (-12.6, 0.3), "true positive"),
        ("errors", 1, BEHIND_TRUCK, "not scored"),
        ("agent", 1, TRUCK, "occupied"),
        ("agent", 1, BEHIND_EGO, "unknown"),
        ("agent", 2, TRUCK, "free"),
    ],
)
def test_a_layer_has_the_colours_of_its_legend(explorer, layer, viewer, point, key):
    explorer.set(fault="omit", layer=layer, viewer=viewer, ellipses=False, tracks=False)
    assert get_color(explorer, point) == ImageColor.getrgb(rendering.LAYER_COLORS[layer][key])


def test_drawing_controls_redraw_the_same_outcome(explorer):
    explorer.set(noise=2)
    (outcome,), images = explorer.outcomes, set()
    changes = [{"layer": layer} for layer in LAYERS]
    changes += [{"truth": False}, {"objects": True}, {"ellipses": False}, {"tracks": False}]
    for change in changes:
        explorer.set(**change)
        images.add(explorer.maps.panels[0]["png"])
        assert explorer.outcomes[0] is outcome
    assert len(images) == len(changes)


def test_a_click_explains_the_cell_under_it_at_any_zoom(explorer):
    click_map(explorer, (20 + TRUCK[0]) / 40, (20 - TRUCK[1]) / 40)
    assert explorer.view.cell == tuple(ORIGIN + np.array([1.125, 5.125]))
    summary, truth, *reasons = explorer.maps.panels[0]["explanation"]
    assert "is classified as occupied: probability 0.845" in summary
    assert truth == "Ground truth: a road user."
    assert [line.split(" classifies ")[0] for line in reasons] == [
        "Agent 1: west (ego)",
        "Agent 2: east",
    ]
    explorer.controls.widgets["zoom"].value = 4
    click_map(explorer, 0.6, 0.3)  # 1 m east and 2 m north of the middle of a 10 m window.
    assert explorer.view.cell == tuple(ORIGIN + np.array([2.125, 7.125]))
    click_map(explorer, 0, 0, "clear")
    assert explorer.view.cell is None


def test_agents_are_nested_and_persist_across_settings():
    player = ScenePlayer(cp.roundabout(), "paper", time=40, settings=cp.Settings(particles=50))
    agent_lists = []
    for changes in {"agents": 1}, {"agents": 8}, {"agents": 3, "noise": 0, "latency": 0.3}:
        (outcome,) = player.compute_outcomes(player.update_view(player.initial_view, **changes))
        agent_lists.append([report.agent for report in outcome.reports])
    assert len(agent_lists[1]) == 8
    assert agent_lists[0] == agent_lists[1][:1]
    assert set(agent_lists[2]) == set(agent_lists[1][:3])


def test_an_invented_car_is_on_the_grid_or_its_absence_is_explained():
    explorer, is_on_grid = cp.explore(cp.roundabout(), "paper", fault="invent"), []
    for time in explorer.view.time, *range(10, 200, 30):
        explorer.set(time=time)
        faulty = explorer.outcomes[0].reports[1]
        invented = faulty.objects[faulty.object_ids == PHANTOM_ID, :2]
        is_on_grid.append(bool(explorer.fused["paper"].grid.contains(invented).any()))
        assert ("No invented car" in str(explorer.maps.notices)) != is_on_grid[-1]
    assert is_on_grid[0] and not all(is_on_grid)


def test_a_failing_method_is_shown_and_the_explorer_recovers():
    def failing_method(grid, reports, **_):
        return np.full(grid.shape, 0.25 if len(reports) > 1 else 7)

    explorer = cp.explore(**create_street_options(fusion=[failing_method, "paper"]))
    assert [panel["title"] for panel in explorer.maps.panels] == ["failing_method", "paper"]
    explorer.controls.widgets["agents"].value = 1
    assert "failing_method" in explorer.maps.error.splitlines()[0]
    with pytest.raises(ValueError, match="failing_method"):
        explorer.set(noise=1)
    explorer.controls.widgets["agents"].value = 2
    assert explorer.maps.error == ""
    assert (explorer.fused["failing_method"].probability == 0.25).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nosie": 1}, "no control 'nosie'"),
        ({"noise": -1}, "noise"),
        ({"time": 99}, "time"),
        ({"layer": "truth"}, "probability"),
        ({"fault": "lie"}, "invent"),
        ({"fusion": "mine"}, "robust"),
        ({"cell": (0, 0)}, "x must be at least 499980"),
    ],
)
def test_invalid_value_is_refused_and_changes_nothing(explorer, change, message):
    view = explorer.view
    with pytest.raises(ValueError, match=message):
        explorer.set(**change)
    assert explorer.view == view


def test_code_may_set_a_control_beyond_the_end_of_its_slider(explorer):
    explorer.set(noise=20, agents=30, viewer=25)
    assert [explorer.controls.widgets[n].value for n in ("noise", "agents", "viewer")] == [
        20,
        30,
        25,
    ]


def test_a_notebook_stores_a_picture_beside_the_widget(explorer):
    InteractiveShell.instance()
    with capture_output() as captured:
        explorer._ipython_display_()
    InteractiveShell.clear_instance()
    widget, snapshot = (output.data for output in captured.outputs)
    assert "application/vnd.jupyter.widget-view+json" in widget
    assert Image.open(io.BytesIO(snapshot["image/png"])).size == explorer.picture().size


def test_vehicle_paths_replace_missing_lanes():
    paths = get_lanes_or_paths(create_street_options()["scene"]) - complex(*ORIGIN)
    assert np.isnan(paths).sum() == 4
    assert paths[paths.imag == 15].real.tolist() == list(range(-15, -4))


def test_scene_without_vehicles_shows_a_notice():
    rows = {
        "time": [0, 5],
        "actor": ["p"] * 2,
        "x": [0, 5],
        "y": [0, 0],
        "kind": ["pedestrian"] * 2,
    }
    (notice,) = cp.explore(cp.make_scene(rows)).maps.notices
    assert notice.endswith("0 of 6.")


@pytest.mark.parametrize(
    "name",
    ["interaction/vehicle_tracks_000.csv", "carla/2762.rec", "carla/DistanceToLaneCenter.log"],
)
def test_real_scene_opens_on_traffic_and_accepts_every_fault(real_data, name):
    scene = cp.read_scene(real_data / name)
    explorer = cp.explore(scene)
    assert float(explorer.maps.panels[0]["scores"]["recall"]) > 0.3
    times = np.linspace(scene.time.values[0], scene.time.values[-1], len(FAULT_KINDS))
    for time, fault, layer in zip(times, FAULT_KINDS, LAYERS[1:], strict=True):
        explorer.set(time=time, fault=fault, layer=layer, latency=0.3)
        assert explorer.outcomes[1].frame.time == pytest.approx(time, abs=0.1)


def get_labels(explorer, kind, panel=0):
    return [label for label in explorer.maps.panels[panel]["labels"] if label.kind == kind]


def test_tracks_are_labelled_below_their_boxes_with_ids_that_persist():
    explorer, ids = cp.explore(**create_street_options(fusion="robust", time=8)), set()
    for time in 8.0, 8.1, 8.2:
        explorer.set(time=time)
        objects = explorer.fused["robust"].objects
        row = np.hypot(*(objects.boxes[:, :2] - ORIGIN - (time - 15, 15)).T).argmin()
        text = f"#{objects.ids[row]} {objects.scores[row]:.2f}"
        [label] = [label for label in get_labels(explorer, "track") if label.text == text]
        assert (40 * label.x - 20, 20 - 40 * label.y) == pytest.approx((time - 15, 14.1), abs=0.5)
        ids.add(objects.ids[row])
    assert len(ids) == 1


def test_realistic_switch_changes_the_world_and_keeps_other_settings(explorer):
    explorer.controls.widgets["realistic"].value = True
    report = explorer.outcomes[0].reports[0]
    assert report.object_scores is not None
    assert report.sensors[0].range == 40
    explorer.controls.widgets["realistic"].value = False
    assert explorer.outcomes[0].reports[0].object_scores is None
    settings = cp.Settings.realistic(gnss_correlation_time=5, particles=100)
    player = ScenePlayer(**create_street_options(fusion="paper", settings=settings))
    assert player.get_settings(player.initial_view) == settings
    assert player.get_settings(player.initial_view.replace(realistic=False)).is_paper_world


def test_coverage_is_that_of_the_received_reports(explorer):
    def get_coverage(**changes):
        explorer.set(**changes)
        return explorer.maps.panels[0]["scores"]["coverage"]

    assert get_coverage() != get_coverage(loss=1) == get_coverage(loss=0, agents=1)


@pytest.mark.parametrize("fault", FAULT_KINDS)
def test_every_fault_is_flagged_or_explained_under_the_label_of_the_map(fault):
    scene = cp.roundabout()
    scene = scene.assign(
        actor=scene.actor.copy(data=np.unique(scene.actor, return_inverse=True)[1].astype(str))
    )
    explorer = cp.explore(scene, time=1, settings=cp.Settings(particles=100))
    for number in range(1, 7):
        explorer.set(fault=fault, faulty=number)
        [label] = [each.text for each in get_labels(explorer, "name") if "faulty" in each.text]
        assert label.startswith(f"{number}: id ")
        for panel in explorer.maps.panels:
            assert any(line.startswith(f"Agent {label} ") for line in panel["flags"])


def test_frozen_agent_is_no_evidence_against_others():
    explorer = cp.explore(cp.roundabout(), "robust", time=1, fault="freeze")
    frozen_agent = explorer.outcomes[0].reports[1].agent
    for tick in range(11, 41):
        explorer.set(time=tick / 10)
    flagged_agents = {flag.agent for flag in explorer.fused["robust"].flags}
    assert flagged_agents <= {frozen_agent, explorer.outcomes[0].reports[1].agent}


def test_removing_the_view_pauses_playback(explorer):
    explorer.controls._play.playing = True
    click_map(explorer, 0, 0, "remove")
    assert not explorer.controls._play.playing


def create_recording(speed=0.0, period=0.1):
    """Return 3 s of reports of two agents that drive east, with a car 10 m ahead."""
    return [
        cp.Report(
            agent,
            1.7e9 + time,
            (speed * time, 4 * agent, 0),
            objects=[(speed * time + 10, 0, 0, 4.5, 1.8)],
            object_scores=[0.8],
        )
        for time in np.arange(round(3 / period)) * period
        for agent in (0, 1)
    ]


@pytest.mark.parametrize(("speed", "period"), [(0, 0.1), (60, 0.1), (5, 0.5), (5, 0.04)])
def test_recording_is_fused_as_by_fuse_on_a_grid_that_shows_the_traffic(speed, period):
    reports = create_recording(speed, period)
    explorer = cp.explore(reports, "late_fusion")
    for index in 0, 2, len(reports) - 2:
        explorer.set(time=reports[index].time)
        fused = explorer.fused["late_fusion"]
        expected = cp.fuse(fused.grid, reports[index : index + 2], "late_fusion")
        np.testing.assert_array_equal(fused.probability, expected.probability)
        assert len(get_labels(explorer, "track")) == 1
    assert explorer.maps.panels[0]["scores"] == {"reports": "2", "objects": "1"}


def test_recording_uses_the_grid_of_the_settings():
    settings = cp.Settings(grid_size=30, cell_size=0.5, grid_center=(5, 2))
    explorer = cp.explore(create_recording(speed=60), "paper", settings=settings)
    assert explorer.fused["paper"].grid == cp.Grid(30, 60, (5, 2))


def test_setting_that_the_grid_overrides_is_refused():
    options = create_street_options(settings=cp.Settings(grid_size=30))
    with pytest.raises(ValueError, match="grid_size has no effect"):
        cp.explore(**options)
    with pytest.raises(ValueError, match="grid_size has no effect"):
        cp.explore(create_recording(), grid=options["grid"], settings=options["settings"])


def test_recording_has_channel_controls_but_no_simulation_controls():
    explorer = cp.explore(create_recording(), ego=1, latency=0.3)
    ages = {r.agent: explorer.view.time - r.time for r in explorer.outcomes[0].reports}
    assert ages == pytest.approx({1: 0, 0: 0.3}, abs=1e-5)
    explorer.set(agents=1)
    assert [label.text for label in get_labels(explorer, "name")] == ["1: id 1 (ego)"]
    assert explorer.controls.widgets["noise"].disabled
    with pytest.raises(ValueError, match="fault applies only to a simulated scene"):
        explorer.set(fault="jump")
    with pytest.raises(ValueError, match="read_reports, got str"):
        cp.explore("detections.csv")


def test_recording_is_scored_against_labels():
    rows = {"time": [1.7e9, 1.7e9 + 3], "actor": ["a", "a"], "x": [10, 10], "y": [0, 0]}
    explorer = cp.explore(create_recording(), "paper", labels=cp.make_scene(rows), layer="errors")
    explorer.set(cell=(10, 0))
    [panel] = explorer.maps.panels
    assert panel["scores"]["grid recall"] == "1.00"
    assert panel["explanation"][1] == "Ground truth: a road user."
