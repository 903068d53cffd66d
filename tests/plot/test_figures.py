import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from PIL import Image
from scipy import stats

import cpcore as cp
from cpcore import plot
from cpcore.perception.pipeline import fuse
from cpcore.world.scene import make_scene

EAST, NORTH = 500_000.0, 5_400_000.0


@pytest.fixture(autouse=True)
def assert_styles_unchanged():
    plt.get_backend()
    before = dict(mpl.rcParams)
    yield
    plt.close("all")
    assert dict(mpl.rcParams) == before


@pytest.fixture
def table():
    coords = {
        "fusion": ["paper", "_my $rule^$"],
        "agents": [1, 6],
        "noise": [2.0, 0.0],
        "radio_range": [50.0, np.inf],
        "seed": range(4),
    }
    recall = np.random.default_rng(0).random((2, 2, 2, 2, 4))
    return xr.Dataset({"occupied_recall": (list(coords), recall)}, coords)


@pytest.fixture
def fused():
    """Two agents, of which only one reports the car to the north-east."""
    car = [(EAST + 8, NORTH + 4, 0, 4, 2)]
    reports = [
        cp.Report(i, 0, (EAST, NORTH + 8 * i, 0), sensors=[cp.Sensor(12)], objects=car[i:])
        for i in (0, 1)
    ]
    return fuse(cp.Grid(40, 80, (EAST, NORTH)), reports)


def get_color_at(ax, x, y):
    ax.figure.canvas.draw()
    column, row = ax.transData.transform((x, y))
    return np.asarray(ax.figure.canvas.buffer_rgba())[-int(row), int(column), :3].astype(int)


def test_every_swept_combination_is_a_line_with_its_own_mean_and_band(table):
    ax = plot.metric(table, "occupied_recall")
    ax.figure.canvas.draw()  # Fails if a method's name is typeset as maths.
    assert len({(line.get_color(), line.get_marker()) for line in ax.lines}) == 8
    assert ax.lines[3].get_label() == "paper, 6 agents, radio range inf"
    seeds = table.occupied_recall.sel(fusion="paper", agents=6, radio_range=np.inf).sortby("noise")
    np.testing.assert_allclose(ax.lines[3].get_xydata().T, [[0, 2], seeds.mean("seed")])
    _, high = stats.ttest_1samp(seeds, 0, axis=1).confidence_interval()
    assert ax.collections[3].get_paths()[0].vertices[:, 1].max() == pytest.approx(high.max())
    assert "rule" in ax.get_legend().get_texts()[1].get_text()
    assert ax.get_xlabel() == "GNSS noise σ (m)"


@pytest.mark.parametrize("x", ["fusion", "radio_range"])
def test_names_and_infinities_are_drawn_as_categories(table, x):
    ax = plot.metric(table.sel(noise=0, agents=[6]), "occupied_recall", x=x)
    assert [len(line[0].get_ydata()) for line in ax.containers] == [2, 2]
    assert len(ax.get_xticklabels()) == 2


def test_integer_dimension_can_be_the_x_axis(table):
    ax = plot.metric(table, "occupied_recall", x="agents")
    assert ax.get_xticks().tolist() == [1, 6]


def test_a_single_run_is_one_point(table):
    ax = plot.metric(table.isel(dict.fromkeys(table.dims, slice(1))), "occupied_recall")
    assert ax.lines[0].get_ydata().tolist() == [table.occupied_recall.values.flat[0]]


def test_published_values_are_unjoined_markers(table):
    ax = plot.metric(table.sel(fusion="paper", radio_range=50), "occupied_recall", published=True)
    markers = {tuple(*line.get_xydata()) for line in ax.lines if line.get_linestyle() == "None"}
    assert markers == {(0, 0.82), (2, 0.72), (0, 0.94), (2, 0.80)}


def test_method_style_does_not_depend_on_the_other_methods():
    styles = plot.get_line_styles(["a", "b", "c", "d", "robust", "paper"])
    assert styles["robust"] == plot.get_line_styles(["robust"])["robust"]
    assert len({style["color"] for style in styles.values()}) == 6


@pytest.mark.parametrize("stored", [False, True])
def test_occupied_is_red_free_is_blue_and_north_is_up(fused, stored):
    single_agent = fuse(fused.grid, fused.reports[:1])
    ax = plot.grid(single_agent.to_xarray() if stored else single_agent)
    assert get_color_at(ax, EAST + 8, NORTH + 4).argmax() == 0
    assert get_color_at(ax, EAST + 8, NORTH - 4).argmax() == 2
    assert np.ptp(get_color_at(ax, EAST - 15, NORTH - 15)) == 0
    assert ax.images[0].get_extent() == pytest.approx(fused.grid.extent, abs=1e-6)


def test_reliability_map_distinguishes_conflict_from_missing_evidence(fused):
    classes = plot.reliability_map(fused).images[0].get_array()
    points = (-15, -15), (0, -8), (-4, 4), (7, 4)
    assert [classes[fused.grid.index(EAST + x, NORTH + y)] for x, y in points] == [0, 1, 2, 3]


def test_the_ellipse_holds_95_percent_of_its_distribution():
    covariance = np.array([[4, 1.5, 0], [1.5, 1, 0], [0, 0, 0.1]])
    ax = plot.ellipse((3, -2, 1), covariance)
    points = np.random.default_rng(0).multivariate_normal((3, -2), covariance[:2, :2], 20_000)
    inside = ax.patches[0].contains_points(ax.transData.transform(points), radius=0)
    assert inside.mean() == pytest.approx(0.95, abs=0.006)  # Four standard errors.


