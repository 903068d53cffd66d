"""NMEA sentences, and the faults of a receiver and of its clock."""

import datetime
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpcore.hybrid.gnss_simulation import format_gga, format_sentence
from cpcore.hybrid.logs import read_log
from cpcore.hybrid.nmea import NmeaFeed

POSITION = "4800.0000,N,01100.0000,E"
GGA = f"GPGGA,12000{{}}.00,{POSITION},1,10,1.0,0.0,M,0.0,M,,"
RMC = f"GPRMC,12000{{}}.00,A,{POSITION},10.0,90.0,040127,,,A"
VTG = "GPVTG,90.0,T,,M,10.0,N,18.5,K,A"


def format_fix(second, north=0.0, clock_error=0.0):
    """Return the sentence of a drive north at 5 m/s."""
    latitude = 48 + (second * 5 + north) / 111_200
    return format_gga(43200 + second + clock_error, latitude, 11.0, quality=1)


def read_lines(*lines):
    feed = NmeaFeed("test")
    for line in lines:
        feed.read(line if isinstance(line, bytes) else line.encode())
    feed.finish()
    return feed


def read_epochs(*bodies):
    """Read three epochs, each with all of the sentence templates `bodies`."""
    return read_lines(*(format_sentence(body.format(s)) for s in range(3) for body in bodies))


def get_seconds(feed):
    return [round(fix.time - 43200, 2) for fix in feed.fixes]


def test_minutes_and_hemispheres_become_signed_degrees():
    first = read_epochs("GNGGA,01020{}.50,3351.6000,S,15112.3000,W,4,12,0.6,9.1,M,22.0,M,,").fixes[
        0
    ]
    assert (first.time, *first.position) == pytest.approx((3720.5, -33.86, -151.205), abs=1e-9)
    assert math.isnan(first.speed)


@pytest.mark.parametrize("bodies", [(GGA, RMC), (RMC, GGA), (GGA, VTG), (GGA, RMC, VTG), (RMC,)])
def test_sentences_of_one_epoch_give_one_fix_with_its_speed(bodies):
    feed = read_epochs(*bodies)
    assert get_seconds(feed) == [0, 1, 2] and not feed.faults
    assert [fix.speed for fix in feed.fixes] == pytest.approx([18520 / 3600] * 3)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    "other",
    [
        f"GPGLL,{POSITION},12000{{}}.296,A",
        "GPGLL,4800.00,N,01100.00,E,12000{},A",
        "GPRMC,12000{}.3,A,4800.00,N,01100.00,E,,,,,",
        "GPRMC,12000{}.30,A,,,,,,,040127,,,A",
        "GLGGA,12000{}.30,,,,,0,00,,,,,,,",
        "GPGST,12000{}.30,,,,,,,",
        "GPZDA,12000{}.30,,,,,",
        "GPVTG,,T,,M,,N,,K,N",
        "PGRMC,A,218.8,100,,,,,,A,3,1,1,4,30",
    ],
)
def test_valid_sentences_of_other_precision_or_with_empty_fields_are_no_fault(other, is_first):
    gga = "GPGGA,12000{}.30,4800.00123,N,01100.00000,E,2,09,1.0,1048.47,M,-16.27,M,08,AAAA"
    feed = read_epochs(*((other, gga) if is_first else (gga, other)))
    assert get_seconds(feed) == [0.3, 1.3, 2.3] and not feed.faults
    assert feed.fixes[1].position == pytest.approx((48 + 0.00123 / 60, 11), abs=1e-10)


@pytest.mark.parametrize("step", [1, -1])
def test_dead_reckoning_in_gga_invalidates_the_epoch_once(step):
    sentences = [GGA.replace("E,1,", "E,6,"), RMC.removesuffix(",A")][::step]
    lines = [GGA.format(0), GGA.format(1), *(body.format(2) for body in sentences), GGA.format(3)]
    feed = read_lines(*map(format_sentence, lines))
    assert get_seconds(feed) == [0, 1, 3] and feed.count_faults() == {"no_fix": 1}


