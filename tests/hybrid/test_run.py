"""Whole hybrid runs, their recordings and their replays."""

import math
import shutil
import signal
from contextlib import contextmanager, nullcontext
from pathlib import Path

import mistune
import numpy as np
import pytest
import xarray as xr
from listeners import find_free_udp_port, serve_tcp
from shapely import affinity, box

import cpcore as cp
from cpcore import hybrid
from cpcore.hybrid import recording
from cpcore.hybrid.gnss_simulation import format_gga, format_sentence

CENTER = (48.0, 11.0)
FORMAT_1_RECORDING = Path(__file__).with_name("format-1")
FAST_SETTINGS = cp.Settings(cell_size=1.0, particles=300, warm_up=1.0)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def traffic():
    scene = cp.roundabout()
    return scene.isel(state=(scene.time <= 30).values).assign_attrs(site="[[0, 0], [19.9], false]")


@pytest.fixture
def run(traffic):
    def run(vehicle, simulator=traffic, out=None, **options):
        return hybrid.run(
            vehicle, simulator, out, **{"settings": FAST_SETTINGS, "progress": False} | options
        )

    return run


def simulate_laps(duration=8, name="laps.nmea", **options):
    return hybrid.simulate_log(name, duration, **options)


def write_lines(lines, name="write_lines.nmea"):
    Path(name).write_text("".join(lines))
    return name


def load_twin(out):
    scene = hybrid.load(out)[0]
    return scene.isel(state=(scene.actor == "real").values)


def test_a_run_needs_only_a_log():
    result = hybrid.run(simulate_laps(12))
    assert result.sizes["time"] == 121 and result.scored.sum() == 71
    assert (result.truth, result.vehicle_simulated, result.ended) == ("fixes", 1, "log ended")
    assert "**simulated**" in hybrid.summary(result)
    assert result.sees.mean() > 2 and result.seen_by.mean() > 0.5
    alone, together = result.grid_f1.sel(fusion="paper").values
    assert together > alone + 0.2 and result.pose_error[50:].max() < 1.5
    (directory,) = Path("runs").iterdir()
    xr.testing.assert_identical(hybrid.load(directory)[1], result)
    assert "real" in cp.read_scene(directory / "scene.nc").actor


@pytest.mark.parametrize("simulator", ["replay", "sumo"])
def test_a_replay_gives_the_recorded_result(run, traffic, simulator):
    if simulator == "sumo":
        pytest.importorskip("libsumo", reason="needs the [sumo] extra")
    sensors = [[cp.Sensor(30)], [cp.Sensor(50, 2.0, (1, 0, 0))]]
    settings = cp.Settings(
        cell_size=1, sensors=sensors, roadside=[(0, 30, 0)], latency=0.2, loss=0.3
    )
    options = {
        "noise": 2,
        "seed": 4,
        "fusion": ("paper", cp.Method(dilation=1)),
        "settings": settings,
    }
    result = run(simulate_laps(3), traffic if simulator == "replay" else "sumo", "out", **options)
    xr.testing.assert_identical(hybrid.replay("out"), result)
    assert not hybrid.replay("out", seed=5).counts.equals(result.counts)


def test_a_replay_with_changes_equals_a_run_with_them(run):
    run(simulate_laps(3), out="out")
    changes = {"noise": 1.5, "agents": 3, "fusion": {"wide": cp.Method(dilation=1)}}
    direct = run("laps.nmea", "out/scene.nc", **changes)
    xr.testing.assert_identical(hybrid.replay("out", **changes).counts, direct.counts)


def test_no_future_fix_reaches_the_filter(run):
    lines = simulate_laps().read_text().splitlines(keepends=True)
    diverging_lines = (
        simulate_laps(name="other.nmea", radius=24, speed=7.2).read_text().splitlines(keepends=True)
    )
    one, other = (
        run(write_lines(lines[:5] + rest[5:]), anchor=CENTER, noise=1)
        for rest in (lines, diverging_lines)
    )
    xr.testing.assert_identical(one.pose[:50], other.pose[:50])
    assert not one.pose[50].equals(other.pose[50])
    assert not one.pose_error[45].equals(
        other.pose_error[45]
    )  # The twin, as ground truth, uses the next fix.


