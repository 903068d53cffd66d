import gzip
import subprocess

import numpy as np
import pytest
import xarray as xr
from traffic import assert_scene_equals, compute_slip_angles, get_rows, make_circular_tracks
from twins import make_twin

from cpcore.world import road_network
from cpcore.world.actor_geometry import SUMO_CLASSES
from cpcore.world.readers import read_scene
from cpcore.world.readers.sumo_types import VehicleTypes
from cpcore.world.scene import Timeline
from cpcore.world.simulators import Sumo

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TRUTH = make_circular_tracks()
TYPES = """<routes><vType id="t1" length="4.6" width="1.9"/><vTypeDistribution id="mix">
<vType id="t2" vClass="bus" length="11"/><vType id="t3" length="4.1" width="1.7"/>
</vTypeDistribution></routes>"""


def make_fcd(header=""):
    lines = [f"<!-- {header} -->", "<fcd-export>"]
    for time, actors in TRUTH.groupby("time"):
        lines.append(f'<timestep time="{time}">')
        for row in actors.itertuples():
            x, y = np.array([row.x, row.y]) + row.length / 2 * np.array([row.vx, row.vy]) / 6
            bearing = np.degrees(np.arctan2(row.vx, row.vy)) % 360
            lines.append(
                f'<vehicle id="{row.actor}" x="{x}" y="{y}" angle="{bearing}" '
                f'type="t{row.actor}" speed="6"/>'
            )
        lines.append("</timestep>")
    return "\n".join([*lines, "</fcd-export>"])


def write_file(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    return path


@pytest.mark.parametrize("name", ["fcd.xml", "fcd.xml.gz"])
def test_bumpers_and_bearings_become_boxes(tmp_path, name):
    write_file(tmp_path / "city.rou.xml", TYPES)
    assert_scene_equals(read_scene(write_file(tmp_path / name, make_fcd())), TRUTH)


def test_types_come_from_the_file_that_the_header_or_the_caller_names(tmp_path):
    types = write_file(tmp_path / "in" / "fleet.xml", TYPES)
    write_file(tmp_path / "other.rou.xml", TYPES.replace("4.6", "3"))
    named = write_file(
        tmp_path / "named.xml", make_fcd('<route-files value="gone.xml,in/fleet.xml"/>')
    )
    assert_scene_equals(read_scene(named), TRUTH)
    fcd_path = write_file(tmp_path / "bare.xml", make_fcd())
    assert_scene_equals(read_scene(fcd_path, vtypes=types), TRUTH)
    write_file(tmp_path / "third.rou.xml", TYPES)
    with pytest.raises(ValueError, match=r"'t1' has 2 different.*vtypes="):
        read_scene(fcd_path)


def test_undefined_types_get_default_sizes_and_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="no definition.*city_bus"):
        scene = read_scene(
            write_file(tmp_path / "fcd.xml", make_fcd().replace('"t2"', '"city_bus@2"'))
        )
    assert scene.length.values[:3].tolist() == [5, 12, 5] and scene.kind[1] == "bus"


