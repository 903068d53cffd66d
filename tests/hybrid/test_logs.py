"""GNSS and odometry logs as users save them."""

import gzip
import math

import numpy as np
import pytest

from cpcore.hybrid.gnss_simulation import format_gga, simulate_log
from cpcore.hybrid.logs import read_log

STEP = 10 / 111_200  # degrees of latitude per second at 10 m/s


@pytest.fixture
def write_log(tmp_path):
    def write_log(header, format_row, row_count=12, name="log.csv"):
        lines = [header, *map(format_row, range(row_count))]
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return write_log


def get_times(buffer):
    return [fix.time for fix in buffer.fixes]


@pytest.mark.parametrize(
    ("header", "format_row"),
    [
        ("time,lat,lon,speed,steering", lambda t: f"{t},{48 + t * STEP},11,10,0.1"),
        (
            "Drive 7\n\nTime (ms);Latitude;Longitude;Speed (km/h);Steering [deg]",
            lambda t: f"{t * 1000};{48 + t * STEP};11;36;{math.degrees(0.1)}".replace(".", ","),
        ),
        (
            "GPS Lon\tGPS Lat\ttimestamp\tsteering_wheel_rad\tspeed_mph\tlat_accel",
            lambda t: f"11\t{48 + t * STEP}\t2027-01-04T12:00:{t:02}Z\t1.5\t{10 / 0.44704}\t0.3",
        ),
        ("t,lat_deg,lon_deg,v,steer", lambda t: f"{11 - t},{48 + (11 - t) * STEP},11,10,0.1"),
    ],
)
def test_spellings_units_and_row_orders_give_the_same_drive(write_log, header, format_row):
    buffer = read_log(write_log(header, format_row), steering_ratio=15)
    fixes = [(fix.time - buffer.fixes[0].time, *fix.position) for fix in buffer.fixes]
    np.testing.assert_allclose(fixes, [(t, 48 + t * STEP, 11) for t in range(12)], atol=1e-9)
    np.testing.assert_allclose(buffer.odometry[:, 1:], [(10, 0.1)] * 12)
    assert buffer.is_geographic and not buffer.faults


@pytest.mark.parametrize(
    ("header", "format_time", "start"),
    [
        ("header.stamp.sec,header.stamp.nanosec", lambda k: f"{k // 5},{k % 5 * 2 * 10**8}", 0),
        ("time,millis", lambda k: f"00:00:{k // 5:02},{k % 5 * 200}", 0),
        ("date,time", lambda k: f"2027-01-04,00:00:{k / 5:04.1f}", 1799020800),
        ("gps_week,tow", lambda k: f"2452,{86400 + k / 5}", 1799020800),
    ],
)
def test_a_time_in_two_columns_is_combined(write_log, header, format_time, start):
    buffer = read_log(write_log(f"{header},x,y", lambda k: f"{format_time(k)},{2 * k},0"))
    np.testing.assert_allclose(get_times(buffer), start + np.arange(12) / 5, rtol=0, atol=1e-6)