def test_noise_reaches_the_filter_and_not_the_twin(run):
    log = simulate_laps(rate=5)
    exact, noisy = (run(log, out=f"out{noise}", noise=noise, agents=1) for noise in (0, 2))
    xr.testing.assert_identical(load_twin("out0"), load_twin("out2"))
    assert noisy.pose_rmse > 2 * exact.pose_rmse
    np.testing.assert_allclose(exact.last_fix_error[::2], 0, atol=1e-9)
    np.testing.assert_allclose(exact.last_fix_error[11::2], 0.6, atol=0.15)  # 0.1 s at 6 m/s
    assert 2 < np.sqrt((noisy.last_fix_error**2).mean()) < 3.7


def test_the_twin_follows_a_reference_on_a_unix_clock(run):
    time = np.arange(10, 71) / 10
    lat, lon = 20 * np.sin(0.3 * time) / 111_190, 20 * np.cos(0.3 * time) / 74_625
    rows = (
        f"{20_000 * 86400 + 43200 + t},{48 + a},{11 + b}\n"
        for t, a, b in zip(time, lat, lon, strict=True)
    )
    reference = write_lines(["time,lat,lon\n", *rows], "rtk.csv")
    result = run(simulate_laps(error=2), out="out", reference=reference, anchor=CENTER)
    assert (result.truth, result.reference, result.sizes["time"]) == ("reference", "rtk.csv", 61)
    twin = load_twin("out")
    np.testing.assert_allclose(twin.x + 1j * twin.y, 20 * np.exp(0.3j * time), atol=0.02)
    with pytest.raises(ValueError, match="must overlap"):
        run("laps.nmea", reference=write_lines([format_gga(t, *CENTER) for t in (50000, 50001)]))


def test_a_reference_in_gps_time_is_corrected(run):
    positions = list(enumerate((48 + 5 * t / 111_190, 11) for t in range(11)))
    log = write_lines([format_gga(t, *position) for t, position in positions])
    reference = write_lines(
        [format_gga(t + 18, *position) for t, position in positions], "rtk.nmea"
    )
    result = run(log, reference=reference, agents=1)
    assert result.reference_offset == -18 and "corrected by -18 s" in hybrid.summary(result)
    assert result.sizes["time"] == 101 and result.pose_error[50:].max() < 1.5


def test_the_receivers_accuracy_is_used_unless_the_user_gives_one(run):
    def compute_sigma(quality, hdop, **options):
        lines = [format_gga(t, 48 + 5 * t / 111_190, 11, quality, hdop) for t in range(5)]
        result = run(hybrid.Vehicle(write_lines(lines), **options), agents=1)
        return result.pose_sigma[-1].item()

    assert compute_sigma(4, 1.0) < 0.05
    assert compute_sigma(1, 2.0) == pytest.approx(3.0, rel=0.2)
    assert compute_sigma(1, 2.0, gnss_sigma=0.3) == pytest.approx(0.3, rel=0.2)


def test_a_placeholder_speed_in_nmea_is_counted_and_left_out(run):
    fields = [line.split(",") for line in simulate_laps(12).read_text().splitlines()]
    lines = [format_sentence(f"GPRMC,{f[1]},A,{','.join(f[2:6])},0.0,,010625,,,A") for f in fields]
    result = run(write_lines(lines), agents=1)
    assert result.faults.sel(fault="bad_speed").sum() == result.faults.sum() == 13
    assert result.inputs.sel(input="speed").isnull().all() and result.pose_error[50:].median() < 1


def test_optional_metrics_are_recorded_and_replayed(run):
    exact = cp.Settings(cell_size=1, position_error=0, miss_rate=0, min_visible=0, warm_up=1)
    result = run(
        simulate_laps(4, rate=10, error=0), out="out", settings=exact, metrics=("objects", "kinds")
    )
    alone, together = result.object_recall.sel(fusion="paper").values
    assert together > alone + 0.1 and result.ap_50.max() > 0.8 and result.hota.max() > 0.6
    assert 0.8 < result.vehicle_awareness.max() <= 1
    xr.testing.assert_identical(hybrid.replay("out"), result)
    assert "ap_50" not in hybrid.replay("out", metrics=())


def test_counts_are_read_by_label():
    result = hybrid.load(FORMAT_1_RECORDING)[1]
    counts = result.counts.isel(time=result.scored.values).sum("time")
    shuffled = hybrid.scores(counts.isel(counted=slice(None, None, -1)))
    for name in ("coverage", "grid_f1", "awareness", "pose_rmse"):
        np.testing.assert_array_equal(shuffled[name], result[name])