PERSON_FILES = {
    "nested.xml": """<fcd-export><timestep time="00:01:00">
        <vehicle id="0" x="2.5" y="0" angle="90" type="DEFAULT_VEHTYPE" speed="3">
        <person id="nested" x="2" y="0" angle="90" speed="3"/></vehicle>
        <person id="rider" x="2.5" y="0" angle="90" type="DEFAULT_PEDTYPE" speed="3"/>
        <person id="0" x="0" y="9" angle="0" type="DEFAULT_PEDTYPE" speed="1"/>
        </timestep></fcd-export>""",
    "sumo.csv": "timestep_time;vehicle_id;vehicle_x;vehicle_y;vehicle_angle;vehicle_type;"
    "vehicle_speed;vehicle_lane;vehicle_edge\n59;;;;;;;;\n60;0;2.5;0;90;DEFAULT_VEHTYPE;3;e_0;\n"
    "60;rider;2.5;0;90;DEFAULT_PEDTYPE;3;;e\n60;0;0;9;0;DEFAULT_PEDTYPE;1;;e\n",
    "plain-header.csv": "time;id;x;y;angle;type;speed;pos;lane;edge;slope\n"
    "60;0;2.5;0;90;DEFAULT_VEHTYPE;3;0;e_0;;0\n60;0;0;9;0;DEFAULT_PEDTYPE;1;0;;e;0\n",
    "reordered.csv": "id,time,type,y,x,speed,angle,\n0,60,DEFAULT_VEHTYPE,0,2.5,3,90,\n"
    "0,60,DEFAULT_PEDTYPE,9,0,1,0,\n",
    "xml2csv.csv": "timestep_time;vehicle_id;vehicle_x;vehicle_y;vehicle_angle;vehicle_type;"
    "vehicle_speed;person_id;person_x;person_y;person_angle;person_speed\n"
    "60;0;2.5;0;90;DEFAULT_VEHTYPE;3;;;;;\n60;;;;;;;0;0;9;0;1\n",
}


@pytest.mark.parametrize("name", PERSON_FILES)
def test_persons_get_distinct_ids_and_passengers_are_dropped(tmp_path, name):
    table = get_rows(read_scene(write_file(tmp_path / name, PERSON_FILES[name])))
    assert table.actor.tolist() == ["0", "person 0"]
    assert table.kind.tolist() == ["car", "pedestrian"]
    expected = [[60, 0, 0, 3, 0], [60, 0, 9 - 0.215 / 2, 0, 1]]
    np.testing.assert_allclose(table[["time", "x", "y", "vx", "vy"]], expected, atol=1e-12)


def test_geographic_output_is_projected(tmp_path):
    pytest.importorskip("pyproj", reason="needs the [hybrid] extra")
    step = '<timestep time="{}"><vehicle id="a" x="11" y="{}" angle="0" speed="11.1"/></timestep>'
    content = f"<fcd-export>{step.format(0, 48)}{step.format(1, 48.0001)}</fcd-export>"
    content = content.replace('id="a"', 'id="a" type="DEFAULT_VEHTYPE"')
    scene = read_scene(write_file(tmp_path / "geo.xml", content))
    np.testing.assert_allclose(scene.y, [-2.5, 11.119 - 2.5], atol=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_fcd()[:-40], "truncated or invalid at line 201"),
        (make_fcd().replace(' x="', ' z="', 1), "line 4: 'x' is missing"),
        (make_fcd().replace('speed="6"', 'speed="fast"'), "line 4: .*'fast'"),
        (TYPES, "SUMO file without tracks"),
        ("<fcd-export><timestep time='0'/></fcd-export>", "no vehicle or person"),
    ],
    ids=["cut", "attribute", "word", "foreign", "nobody"],
)
def test_error_names_the_file_and_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"fcd\.xml: .*{message}"):
        read_scene(write_file(tmp_path / "fcd.xml", content))


def test_sumo_output_matches_the_simulated_scenario(tmp_path):
    pytest.importorskip("sumo", reason="needs the [sumo] extra")
    command, scenes = road_network.write_scenario(tmp_path), []
    for name in ("fcd.xml.gz", "fcd.csv"):
        subprocess.run([*command, "--end=40", f"--fcd-output={tmp_path / name}"], check=True)
        scenes.append(read_scene(tmp_path / name))
        assert_scene_equals(scenes[-1], get_rows(scenes[0]), atol=1e-9)
    table = get_rows(scenes[0])
    assert {"car", "pedestrian"} <= set(table.kind)
    assert set(table.length) <= {0.6, *(body[1] for body in road_network.VEHICLE_TYPES.values())}
    assert (
        np.median(compute_slip_angles(scenes[0])) < 0.01
        and np.quantile(compute_slip_angles(scenes[0]), 0.99) < 0.15
    )
    # SUMO inserts a vehicle with its rear 0.1 m into the lane, which begins at the arm's end.
    first = table.query("kind == 'car'").groupby("actor").first()
    rear = np.maximum(first.x.abs(), first.y.abs()) + first.length / 2
    np.testing.assert_allclose(rear, road_network.ARM_LENGTH - 0.1, atol=0.01)


