import gzip

import numpy as np
import pandas as pd
import pytest
from traffic import assert_scene_equals, compute_slip_angles, get_rows, make_circular_tracks

from cpcore.world.readers import read_scene
from cpcore.world.scene import obstacles_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TRUTH = make_circular_tracks()
CLEAN = TRUTH.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines()


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="tracks.csv", **options):
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_scene(tmp_path / name, **options)

    return read_content


DIALECTS = {
    "clean": CLEAN,
    "excel": "\ufeffsep=;\r\n" + TRUTH.to_csv(index=False, sep=";", decimal=",") + ";;;;;;;;;\r\n",
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "old mac": CLEAN.replace("\n", "\r"),
    "quoted": TRUTH.to_csv(index=False, quoting=1),
    "quoted decimal commas": TRUTH.to_csv(index=False, decimal=","),
    "capitals": CLEAN.upper(),
    "capitals with a unit": TRUTH.assign(time=TRUTH.time * 1000)
    .rename(columns={"time": "TIMEMS"})
    .to_csv(index=False),
    "title": 'Tracks, by "time\nExported: today\n\n' + CLEAN,
    "commented header": "# " + CLEAN,
    "empty rows": CLEAN.replace("\n0.3,", "\n\n  \n,,,\n0.3,"),
    "trailing separator": "\n".join([HEADER, *(line + "," for line in LINES)]),
    "index and float ids": TRUTH.astype({"actor": float}).to_csv(),
    "units row": "\n".join([HEADER, "s,,,m,m,rad,m,m,m/s,m/s", *LINES]),
    "units row without units": "\n".join([HEADER, ",-,-,-,-,-,-,-,-,-", *LINES]),
    "concatenated": "\n".join([HEADER, *LINES[:50], HEADER, *LINES[50:]]),
    "typographic minus": CLEAN.replace(",-", ",−"),
    "reordered": TRUTH.iloc[::-1, ::-1].assign(note="a, b").to_csv(index=False),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_csv_dialects_give_the_same_scene(read_content, dialect):
    assert_scene_equals(read_content(DIALECTS[dialect]), TRUTH)


@pytest.mark.parametrize(
    "date", ["2024/03/15", "15/03/2024", "3/15/2024", "15.03.2024", "15 Mar 2024", "15-Mar-2024"]
)
def test_unambiguous_dates_give_unix_time(read_content, date):
    scene = read_content(f"t,id,x,y\n{date} 9:00:00,a,0,0\n{date} 9:00:00.5,a,5,0\n")
    assert scene.time.values.tolist() == [1710493200.0, 1710493200.5]


def test_nul_padding_does_not_split_a_track(read_content):
    assert set(read_content("t,id,x,y\n0,a\0,0,0\n0.5,a,5,0\n").actor.values) == {"a"}


def test_compressed_file_with_obstacles_added(read_content):
    scene = read_content(gzip.compress(CLEAN.encode()), "my.CSV.GZ", obstacles=[(0, 0, 0, 2, 3)])
    assert_scene_equals(scene, TRUTH)
    assert scene.name == "my" and obstacles_of(scene).tolist() == [[0, 0, 0, 2, 3]]


def test_header_synonyms_and_units_are_parsed(read_content):
    table = {
        "id": np.arange(len(TRUTH)),
        "Track ID": TRUTH.actor,
        "timeMs": TRUTH.time * 1000,
        "Class": TRUTH.kind,
        "pos_x_cm": TRUTH.x * 100,
        "Y [ft]": TRUTH.y / 0.3048,
        "Heading (°)": np.degrees(TRUTH.yaw) % 360,
        "Speed (km/h)": 6 * 3.6,
        "length_mm": TRUTH.length * 1000,
        "W": TRUTH.width,
        "x_std": 0.1,
    }
    assert_scene_equals(read_content(pd.DataFrame(table)), TRUTH)


def test_only_four_columns_are_required(read_content):
    scene = read_content(TRUTH[["time", "actor", "x", "y"]].assign(w=0.7, vx=0, vy=0))
    assert_scene_equals(scene, TRUTH.assign(kind="car", length=4.5, width=1.8), atol=0.091)


def test_ids_stay_text(read_content):
    scene = read_content("t,id,x,y\n0,007,0,0\n0,7,9,0\n0,NA,18,0\n")
    assert scene.actor.values.tolist() == ["007", "7", "NA"]


@pytest.mark.parametrize(
    ("layout", "start"), [("%Y-%m-%dT%H:%M:%S.%f+01:00", 86398 - 3600), ("%H:%M:%S.%f", 86398)]
)
def test_dates_and_clock_times_across_midnight(read_content, layout, start):
    timestamps = pd.to_datetime(TRUTH.time + 86398, unit="s").dt.strftime(layout)
    assert_scene_equals(
        read_content(TRUTH.assign(time=timestamps)), TRUTH.assign(time=TRUTH.time + start)
    )


@pytest.mark.parametrize(
    ("title", "angle", "convention"),
    [
        ("heading", np.degrees(TRUTH.yaw), "degrees anticlockwise from x"),
        ("heading", (90 - np.degrees(TRUTH.yaw)) % 360, "degrees clockwise from y"),
        ("heading_deg", 90 - np.degrees(TRUTH.yaw), "clockwise from y"),
        ("heading", -TRUTH.yaw, "radians clockwise from x"),
    ],
)
def test_heading_convention_is_inferred_from_motion(read_content, title, angle, convention):
    with pytest.warns(UserWarning, match=f"{title} is read as {convention}"):
        assert_scene_equals(read_content(TRUTH.drop(columns="yaw").assign(**{title: angle})), TRUTH)


def test_small_angles_in_degrees_are_not_read_as_radians(read_content):
    time = np.arange(50) / 10
    road = {"t": time, "id": 1, "x": 30 * time, "y": 30 * time * np.tan(0.035), "yaw": 2.005}
    with pytest.warns(UserWarning, match="degrees"):
        np.testing.assert_allclose(read_content(pd.DataFrame(road)).yaw, 0.035, atol=1e-4)


def test_unwrapped_radians_and_a_reversing_car_are_kept(read_content):
    with pytest.warns(UserWarning, match="radians anticlockwise from x"):
        assert_scene_equals(read_content(TRUTH.assign(yaw=TRUTH.yaw + 4 * np.pi)), TRUTH)
    backwards = TRUTH.assign(yaw=np.angle(-np.exp(1j * TRUTH.yaw)))
    assert_scene_equals(read_content(backwards), backwards)


def test_position_noise_does_not_reject_valid_columns(read_content):
    noisy = TRUTH.assign(x=TRUTH.x + np.random.default_rng(0).normal(0, 0.7, len(TRUTH)))
    assert_scene_equals(read_content(noisy), noisy)


def test_heading_is_inferred_with_irregular_sampling(read_content):
    dense = make_circular_tracks(rate=100, seconds=10)
    uneven = dense[(dense.index % 100 < 10) | (dense.index % 25 == 0)].reset_index(drop=True)
    with pytest.warns(UserWarning, match="degrees"):
        assert_scene_equals(read_content(uneven.assign(yaw=np.degrees(uneven.yaw))), uneven)


def test_longitude_and_latitude_become_metres(read_content):
    pytest.importorskip("pyproj", reason="needs the [hybrid] extra")
    scene = read_content("time,id,lat,lon\n0,a,48,11\n0,b,48.001,11\n0,c,48,11.001\n")
    # At 48° a degree of latitude is 111,190 m, and one of longitude 74,625 m.
    np.testing.assert_allclose([scene.x, scene.y], [[0, 0, 74.625], [0, 111.19, 0]], atol=0.01)
    assert (scene.origin_latitude, scene.origin_longitude) == (48, 11)
    with pytest.raises(ValueError, match=r"line 3: lat is '0'.*invalid fixes"):
        read_content("time,id,lat,lon\n0,a,48,11\n1,a,0,0\n2,a,48,11\n")


def test_unrecognized_label_causes_a_warning(read_content):
    with pytest.warns(UserWarning, match="'horse'"):
        assert set(read_content(CLEAN.replace("bus", "horse")).kind.values) == {"car", "unknown"}


MINIMAL = TRUTH[["time", "actor", "x", "y"]]
INVALID_FILES = {
    "milliseconds": (MINIMAL.assign(time=MINIMAL.time * 1000), "does not look like seconds"),
    "frames as time": (TRUTH.assign(time=TRUTH.time * 10), "vx gives 10 times the speed"),
    "km/h": (MINIMAL.assign(speed=21.6), "speed gives 3.6.? times the speed"),
    "centimetres": (
        MINIMAL.assign(x=MINIMAL.x * 100, y=MINIMAL.y * 100),
        "typically move at 598 m/s",
    ),
    "degrees as x": (
        MINIMAL.assign(x=11 + MINIMAL.x / 7e4, y=48 + MINIMAL.y / 1e5),
        "look like degrees",
    ),
    "body velocity": (TRUTH.assign(vx=6, vy=0), "off the direction of travel"),
    "idle yaw": (TRUTH.assign(yaw=0), r"yaw is typically \d+° off"),
    "parked degrees": ("t,id,x,y,yaw\n0,a,0,0,90\n", "yaw exceeds 2π.*yaw_deg"),
    "size in cm": (TRUTH.assign(length=450), "line 2: length is '450'.*length_cm"),
    "swapped": (TRUTH.assign(length=TRUTH.width, width=TRUTH.length), "swapped"),
    "negative": (CLEAN.replace(",11.0,", ",-11.0,"), "line 42: length .*negative"),
    "class codes": (TRUTH.assign(kind=3), "line 2: kind is '3', none of car"),
    "pixels": (CLEAN.replace(",x,", ",x (px),"), "'x \\(px\\)' is in 'px'"),
    "no time": (CLEAN.replace("time", "frame"), "line 1 has no column for time"),
    "no y": (MINIMAL.drop(columns="y"), "no column for y"),
    "twice": (CLEAN.replace("width", "X"), "line 1 has 'X' twice"),
    "word": ("Title\n\nt,id,x,y\n0,a,1,2\n\n1,a,one,2\n", "line 6: x is 'one', not a number"),
    "blank": ("t,id,x,y\n0,a,1,2\n1,a,,2\n", "line 3: x is empty"),
    "no id": ("t,id,x,y\n0,a,1,2\n1,,1,2\n", "line 3: id is empty"),
    "thousands": ("t;id;x;y\n0,5;a;1.234;2,5\n", "line 2: x is '1.234'.*thousands"),
    "date": ("t,id,x,y\n01/02/2024 10:00:00,a,1,2\n", "line 2: t is '01/02/2024"),
    "extra cell": ("t,id,x,y\n0,a,1,2\n1,a,1,5,2\n", "line 3 has more cells"),
    "extra cells": ("Title\nt,id,x,y\n0,a,1,2\n1,a,1,5,2,5\n", "line 4"),
    "extra at first": ("t,id,x,y\n0,a,1,5,2,5\n", "line 2 has more cells"),
    "total": ("id,t,x,y\na,0,1,2\na,1,2,2\nTotal,1,3,4\n", "ends with a 'Total' row"),
    "two places": ("t,id,x,y\n0,a,1,2\n0,a,9,2\n", "'a' has two positions at time 0"),
    "truncated": (CLEAN[:-50], "truncated: line 121 ends after"),
    "header only": (HEADER, "no rows"),
    "empty": ("\n", "empty"),
    "prose": ("Dear reader,\nhello.\n", "line 1 is 'Dear reader,'"),
    "json": ('{"time": 0, "id": 1, "x": 2, "y": 3}\n', "JSON"),
    "picture": (b"\x89PNG\r\n\x1a\n\0\0", "the file begins with"),
    "rounded time": (MINIMAL.assign(time="1.70000E+09"), "needs more decimals"),
    "gpx": ('<?xml version="1.0"?>\n<gpx version="1.1"><trk/></gpx>', "GPX track"),
    "kml": ("<kml>\n</kml>", "KML file"),
    "map": ('<?xml version="1.0"?><osm version="0.6"/>', "lanelet_map="),
    "nmea": ("$GPGGA,120000.00,,,,,0,00,,,M,,M,,*4B\r\n", "NMEA log"),
    "rosbag": (b"#ROSBAG V2.0\n", "ROS bag"),
    "highD": ("frame,id,x,y,width,height,xVelocity,precedingId\n1,1,5,9,4,2,30,0\n", "highD"),
    "highD metadata": (
        "id,width,height,numFrames,class,drivingDirection\n1,4,2,9,Car,1\n",
        "highD",
    ),
    "NGSIM": ("Vehicle_ID,Frame_ID,Global_Time,Local_X,Local_Y\n1,1,1,1,1\n", "NGSIM"),
    "workbook": (b"PK\x03\x04", "spreadsheet"),
    "latin-1": ("t,id,x,y\n0,é,1,2\n".encode("latin-1"), "not UTF-8"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_is_rejected_with_the_cause(read_content, case):
    content, message = INVALID_FILES[case]
    with pytest.raises(ValueError, match=rf"tracks\.csv: .*{message}"):
        read_content(content)


def test_directories_missing_files_and_truncated_archives_are_rejected(read_content, tmp_path):
    with pytest.raises(ValueError, match="is a directory"):
        read_scene(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"nowhere\.csv"):
        read_scene(tmp_path / "nowhere.csv")
    with pytest.raises(ValueError, match=r"a\.csv\.gz: .*truncated"):
        read_content(gzip.compress(CLEAN.encode())[:-200], "a.csv.gz")


INTERACTION = TRUTH.rename(columns={"actor": "track_id", "kind": "agent_type", "yaw": "psi_rad"})
INTERACTION = INTERACTION.assign(timestamp_ms=(TRUTH.time * 1000).round()).drop(columns="time")
WALKER = (
    "track_id,frame_id,timestamp_ms,agent_type,x,y,vx,vy\n{},1,100,pedestrian/bicycle,3,4,0,1\n"
)


@pytest.mark.parametrize("name", ["P1", "1"])
def test_interaction_includes_the_pedestrian_file(read_content, tmp_path, name):
    assert_scene_equals(read_content(INTERACTION, "vehicle_tracks_003.csv"), TRUTH)
    (tmp_path / "pedestrian_tracks_003.csv").write_text(WALKER.format(name))
    table = get_rows(read_content(INTERACTION, "vehicle_tracks_003.csv"))
    assert len(table) == len(TRUTH) + 1
    assert table.equals(get_rows(read_scene(tmp_path / "pedestrian_tracks_003.csv")))
    assert table.iloc[-1].tolist() == [0.1, "P1", "pedestrian", 3, 4, np.pi / 2, 0.6, 0.6, 0, 1]


def test_error_in_the_pedestrian_file_names_that_file(read_content, tmp_path):
    (tmp_path / "pedestrian_tracks_003.csv").write_text(WALKER.format("P1")[:-7])
    with pytest.raises(ValueError, match=r"pedestrian_tracks_003\.csv: .*line 2"):
        read_content(INTERACTION, "vehicle_tracks_003.csv")


def test_interaction_cases_are_concatenated(read_content):
    table = get_rows(
        read_content(pd.concat([INTERACTION.assign(case_id=case) for case in (1.0, 2.0)]))
    )
    spans = table.groupby("actor").time.agg(["min", "max"])
    assert spans.loc[["1/3", "2/3"]].to_numpy().tolist() == [[0, 3.9], [5, 8.9]]


def test_real_interaction_recording(real_data):
    scene = read_scene(real_data / "interaction" / "vehicle_tracks_000.csv")
    table = get_rows(scene)
    assert table.groupby("kind").actor.nunique().to_dict() == {"car": 151, "pedestrian": 12}
    assert len(table) == 26216 + 1996 and (table.time == 100).sum() == 15
    # The centre of a real car slips a few degrees in a tight turn.
    assert (
        np.median(compute_slip_angles(scene)) < 0.02
        and np.quantile(compute_slip_angles(scene), 0.99) < 0.15
    )


@pytest.fixture
def levelx(tmp_path):
    truth = make_circular_tracks(rate=25)
    bike = truth.actor == "3"
    tracks = {
        "recordingId": 7,
        "trackId": truth.actor,
        "frame": (truth.time * 25).round().astype(int),
        "xCenter": truth.x,
        "yCenter": truth.y,
        "heading": np.degrees(truth.yaw) % 360,
        "width": truth.width.mask(bike, 0),
        "length": truth.length.mask(bike, 0),
        "xVelocity": truth.vx,
        "yVelocity": truth.vy,
        "lonVelocity": 6,
    }
    pd.DataFrame(tracks).to_csv(tmp_path / "07_tracks.csv", index=False)
    meta = "trackId,numFrames,class\n3,100,bicycle\n1,100,van\n2,100,bus\n"
    (tmp_path / "07_tracksMeta.csv").write_text(meta)
    recording = "recordingId,frameRate,xUtmOrigin,yUtmOrigin\n7,25,301221.3,5641501.3\n"
    (tmp_path / "07_recordingMeta.csv").write_text(recording)
    truth.loc[bike, ["kind", "length", "width"]] = "bicycle", 1.8, 0.6
    return truth


@pytest.mark.parametrize("part", ["tracks", "tracksMeta", "recordingMeta"])
def test_levelx_reads_from_any_of_its_three_files(tmp_path, levelx, part):
    scene = read_scene(tmp_path / f"07_{part}.csv")
    assert_scene_equals(scene, levelx)
    assert (scene.origin_easting, scene.origin_northing) == (301221.3, 5641501.3)


def test_levelx_names_missing_metadata(tmp_path, levelx):
    (tmp_path / "07_tracksMeta.csv").write_text("trackId,numFrames,class\n1,100,car\n")
    with pytest.raises(ValueError, match=r"line 102: trackId is '2', which 07_tracksMeta\.csv"):
        read_scene(tmp_path / "07_tracks.csv")
    (tmp_path / "07_recordingMeta.csv").unlink()
    with pytest.raises(ValueError, match=r"07_recordingMeta\.csv is missing"):
        read_scene(tmp_path / "07_tracks.csv")


def test_row_counter_is_rejected_as_actor_id(read_content):
    table = TRUTH.rename(columns={"actor": "car_id"}).assign(id=np.arange(len(TRUTH)))
    with pytest.raises(ValueError, match="id differs in every row"):
        read_content(table)


def test_quoted_comma_before_three_digits_stays_ambiguous(read_content):
    with pytest.raises(ValueError, match="thousands separator"):
        read_content('time,id,x,y\n0,1,"1,500",2\n1,1,"1,506",2\n')


@pytest.mark.parametrize("rate", [5, 10, 25, 100, 1000])
@pytest.mark.parametrize("has_velocity", [False, True])
def test_wrong_time_unit_is_rejected_at_any_sampling_rate(read_content, rate, has_velocity):
    table = make_circular_tracks(rate=rate, seconds=3)
    table = table[["time", "actor", "x", "y", *["vx", "vy"] * has_velocity]]
    assert read_content(table).time.max() == pytest.approx(3 - 1 / rate)
    seconds = table.pop("time")
    for title, time in [
        ("time", (seconds * rate).round()),
        ("time", seconds * 1000),
        ("time", seconds / 60),
        ("time_s", seconds * 1000),
        ("time_ms", seconds),
    ]:
        with pytest.raises(ValueError, match="time_ms"):
            read_content(table.assign(**{title: time}))


def test_slow_traffic_at_1_hz_is_accepted(read_content):
    time = np.arange(30)
    cars = pd.DataFrame({"time": time, "id": 1, "x": 9 * time.clip(10, 16), "y": 0})
    for table in (
        cars,
        cars.assign(x=0),
        cars.assign(x=1.3 * time, type="pedestrian"),
        cars.assign(x=2 * time, speed=2),
        cars.assign(x=2 * time).rename(columns={"time": "time_s"}),
    ):
        assert read_content(table).time.values.tolist() == time.tolist()


def test_reused_id_gives_separate_road_users(read_content):
    time = np.arange(200) / 10
    is_first = time < 8
    table = {
        "time": time,
        "id": 7,
        "x": is_first * (8 * time - 40),
        "y": ~is_first * (8 * time - 120),
    }
    rows = get_rows(read_content(pd.DataFrame(table)))
    assert rows.groupby("actor").time.min().to_dict() == {"7": 8.0, "7 (2)": 0.0}
    np.testing.assert_allclose(np.hypot(rows.vx, rows.vy), 8)
    table = pd.DataFrame(
        {"time": time, "id": 7, "x": 1.5 * time, "y": 0, "length": 4.5 - 4 * is_first}
    )
    rows = get_rows(read_content(table[(time < 5) | ~is_first]))
    assert rows.groupby("actor").kind.first().to_dict() == {"7": "car", "7 (2)": "pedestrian"}


def test_height_is_read_unless_it_is_an_altitude(read_content):
    np.testing.assert_allclose(read_content(TRUTH.assign(height_cm=190)).height, 1.9)
    assert "height" not in read_content(MINIMAL.assign(height=2.5))
    with pytest.warns(UserWarning, match="not a road user's height"):
        assert "height" not in read_content(TRUTH.assign(height=312.0))


def test_generic_table_with_sumo_column_names_is_not_read_as_fcd(read_content):
    table = TRUTH[["time", "actor", "x", "y", "yaw"]].set_axis(
        ["time", "id", "x", "y", "angle"], axis=1
    )
    scene = read_content(table.to_csv(sep=";", index=False, float_format="%.2f"))
    np.testing.assert_allclose(get_rows(scene).x, TRUTH.x, atol=0.005)
    with pytest.raises(ValueError, match="vtypes applies only to SUMO"):
        read_content(TRUTH, vtypes="types.xml")