def test_file_names_stay_text_in_the_summary():
    names = dict.fromkeys(("vehicle", "reference", "simulator"), "`a`<b>``\n\n<i>")
    html = mistune.html(hybrid.summary(hybrid.load(FORMAT_1_RECORDING)[1].assign_attrs(names)))
    assert html.count("<code>`a`&lt;b&gt;`` &lt;i&gt;</code>") == 3


def test_odometry_predicts_a_scaled_and_mirrored_drive_between_fixes(run):
    def format_row(k):
        fix = f"{10 * math.cos(k / 30)},{-10 * math.sin(k / 30)}" if k % 20 == 0 else ","
        return f"{k / 10},{fix},{10 / 3},{-math.atan(0.27)}\n"

    log = write_lines(["time,x,y,speed,steering\n", *map(format_row, range(121))], "log.csv")
    result = run(hybrid.Vehicle(log, gnss_sigma=0.1, antenna=1.0), out="out", agents=1)
    assert "scaled by 1.99" in result.anchored and "mirrored" in result.anchored
    assert result.pose_error[60:].max() < 0.5  # A straight line would be 4 m off after 2 s.
    twin = load_twin("out")
    np.testing.assert_allclose(np.hypot(twin.x, twin.y), math.hypot(19.9, 1), atol=0.03)


def test_faults_are_counted_and_an_outage_is_flagged_unscored_and_uncertain(run):
    lines = simulate_laps(20, error=0.1).read_text().splitlines(keepends=True)
    lost = [
        format_sentence(f"GPGGA,1200{second}.00,,,,,0,00,99.9,,,,,,") for second in (10, 11, 12)
    ]
    faulty = [*lines[:4], lines[3], lines[1].replace("GPGGA,12", "GPGGA,13"), lines[5], lines[4]]
    result = run(write_lines([*faulty, *lines[6:10], *lost, *lines[15:]]), agents=1)
    fault_counts = {kind: n for kind, n in result.faults.sum("time").to_series().items() if n}
    assert fault_counts == {
        "bad_checksum": 1,
        "no_fix": 3,
        "repeated": 1,
        "reordered": 1,
        "stall": 2,
    }
    assert result.faults.sel(fault="no_fix", time=[10, 11, 12]).all()
    assert result.sizes["time"] == 201 and result.fix_age.sel(time=14.9) == pytest.approx(5.9)
    outage = result.sel(time=slice(10.6, 14.9))
    assert outage.stalled.all() and outage.guessed.all() and not outage.scored.any()
    before, during, after = result.pose_sigma.sel(time=[9, 14.9, 18])
    assert during > 5 * max(before, after)
    assert result.pose_error.sel(time=slice(18, None)).max() < 2


def test_a_stream_gives_what_its_log_gives(run):
    log = simulate_laps(12)
    lines = log.read_bytes().splitlines(keepends=True)
    with serve_tcp(b"".join(lines[:3]), b"".join(lines[3:])) as url:
        live = run(url, realtime=False, duration=12, noise=1, anchor=CENTER)
    xr.testing.assert_identical(live.counts, run(log, noise=1, anchor=CENTER).counts)


def test_a_stream_that_ends_early_is_still_anchored_and_recorded(run):
    with serve_tcp(simulate_laps(7).read_bytes()) as url:
        result = run(url, timeout=0.5)
    assert result.ended == "silence" and result.sizes["time"] == 71
    assert "fitted to a driven circle" in result.anchored and result.scored.any()


def test_a_paced_udp_stream_replays_exactly(run):
    url, log = f"udp://:{find_free_udp_port()}", simulate_laps(60, rate=10)
    with hybrid.broadcast(log, url, wait=0):
        result = run(url, out="out", anchor=CENTER, duration=1.0, delay=0)
    assert result.sizes["time"] == 11 and result.ended == "duration"
    xr.testing.assert_identical(hybrid.replay("out"), result)


def test_stream_timeout_lists_possible_causes(run):
    with pytest.raises(TimeoutError, match=r"0 sentences received.*loopback only"):
        run(f"udp://:{find_free_udp_port()}", timeout=0.1)
    assert not Path("runs").exists()