@pytest.mark.parametrize(
    ("bodies", "expected"),
    [
        ([GGA], 1.5),
        ([GGA.replace("1,10,1.0", "1,10,4.0")], 6.0),
        ([RMC, GGA.replace("1,10,1.0", "4,10,")], 0.02),
        ([RMC[:-1] + "D"], 0.8),
        ([GGA, "GPGST,12000{}.00,1.2,0.9,0.5,15.0,0.1,0.7,2.0"], 0.5),
        (["GPGST,12000{}.00,1.2,0.9,0.5,15.0,0.1,0.7,2.0", GGA], 0.5),
        ([RMC[:-2]], math.nan),
    ],
)
def test_accuracy_comes_from_gst_or_else_from_hdop_and_quality(bodies, expected):
    assert [fix.sigma for fix in read_epochs(*bodies).fixes] == pytest.approx(
        [expected] * 3, nan_ok=True
    )


def test_midnight_is_crossed_and_a_late_fix_stays_on_the_previous_day():
    feed = read_lines(*(format_gga(t, 48, 11) for t in (86397, 86398, 86400, 86399, 86401)))
    assert [fix.time for fix in feed.fixes] == [86397, 86398, 86400, 86401]
    assert feed.count_faults() == {"reordered": 1}


@pytest.mark.parametrize(("date", "expected_gap"), [("050127", 86400), ("210507", 0)])
def test_a_new_date_counts_unless_it_is_a_week_rollover(date, expected_gap):
    bodies = [RMC.format(s).replace("040127", date if s > 2 else "040127") for s in range(6)]
    feed = read_lines(*map(format_sentence, bodies))
    assert get_seconds(feed) == [0, 1, 2, *(expected_gap + s for s in (3, 4, 5))]
    assert not feed.faults
    if expected_gap:
        assert feed.unix_origin == datetime.datetime(2027, 1, 4, tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    ("bad_line", "kind"),
    [
        (format_fix(2), "repeated"),
        (format_fix(1), "repeated"),
        (format_fix(1.5), "reordered"),
        (format_fix(2.5).replace("4800", "4801"), "bad_checksum"),
        (format_fix(2.5)[:40], "bad_checksum"),
        ("connection established", "malformed"),
        (b"\x80\x01\x07\xff\xfe", "malformed"),
        (format_sentence("GPGGA,120002.50,,,,,0,00,99.9,,,,,,"), "no_fix"),
        (format_sentence("GPGGA,,,,,,0,00,99.9,,,,,,"), "no_fix"),
        (format_sentence("GPRMC,120002.50,V,4800.0,N,01100.0,E,,,040127,,,N"), "no_fix"),
        (format_gga(43202.5, 48, 11, quality=6), "no_fix"),
        (format_gga(43202.5, 0, 0, quality=1), "no_fix"),
        (format_sentence("GPGGA,120002.50,48x0.0,N,01100.0,E,1,10,1.0,0,M,0,M,,"), "malformed"),
        (format_sentence("GPGGA,120002.50,4800.0,,01100.0,E,1,10,1.0,0,M,0,M,,"), "malformed"),
        (format_sentence("GPGGA,120002.50"), "malformed"),
        (format_fix(2.5, north=5000), "jump"),
        (format_gga(50000, 48, 11), "jump"),
    ],
)
def test_one_bad_line_is_counted_and_no_valid_fix_is_lost(bad_line, kind):
    feed = read_lines(*map(format_fix, (0, 1, 2)), bad_line, *map(format_fix, (3, 4)))
    assert get_seconds(feed) == [0, 1, 2, 3, 4] and feed.count_faults() == {kind: 1}


@pytest.mark.parametrize(
    "first", [format_gga(10, 48, 11), format_gga(50000, 48, 11), format_fix(-1, north=1e5)]
)
def test_an_outlying_first_fix_is_rejected(first):
    feed = read_lines(first, *map(format_fix, range(3)))
    assert get_seconds(feed) == [0, 1, 2] and feed.count_faults() == {"jump": 1}