@pytest.mark.parametrize("agents", [["car1"], "car1"])
def test_a_scene_shows_its_agents_where_they_are_at_that_time(agents):
    actors = ["car1", "car2"] * 2
    rows = {"time": [0, 0, 1, 1], "actor": actors, "x": [0, 0, 0, 9], "y": [0, 20, 10, 20]}
    _, ax = plt.subplots()
    assert plot.scene(make_scene(rows), 0.5, ax, agents=agents) is ax
    (outline,) = ax.collections[-1].get_paths()
    assert outline.contains_points([(0, 7), (2, 5)]).tolist() == [True, False]


@pytest.mark.parametrize("hue", ["fusion", "agents"])
def test_hue_may_be_a_dimension_of_one_value(table, hue):
    table = table.isel(fusion=[0], agents=[1], radio_range=[0])
    line, *_ = plot.metric(table, "occupied_recall", hue=hue).lines
    expected = table.occupied_recall.sortby("noise").mean("seed").squeeze()
    np.testing.assert_allclose(line.get_ydata(), expected)


def test_shown_figure_may_be_saved_under_the_home_directory(fused, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    plot.show_figure(plot.grid(fused), "~/grid")
    assert (tmp_path / "grid.png").is_file()


def test_files_repeat_exactly_and_embed_truetype_fonts(fused, tmp_path):
    for name in "a", "noise_0.5":
        plot.save(plot.grid(fused), tmp_path / name)
    for suffix in ".png", ".pdf":
        first = (tmp_path / f"a{suffix}").read_bytes()
        assert first == (tmp_path / f"noise_0.5{suffix}").read_bytes()
    assert b"/FontFile2" in first
    assert b"/Type3" not in first
    assert Image.open(tmp_path / "a.png").convert("RGB").getpixel((0, 0)) == (255, 255, 255)


def test_bad_arguments_are_named(table, fused):
    with pytest.raises(ValueError, match="no 'recall' here, only occupied_recall"):
        plot.metric(table, "recall")
    with pytest.raises(ValueError, match=r"x must be .* got 'latency'"):
        plot.metric(table, "occupied_recall", x="latency")
    with pytest.raises(ValueError, match="no 'odds' here"):
        plot.grid(fused, layer="odds")
    with pytest.raises(ValueError, match="one map over y and x"):
        plot.grid(fused.to_xarray().expand_dims(agents=[1, 3]))
    with pytest.raises(ValueError, match="seen must have the grid's shape"):
        plot.view(fused.grid, np.ones((3, 3)))


def test_penetration_rate_is_the_default_x_axis_in_percent(table):
    rates = table.rename(agents="penetration_rate").assign_coords(penetration_rate=[0.0, 0.25])
    rates = rates.sel(radio_range=50).assign_coords(fusion=["late_fusion", "robust"])
    ax = plot.metric(rates, "occupied_recall")
    ax.figure.canvas.draw()
    assert ax.get_xlabel() == "Penetration rate"
    assert [float(tick.get_text().removesuffix("%")) for tick in ax.get_xticklabels()] == [0, 25]
    ax = plot.metric(rates, "occupied_recall", x="noise")
    assert ax.lines[1].get_label() == "late_fusion, 25% connected"
    with pytest.raises(ValueError, match="no penetration rate"):
        plot.metric(rates, "occupied_recall", x="noise", published=True)


def test_table_of_evaluate_reports_is_drawn_by_method():
    labels = make_scene({"time": [0, 1], "actor": ["a", "a"], "x": [5, 5], "y": [0, 0]})
    reports = [cp.Report(1, t / 10, (0, 0, 0), objects=[(5, 0, 0, 4.5, 1.8)]) for t in range(11)]
    scores = cp.evaluate_reports(reports, labels, ("late_fusion", "paper"))
    ax = plot.metric(scores, "hota")
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["late_fusion", "paper"]
    assert ax.containers[0][0].get_ydata().tolist() == pytest.approx([1, 1])


def test_lanes_and_road_surface_are_drawn_in_scene_coordinates(tmp_path):
    nodes = "".join(
        f'<node id="{index}" lat="0" lon="0">'
        f'<tag k="local_x" v="{x}"/><tag k="local_y" v="{y}"/></node>'
        for index, (x, y) in enumerate([(0, 2), (30, 2), (0, -2), (30, -2)], 1)
    )
    (tmp_path / "map.osm").write_text(
        f'<osm>{nodes}<way id="5"><nd ref="1"/><nd ref="2"/></way>'
        '<way id="6"><nd ref="3"/><nd ref="4"/></way><relation id="7">'
        '<member type="way" ref="5" role="left"/><member type="way" ref="6" role="right"/>'
        '<tag k="type" v="lanelet"/><tag k="subtype" v="road"/></relation></osm>'
    )
    (tmp_path / "tracks.csv").write_text("time,actor,x,y\n0,a,2,0\n1,a,8,0\n")
    scene = cp.read_scene(tmp_path / "tracks.csv", lanelet_map=tmp_path / "map.osm")
    ax = plot.scene(scene, grid=cp.Grid(40, 40, (15, 0)))
    assert np.nanmax(np.abs(ax.lines[0].get_ydata())) < 1e-6
    assert get_color_at(ax, 20, 1).tolist() == [232] * 3
    assert get_color_at(ax, 20, 4).tolist() == [255] * 3