class StaticSimulator(hybrid.Simulator):
    """Stationary boxes on the ring. Raises `error`, if given, at 3 s."""

    boxes = ((19, 6, 0.3, 6, 2), (12, 13, 2.0, 4, 2), (0, 0, 0, 4, 2))

    def __init__(self, error=None):
        self.error, self.closed = error, False

    @contextmanager
    def open(self, seed=0):
        try:
            yield hybrid.Site((0.0, 0.0), (20.0,))
        finally:
            self.closed = True

    def step(self, twin):
        if self.error and twin.time >= 3:
            raise self.error
        return hybrid.with_twin(
            twin, [(f"p{i}", "car", b, (0, 0)) for i, b in enumerate(self.boxes)]
        )


def test_overlaps_agree_with_shapely_and_too_few_agents_give_a_warning(run):
    def create_polygon(x, y, yaw, length, width):
        rotated = affinity.rotate(
            box(-length / 2, -width / 2, length / 2, width / 2), yaw, use_radians=True
        )
        return affinity.translate(rotated, x, y)

    with pytest.warns(UserWarning, match="agents is 6, but at most 4 vehicles"):
        result = run(simulate_laps(5), StaticSimulator(), "out", anchor=CENTER)
    twins = load_twin("out")[["x", "y", "yaw", "length", "width"]].to_dataframe().values
    expected = [
        sum(create_polygon(*t).intersects(create_polygon(*b)) for b in StaticSimulator.boxes)
        for t in twins
    ]
    assert result.overlaps.values.tolist() == expected and 5 < sum(expected) < 40


def test_ctrl_c_and_errors_keep_what_was_recorded(run):
    result = run(
        simulate_laps(), simulator := StaticSimulator(KeyboardInterrupt), "stopped", agents=2
    )
    assert (result.ended, result.sizes["time"], simulator.closed) == ("interrupted", 30, True)
    xr.testing.assert_identical(hybrid.replay("stopped"), result)
    with pytest.raises(RuntimeError, match="server gone"):
        run(
            "laps.nmea",
            simulator := StaticSimulator(RuntimeError("server gone")),
            "failed",
            agents=2,
        )
    result = hybrid.load("failed")[1]
    assert (result.ended, result.sizes["time"], simulator.closed) == ("error", 30, True)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_sighup_and_sigterm_save_the_recording_and_exit(run, number):
    def send_signal(outcome):
        if outcome.frame.time > 1.95:
            signal.raise_signal(number)

    previous_handler = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit):
            run(simulate_laps(), out="kept", watch=send_signal)
    finally:
        assert signal.signal(number, previous_handler) is signal.SIG_DFL
    result = hybrid.load("kept")[1]
    assert (result.ended, result.sizes["time"]) == ("interrupted", 20)


@pytest.mark.parametrize("second_signal", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_does_not_interrupt_saving(run, monkeypatch, second_signal):
    def send_interrupt(outcome):
        if outcome.frame.time > 1.95:
            signal.raise_signal(signal.SIGINT)

    def write_scene(*arguments):
        signal.raise_signal(second_signal)
        cp.write_scene(*arguments)

    monkeypatch.setattr(recording, "write_scene", write_scene)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit) if second_signal == signal.SIGTERM else nullcontext():
            run(simulate_laps(), out="out", watch=send_interrupt)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert sorted(path.name for path in Path("out").iterdir()) == ["result.nc", "scene.nc"]
    assert hybrid.load("out")[1].sizes["time"] == 20


@pytest.mark.parametrize("out", ["directory", "drive.nc"])
def test_the_files_of_a_killed_run_hold_every_completed_step(run, out):
    def copy_files(outcome):  # A killed process leaves exactly what is on disk at that moment.
        if outcome.frame.time == 3 and outcome.agents == 1:
            shutil.copytree("running", "killed")

    result = run(simulate_laps(4), out=f"running/{out}", watch=copy_files, noise=1)
    (journal,) = Path("killed").rglob("*.jsonl")
    journal.write_bytes(journal.read_bytes() + b'[3.0, ["re')
    recovered = hybrid.load(f"killed/{out}")[1]
    assert recovered.ended == "killed"
    xr.testing.assert_identical(recovered.counts, result.counts[:30])
    xr.testing.assert_identical(hybrid.replay(f"killed/{out}").counts, recovered.counts)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        run("laps.nmea", out=f"killed/{out}")


def test_a_stream_is_kept_if_its_run_cannot_start(run):
    data = simulate_laps().read_bytes()
    with serve_tcp(data) as url, pytest.raises(ValueError, match="anchor leaves"):
        run(url, out="out", anchor=(0, 0))
    assert Path("out/stream.nmea").read_bytes() == data