def make_single_vehicle_fcd(rows):
    """Return FCD with one element per (time, tag, attributes) row."""
    steps = (
        f'<timestep time="{time}"><{tag} id="a" {text}/></timestep>' for time, tag, text in rows
    )
    return f"<fcd-export>{''.join(steps)}</fcd-export>"


def test_teleport_starts_a_new_track(tmp_path):
    rows = [
        (
            time,
            "vehicle",
            f'x="{x}" y="0" angle="90" type="DEFAULT_VEHTYPE" speed="{10 * (x > 20)}"',
        )
        for time, x in enumerate([20, 20, 20, 120, 130, 140, 150])
    ]
    timeline = Timeline(read_scene(write_file(tmp_path / "fcd.xml", make_single_vehicle_fcd(rows))))
    assert [timeline.frame(t).actors for t in (1.5, 2.5, 3.5)] == [("a (2)",), (), ("a",)]


def test_grid_convergence_is_removed_from_geographic_output(tmp_path):
    # Due east at 60° N, 3° east of the UTM zone's central meridian, SUMO's angle is 87.41°.
    attributes = 'x="{:.6f}" y="60" angle="87.41" type="DEFAULT_VEHTYPE" speed="10"'
    rows = [(time, "vehicle", attributes.format(11.99 + time / 5580)) for time in range(20)]
    scene = read_scene(write_file(tmp_path / "fcd.xml", make_single_vehicle_fcd(rows)))
    np.testing.assert_allclose([scene.yaw, scene.y], 0, atol=0.005)


def test_passenger_of_an_unrecorded_vehicle_is_dropped_for_the_ride(tmp_path):
    speeds = [1.2, 1.3, 0, 2, 5, 9, 3, 0, 0, 1, 0, 3, 6, 2, 0, 1.1, 1.3]
    rows = [
        (time, "person", f'x="{x}" y="0" angle="90" speed="{speed}"')
        for time, (x, speed) in enumerate(zip(np.cumsum(speeds), speeds, strict=True))
    ]
    with pytest.warns(UserWarning, match="left out as passengers"):
        scene = read_scene(write_file(tmp_path / "fcd.xml", make_single_vehicle_fcd(rows)))
    assert scene.time.values.tolist() == [0, 1, 14, 15, 16]


