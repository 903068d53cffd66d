"""The anchor, and the interpolation of the twin between fixes."""

import cmath
import math
import re

import numpy as np
import pyproj
import pytest

from cpcore.hybrid.anchor import Anchor, fit_anchor
from cpcore.hybrid.gnss_simulation import simulate_log
from cpcore.hybrid.logs import read_log
from cpcore.hybrid.measurement_buffer import Fix, MeasurementBuffer
from cpcore.hybrid.odometry import validate_motion
from cpcore.hybrid.twin import Twin
from cpcore.world.simulators import Site

SITE = Site((100.0, -50.0), (19.9, 23.4))


def create_buffer(times, path, speed=lambda t: math.nan):
    buffer = MeasurementBuffer("test", is_geographic=False)
    for t in times:
        buffer.add(Fix(t, (path(t).real, path(t).imag)))
    buffer.odometry = np.array([(t, speed(t), math.nan) for t in times])
    validate_motion(buffer, 2.7)
    return buffer


def get_lap_point(t):
    return cmath.rect(20, 0.3 * t)


def test_an_anchor_agrees_with_a_map_projection():
    projection = pyproj.Proj(proj="tmerc", lat_0=-33.9, lon_0=179.9995, ellps="WGS84")
    lon, lat = projection(120, -80, inverse=True)
    assert Anchor((-33.9, 179.9995)).transform((lat, lon)) == pytest.approx(120 - 80j, abs=1e-3)
    rotated = Anchor((-33.9, 179.9995), (5, 6), math.pi / 2, 2, mirror=True)
    assert rotated.transform((lat, lon)) == pytest.approx((5 - 160) + (6 + 240) * 1j, abs=1e-3)
    with pytest.raises(ValueError, match="radians"):
        Anchor((0, 0), rotation=90)


@pytest.mark.parametrize(
    ("radius", "speed", "lane_radius", "pattern"),
    [
        (20.5, 6, 20.5, "20.5 m$"),
        (10, 4, 19.9, "scaled by 1.99"),
        (40, -9, 23.4, "scaled.*mirrored"),
    ],
)
def test_a_driven_circle_maps_to_the_nearest_lane(tmp_path, radius, speed, lane_radius, pattern):
    buffer = read_log(simulate_log(tmp_path / "a.nmea", 20, radius=radius, speed=speed, error=0))
    anchor, description = fit_anchor(buffer, SITE)
    radials = np.array([anchor.transform(fix.position) - (100 - 50j) for fix in buffer.fixes])
    np.testing.assert_allclose(abs(radials), lane_radius, atol=0.01)  # NMEA rounds to 2 mm here.
    assert (np.angle(radials[1:] / radials[:-1]) > 0).all()
    assert re.search(pattern, description)


def test_a_standstill_and_a_straight_approach_do_not_move_the_circle():
    def get_path_point(t):
        return get_lap_point(t) if t > 0 else 20 + 6j * max(t, -15)

    anchor, _ = fit_anchor(create_buffer(range(-200, 60), get_path_point), SITE)
    assert anchor.origin == pytest.approx((0, 0), abs=0.3) and anchor.scale == 1


def test_a_straight_drive_is_tangent_to_the_ring_in_the_direction_of_traffic():
    buffer = create_buffer(range(21), lambda t: (3 + 4j) * t)
    anchor, description = fit_anchor(buffer, SITE)
    assert "no circle" in description
    assert anchor.transform((30, 40), False) == pytest.approx(100 - 73.4j)
    assert anchor.transform((33, 44), False) == pytest.approx(105 - 73.4j)


def test_the_real_circle_has_its_reference_radius(real_data):
    anchor, _ = fit_anchor(read_log(real_data / "nmea/ruggles_circle.nmea"), SITE)
    assert 19.9 / anchor.scale == pytest.approx(11.35, abs=0.01)


@pytest.mark.parametrize(
    "times", [range(31), np.arange(301) / 10, [*range(8), *range(20, 31)], range(4)]
)
def test_the_twin_follows_a_circle_between_across_and_beyond_its_fixes(times):
    twin = Twin(create_buffer(times, get_lap_point), Anchor((0, 0)))
    for t in np.arange(300) / 10:
        point, yaw, velocity, _ = twin.interpolate(t)
        assert point == pytest.approx(get_lap_point(t), abs=0.01)
        assert cmath.rect(1, yaw) == pytest.approx(1j * get_lap_point(t) / 20, abs=0.01)
        assert velocity == pytest.approx(0.3j * get_lap_point(t), abs=0.06)


def test_only_long_gaps_of_the_fixes_are_marked():
    twin = Twin(create_buffer([0, 1, 2, 4, 5, 6, 12, 13, 14], get_lap_point), Anchor((0, 0)))
    assert [twin.interpolate(t)[3] for t in (1.5, 3, 6, 6.1, 11.9, 12, 15, 17)] == [
        0,
        0,
        0,
        1,
        1,
        0,
        0,
        1,
    ]


def test_a_stationary_twin_keeps_its_heading_under_noise():
    noise = np.random.default_rng(0).normal(0, 0.05, (60, 2)) @ (1, 1j)
    buffer = create_buffer(range(60), lambda t: 5j * min(max(t - 20, 0), 10) + noise[t])
    twin = Twin(buffer, Anchor((0, 0)))
    assert [twin.interpolate(t / 2)[1] for t in range(118)] == pytest.approx(
        [math.pi / 2] * 118, abs=0.1
    )


def test_the_twin_reverses_when_the_speed_is_negative():
    buffer = create_buffer(
        range(21), lambda t: complex(20 - 2 * abs(t - 10)), lambda t: 2 if t <= 10 else -2
    )
    twin = Twin(buffer, Anchor((0, 0)))
    assert [twin.interpolate(t / 2)[1] for t in range(40)] == pytest.approx([0] * 40, abs=1e-9)
    assert twin.interpolate(15.5)[2] == pytest.approx(-2)


def test_a_twin_one_fix_behind_a_stream_takes_the_path_of_the_whole_log(tmp_path):
    log = read_log(simulate_log(tmp_path / "a.nmea", 20))
    stream, anchor = MeasurementBuffer("stream"), Anchor((48, 11))
    stream.fixes = log.fixes[:2]
    offline, live = Twin(log, anchor), Twin(stream, anchor)
    for step in range(200):
        stream.fixes = log.fixes[: step // 10 + 2]
        time = log.fixes[0].time + step / 10
        actual = live.interpolate(time)
        assert step < 10 or actual == offline.interpolate(time)  # Two fixes give no curvature yet.