def test_a_truncated_result_is_named():
    shutil.copytree(FORMAT_1_RECORDING, "out")
    Path("out/result.nc").write_bytes(Path("out/result.nc").read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"result\.nc.*truncated"):
        hybrid.load("out")


@pytest.mark.parametrize("out", ["directory", "drive.nc"])
def test_a_recording_is_replaced_only_on_request(run, out):
    first = run(simulate_laps(2), out=out)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        run("laps.nmea", out=out, seed=1)
    assert hybrid.load(out)[1].identical(first)
    run("laps.nmea", out=out, seed=1, overwrite=True)
    assert hybrid.load(out)[1].seed == 1


def test_a_result_written_by_another_run_is_not_overwritten(run):
    def write_other_result(outcome):
        Path("out").mkdir(exist_ok=True)
        Path("out/result.nc").write_text("another run")

    with pytest.warns(UserWarning, match="out-2"):
        result = run(simulate_laps(2), out="out", watch=write_other_result)
    assert Path("out/result.nc").read_text() == "another run" and hybrid.load("out-2")[1].identical(
        result
    )


def test_a_replay_refuses_another_scene_and_requires_a_custom_method_again(run):
    def return_prior(grid, reports, *, obstacles, time, previous):
        return np.full(grid.shape, 0.5)

    result = run(simulate_laps(2), out="one", fusion=return_prior)
    with pytest.raises(ValueError, match="fusion must be given again"):
        hybrid.replay("one")
    assert hybrid.replay("one", fusion=return_prior).identical(result)
    cp.write_scene(hybrid.load("one")[0].isel(state=slice(50)), "one/scene.nc")
    with pytest.raises(ValueError, match="is not the scene"):
        hybrid.replay("one", fusion=return_prior)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": -1}, "noise must be at least 0"),
        ({"anchor": CENTER[::-1]}, "anchor leaves the drive"),
        ({"anchor": (1, 2, 3)}, "anchor must have shape"),
        ({"realtime": "no"}, "realtime must be a bool"),
        ({"duration": 0}, "duration must be at least"),
        ({"settings": {}}, "settings must be a Settings"),
        ({"metrics": "hota"}, "metrics must be one of"),
        ({"out": 3}, "out must be the path"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(run, options, message):
    with pytest.raises(ValueError, match=message):
        run(simulate_laps(2), **options)
    assert not Path("runs").exists()


def test_a_log_past_the_limit_is_refused_before_it_is_run(run):
    with pytest.raises(ValueError, match="limit is 14400 s"):
        run(write_lines([format_gga(t, *CENTER) for t in (0, 1, 20000, 20001)]))


def test_the_real_log_laps_the_ring_among_sumo_traffic(run, real_data):
    pytest.importorskip("libsumo", reason="needs the [sumo] extra")
    result = run(real_data / "nmea/ruggles_circle.nmea", "sumo", "out")
    twin = load_twin("out")
    assert (result.sizes["time"], result.vehicle_simulated) == (651, 0)
    assert np.ptp(np.unwrap(twin.yaw)) / math.tau == pytest.approx(3.24, abs=0.05)
    assert np.hypot(twin.x, twin.y).mean() == pytest.approx(19.9, abs=0.1)
    assert (result.connected == 6).all() and result.pose_error[50:].mean() < 1


def test_a_stored_recording_of_format_1_loads_and_replays():
    scene, result = hybrid.load(FORMAT_1_RECORDING)
    stored = xr.load_dataset(FORMAT_1_RECORDING / "result.nc", decode_timedelta=False)
    xr.testing.assert_identical(result, stored)
    assert (result.hybrid_format, result.ended, result.sizes["time"]) == (1, "log ended", 21)
    assert set(scene.actor.values) == {"real", "p0", "p1", "p2"}
    assert result.inputs.sel(input="x")[0] == pytest.approx(20, abs=0.01)
    assert "**simulated**" in hybrid.summary(result)
    replayed = hybrid.replay(FORMAT_1_RECORDING)
    # These follow from the stored scene and settings alone, not from any random stream.
    for name in ("coverage", "sees", "seen_by", "overlaps", "scored"):
        xr.testing.assert_equal(replayed[name], result[name])
    assert replayed.pose_error[-1] < 1