def test_a_burst_of_outliers_is_rejected_and_fixes_after_an_outage_are_accepted():
    burst = read_lines(*(format_fix(s, north=5000 * (s in (3, 4, 5))) for s in range(8)))
    assert get_seconds(burst) == [0, 1, 2, 6, 7] and burst.count_faults() == {"jump": 3}
    outage = read_lines(*map(format_fix, (0, 1, 200, 201)))
    assert get_seconds(outage) == [0, 1, 200, 201] and not outage.faults


@pytest.mark.parametrize(
    ("clock_error", "rate"), [(3600, 1), (-3600, 1), (120, 5), (-18, 1), (18, 1), (3, 5)]
)
@pytest.mark.parametrize(("start", "stop"), [(0, 3), (30, 31), (30, 32), (20, 35), (97, 100)])
def test_wrong_timestamps_cost_only_their_own_fixes(start, stop, clock_error, rate):
    seconds = [index / rate for index in range(100 * rate)]
    errors = [clock_error * (start <= second < stop) for second in seconds]
    feed = read_lines(*(format_fix(s, 0, error) for s, error in zip(seconds, errors, strict=True)))
    true_seconds = [(fix.position[0] - 48) * 111_200 / 5 for fix in feed.fixes]
    correct_count = sum(
        abs(a - b) < 0.01 for a, b in zip(get_seconds(feed), true_seconds, strict=True)
    )
    assert correct_count >= (100 - (stop - start) - 3) * rate
    assert get_seconds(feed)[-1] - get_seconds(feed)[0] < 120


def test_a_permanent_step_back_of_the_clock_loses_no_fix():
    feed = read_lines(*(format_fix(s, 0, 18 * (s < 40)) for s in range(100)))
    assert get_seconds(feed) == list(range(100)) and feed.count_faults() == {"jump": 1}


@pytest.mark.parametrize("clock_error", [3600, -3600, 120])
@pytest.mark.parametrize(("start", "stop"), [(0, 3), (10, 12), (10, 20)])
def test_a_real_time_stream_stays_on_its_arrival_clock(start, stop, clock_error):
    feed = NmeaFeed("test")
    feed.is_live = True
    for second in range(40):
        feed.read(format_fix(second, 0, clock_error * (start <= second < stop)).encode(), second)
    assert len(feed.fixes) >= 38
    assert len({round(fix.time - fix.arrival_time, 3) for fix in feed.fixes}) == 1


def test_timestamps_binary_messages_and_other_records_around_a_fix_are_ignored():
    lines = [
        "# logger version 2",
        f"12:00:00 {format_fix(0)}",
        "Accel,1700000000,0.1,0.2,9.8",
        f"NMEA,{format_fix(1).strip()},17000",
        b"\xb5b\x01\x07\x00",
        b"\xff\x00" + format_fix(2).encode(),
        format_sentence("GPGSA,A,3,04,05,,,,,,,,,,,2.5,1.3,2.1") + format_sentence("PUBX,00,1"),
        "\r\n",
        format_fix(3).strip() + format_fix(4).strip(),
    ]
    feed = read_lines(*lines)
    assert get_seconds(feed) == [0, 1, 2, 3, 4] and not feed.faults


@given(st.lists(st.tuples(st.integers(0, 14), st.text("0159.-eNSW,", max_size=9)), max_size=12))
def test_any_content_with_a_valid_checksum_gives_ordered_valid_fixes(changes):
    lines = []
    for second, (index, text) in enumerate(changes):
        fields = format_fix(second)[1:-5].split(",")
        fields[index] = text
        lines.append(format_sentence(",".join(fields)))
    feed = read_lines(*lines)
    assert get_seconds(feed) == sorted(set(get_seconds(feed)))
    assert all(abs(fix.position[0]) <= 90 and abs(fix.position[1]) <= 180 for fix in feed.fixes)


def test_the_real_log_gives_its_reference_values(real_data):
    feed = read_log(real_data / "nmea/ruggles_circle.nmea")
    assert (len(feed.fixes), feed.compute_interval(), feed.faults) == (66, 1, [])
    assert feed.fixes[0].position == pytest.approx((42.3371958, -71.0896722), abs=1e-7)
    assert not feed.is_simulated and all(0.76 < fix.sigma < 0.97 for fix in feed.fixes)