@pytest.fixture(scope="module")
def grid_network(tmp_path_factory):
    sumolib = pytest.importorskip("sumolib", reason="needs the [sumo] extra")
    path = tmp_path_factory.mktemp("network") / "grid.net.xml"
    command = [sumolib.checkBinary("netgenerate"), "--grid", "--grid.number=2", "-o", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


def test_vehicle_types_match_sumo(tmp_path, grid_network):
    import libsumo
    from sumolib.net.lane import SUMO_VEHICLE_CLASSES

    assert SUMO_CLASSES.keys() >= SUMO_VEHICLE_CLASSES
    definitions = "".join(f'<vType id="{name}" vClass="{name}"/>' for name in SUMO_CLASSES)
    definitions += """<vType id="base" vClass="bus" length="18"/><vType id="copy" refId="base"/>
        <vType id="derived" refId="copy" vClass="truck" height="3.9"/>
        <vType id="wide" refId="DEFAULT_BIKETYPE" width="1"/>
        <vType id="DEFAULT_TAXITYPE" width="2"/>"""
    path = write_file(tmp_path / "types.add.xml", f"<additional>{definitions}</additional>")
    types, sumo_types = VehicleTypes(path, None), libsumo.vehicletype
    libsumo.start(["sumo", "-n", str(grid_network), "-a", str(path), "--no-warnings"])
    try:
        for name in sumo_types.getIDList():
            kind = SUMO_CLASSES[sumo_types.getVehicleClass(name)].kind
            size = sumo_types.getLength(name), sumo_types.getWidth(name), sumo_types.getHeight(name)
            assert types.resolve_type(name)[1] == (kind, *size), name
    finally:
        libsumo.close()


MIXED_ROUTES = """<routes><vType id="b" vClass="bus"/>
    <vType id="w" vClass="pedestrian" length=".5"/>
    <vType id="p" vClass="private" height="1.9"/>
    <container id="box" depart="0" departPos="10"><tranship from="A0B0" to="B0B1"/></container>
    <person id="rider" depart="0" departPos="10"><ride from="A0B0" to="B0B1" lines="bus"/></person>
    <person id="car" type="w" depart="0"><walk from="A0A1" to="A1B1"/></person>
    <vehicle id="bus" type="b" depart="{0}"><route edges="A0B0 B0B1"/>
    <stop lane="A0B0_0" startPos="0" endPos="20" duration="1"/></vehicle>
    <vehicle id="car" type="p" depart="{0}"><route edges="B1A1 A1A0 A0B0"/></vehicle></routes>"""


@pytest.mark.parametrize("first_departure", [0, 3])  # SUMO names columns after the first element.
def test_xml_and_every_csv_form_give_the_same_scene(tmp_path, grid_network, first_departure):
    from sumolib import checkBinary

    routes = write_file(tmp_path / "mixed.rou.xml", MIXED_ROUTES.format(first_departure))

    def simulate_scene(name, options=""):
        command = [checkBinary("sumo"), "-n", grid_network, "-r", routes, "--end=16"]
        command += ["--fcd-output", tmp_path / name, *options.split()]
        subprocess.run(command, check=True, capture_output=True)
        return read_scene(tmp_path / name).drop_attrs()

    expected = simulate_scene("fcd.xml")
    rows = get_rows(expected)
    kinds = {"bus": "bus", "car": "car", "person car": "pedestrian", "rider": "pedestrian"}
    assert rows.groupby("actor").kind.first().to_dict() == kinds
    assert not rows.query("actor == 'rider'").vx.any()  # It only waits for the bus.
    for options in (
        "",
        "--output.column-header=full",
        "--output.column-header=plain",
        "--output.column-header=plain --fcd-output.attributes=x,y,angle,type,speed",
        "--output.column-separator=, --human-readable-time --fcd-output.acceleration",
    ):
        xr.testing.assert_identical(simulate_scene("fcd.csv", options), expected)


def test_live_adapter_and_reader_agree_on_kinds_and_sizes(tmp_path, grid_network):
    write_file(tmp_path / "mixed.rou.xml", MIXED_ROUTES.format(0))
    config = write_file(
        tmp_path / "mixed.sumocfg",
        f'<configuration><net-file value="{grid_network}"/><route-files value="mixed.rou.xml"/>'
        '<fcd-output value="fcd.xml"/></configuration>',
    )
    simulator = Sumo(config, warm_up=8)
    with simulator.open():
        live = simulator.step(make_twin(0.0, 50.0, 50.0, 0.0))
    recorded = Timeline(read_scene(tmp_path / "fcd.xml")).frame(8.0)
    assert live.actors == (*recorded.actors, "real")
    assert live.kinds[:-1].tolist() == recorded.kinds.tolist() == ["bus", "car", "pedestrian"]
    assert live.heights[:-1].tolist() == recorded.heights.tolist() == [3.4, 1.9, 1.719]
    np.testing.assert_allclose(live.boxes[:-1], recorded.boxes, atol=0.006)  # FCD has 2 decimals.