@pytest.mark.parametrize("between_fixes", [",,10,", "{x},5,10,", ",,,0.1"])
def test_rows_between_fixes_are_neither_fixes_nor_faults(write_log, between_fixes):
    def format_row(k):
        return f"{k / 10}," + (between_fixes if k % 10 else "{x},5,10,").format(x=k // 10 * 10)

    buffer = read_log(write_log("time,x,y,speed,acceleration", format_row, 45))
    assert [(fix.time, fix.position[0]) for fix in buffer.fixes] == [(t, 10 * t) for t in range(5)]
    assert not buffer.faults and not buffer.is_geographic


def test_a_stationary_vehicle_keeps_its_fixes(write_log):
    path = write_log("time,x,y", lambda k: f"{k / 10},{max(k - 30, 0)},5", 50)
    assert len(read_log(path).fixes) == 50


def test_faults_in_a_table_are_counted(write_log):
    rows = ["0,48,11,1", "1,48,11,1", "1,48,11,1", "3,48,11,1", "2,48,11,1", "4,,,", "5,0,0,1"]
    rows += ["6,48,11,0", "7,49,11,1", "8,48,11,1"]
    buffer = read_log(write_log("time,lat,lon,quality", rows.__getitem__, len(rows)))
    assert get_times(buffer) == [0, 1, 2, 3, 8]
    assert buffer.count_faults() == {"repeated": 1, "reordered": 1, "no_fix": 3, "jump": 1}


@pytest.mark.parametrize("quality", range(10))
def test_csv_and_nmea_agree_on_fix_quality_and_accuracy(write_log, quality):
    rows = [(t, 48 + t * STEP, 11, quality if t > 5 else 1, 1.25) for t in range(12)]
    table = read_log(write_log("time,lat,lon,fix_quality,hdop", lambda t: str(rows[t])[1:-1]))
    nmea = read_log(write_log("", lambda t: format_gga(*rows[t]), name="log.nmea"))
    assert len(table.fixes) == (6 if quality in (0, 6, 7) else 12)
    assert [(f.time, f.sigma) for f in table.fixes] == [(f.time, f.sigma) for f in nmea.fixes]
    assert (table.faults, table.is_simulated) == (nmea.faults, nmea.is_simulated)


def test_a_stated_accuracy_takes_precedence_over_hdop(write_log):
    path = write_log("time,x,y,hdop,h_acc_mm", lambda t: f"{t},{5 * t},0,2,{1414.2 * (t > 0)}")
    assert [fix.sigma for fix in read_log(path).fixes[:2]] == pytest.approx([3, 1], abs=1e-4)


@pytest.mark.parametrize("clock_error", [3600, -3600, 20, -20])
@pytest.mark.parametrize("wrong_rows", [range(3), range(30, 33), range(40, 100)])
def test_wrong_timestamps_in_a_table_leave_fixes_and_odometry_in_step(
    write_log, wrong_rows, clock_error
):
    def format_row(t):
        return f"{5000 + t + clock_error * (t in wrong_rows)},{8 * t},0,{8 + t / 1000}"

    buffer = read_log(write_log("time,x,y,speed", format_row, 100))
    times, indices = np.array([(fix.time, fix.position[0] / 8) for fix in buffer.fixes]).T
    assert len(times) >= 97 and (np.diff(indices) > 0).all()
    speeds = buffer.odometry[buffer.odometry[:, 0].searchsorted(times), 1]
    assert np.mean(np.isclose(speeds, 8 + indices / 1000, rtol=1e-9)) > 0.95


@pytest.mark.parametrize(
    ("header", "format_row", "message"),
    [
        ("time,x,y,speed", lambda t: f"{t},{10 * t},0,36", "3.60 times.*speed_kmh"),
        ("time,x,y", lambda t: f"{100 * t},{t},0", "not look like seconds"),
        ("time,x,y", lambda k: f"{5 * k},{k / 20},0", "0.01 m/s.*time_ms"),
        ("time,x,y", lambda k: f"{k},{k / 2},0", "0.5 m/s.*frame numbers"),
        ("time_s,x,y,speed", lambda k: f"{k},{k / 2},0,5", "10.00 times.*frame numbers"),
        ("time,x,y", lambda t: f"{t / 60},{10 * t},0", "600 m/s.*time column"),
        ("utc,x,y", lambda t: f"{120055 + t + 40 * ((t + 55) // 60)},{t},0", "hhmmss"),
        ("time,x,y,steering", lambda t: f"{t},{t},0,{t}", "line 4: steering is '2'.*steering_deg"),
        ("time,lat,lon", lambda t: f"{t},4807.03,1131.0", "line 2: lat.*decimal degrees"),
        ("time,x,y", lambda t: f"{t},11,{48 + t * STEP}", "look like degrees"),
        ("time,lat,height", lambda t: f"{t},48,0", "both latitude and longitude"),
        ("time,lat,lon", lambda t: "", "no rows"),
        ("lat,lon", lambda t: "48,11", "no column for time"),
        ("time,lat,lon", lambda t: f"{t},,", r"two consecutive valid fixes.*300 no_fix"),
        ('<?xml version="1.0"?><gpx version="1.1">', lambda t: "<trkpt/>", "a GPX track"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_name_and_the_cause(
    write_log, header, format_row, message
):
    with pytest.raises(ValueError, match=rf"log\.csv.*{message}"):
        read_log(write_log(header, format_row, 300))


def test_odometry_is_merged_from_files_on_the_same_clock(write_log):
    gnss = write_log("time,x,y", lambda t: f"{t},{10 * t},0")
    speed = write_log("time,speed", lambda k: f"{k / 2},10", 24, "speed.csv")
    wheel = write_log("time,steering_wheel_deg", lambda k: f"{k},9", name="wheel.csv")
    with pytest.warns(UserWarning, match="steering_ratio"):
        assert len(read_log([speed, gnss, wheel]).odometry) == 24
    assert len(read_log([speed, gnss, wheel], 15).odometry) == 36
    late = write_log("time,speed", lambda k: f"{k + 5000},10", name="late.csv")
    with pytest.raises(ValueError, match=r"late\.csv: no odometry falls between"):
        read_log([gnss, late])
    with pytest.raises(ValueError, match="only one of these"):
        read_log([gnss, gnss])


def test_odometry_in_unix_time_is_merged_with_an_nmea_log(write_log, tmp_path):
    speed = write_log("time,speed", lambda t: f"{1799020800 + 43200 + t},6")
    buffer = read_log([simulate_log(tmp_path / "a.nmea", 11), speed])
    assert buffer.odometry[:, 0].tolist() == get_times(buffer)


@pytest.mark.parametrize("line_end", [b"\r\n", b"\n", b"\r"])
def test_an_nmea_log_may_be_compressed_and_lack_its_last_line_end(tmp_path, line_end):
    lines = simulate_log(tmp_path / "a.nmea", 9).read_bytes().splitlines()
    (path := tmp_path / "b.txt.gz").write_bytes(gzip.compress(line_end.join(lines)))
    buffer = read_log(path)
    assert len(buffer.fixes) == 10 and buffer.is_simulated and not buffer.faults


def test_the_real_csv_drive_is_read_completely(real_data):
    names = "gnss_ublox.csv", "can_speed.csv", "can_steering.csv"
    buffer = read_log([real_data / "comma2k19" / name for name in names], 16.88)
    assert (len(buffer.fixes), buffer.faults) == (579, [])
    steering = np.degrees(buffer.odometry[:, 2]) * 16.88
    assert (np.nanmin(steering), np.nanmax(steering)) == pytest.approx((-4.6, 2.5))


@pytest.mark.parametrize("date", ["2024-03-15", "15/03/2024", "3/15/2024", "15.03.2024"])
def test_date_column_in_a_local_format_gives_unix_time(write_log, date):
    path = write_log("date,time,x_m,y_m", lambda t: f"{date},09:00:{t:02},{10 * t},0")
    assert get_times(read_log(path))[0] == 1710493200


def test_ambiguous_date_column_is_ignored_with_a_warning(write_log):
    path = write_log("date,time,x_m,y_m", lambda t: f"01/02/2024,09:00:{t:02},{10 * t},0")
    with pytest.warns(UserWarning, match="'01/02/2024' is not an unambiguous date"):
        assert get_times(read_log(path))[0] == 9 * 3600


def test_step_back_of_the_clock_is_not_taken_for_a_wrong_unit(write_log):
    path = write_log(
        "time,x_m,y_m,speed", lambda i: f"{i / 10 - 18.05 * (i > 250)},{i},0,10", row_count=400
    )
    np.testing.assert_allclose(get_times(read_log(path)), np.arange(400) / 10, atol=0.01)
