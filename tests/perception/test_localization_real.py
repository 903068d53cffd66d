"""The filter on real recordings, and on tracks that were not made by its motion model."""

import numpy as np
import pandas as pd
import pytest
from drives import (
    WHEELBASE,
    compute_errors,
    compute_rms,
    pool_errors,
)

from cpcore.perception.localization.particle_filter import localize

TIMESTAMP_DELAY = 0.1  # s by which comma2k19's timestamps follow its fixes


@pytest.fixture(scope="module")
def highway(real_data):
    """The comma2k19 minute, one row per fix: reference poses and the filter's inputs."""
    reference, fixes, speed, wheel = (
        pd.read_csv(real_data / "comma2k19" / f"{name}.csv")
        for name in ("reference_pose", "gnss_ublox", "can_speed", "can_steering")
    )
    time = fixes.t_s.to_numpy() - TIMESTAMP_DELAY
    columns = ("east_m", "north_m", "course_ccw_from_east_rad")
    truth = np.column_stack([np.interp(time, reference.t_s, reference[name]) for name in columns])
    middle = time - np.diff(time, prepend=0) / 2
    return truth, {
        "time": time,
        "gnss": fixes[["east_m", "north_m"]].to_numpy(),
        "speed": np.interp(middle, speed.t_s, speed.speed_mps),
        "steering": np.radians(np.interp(middle, wheel.t_s, wheel.steering_wheel_deg)) / 16.88,
        "wheelbase": 2.65,
    }


def test_a_real_drive_with_its_own_fixes(highway):
    truth, inputs = highway
    settled = inputs["time"] >= 10
    errors = compute_errors(localize(**inputs), truth)[settled]
    raw = np.hypot(*(inputs["gnss"] - truth[:, :2]).T)[settled]
    assert compute_rms(errors.distance) < 1.1 * compute_rms(
        raw
    )  # The receiver's error is a steady offset: none averages out.
    assert compute_rms(errors.yaw) < np.radians(0.5)


def test_a_real_drive_with_two_metres_of_noise(highway):
    truth, inputs = highway
    pooled = []
    for seed in range(20):
        gnss = truth[:, :2] + np.random.default_rng(seed).normal(0, 2, (len(truth), 2))
        track = localize(**inputs | {"gnss": gnss}, seed=seed)
        pooled.append(compute_errors(track, truth)[inputs["time"] >= 10])
    errors = pool_errors(pooled)
    assert compute_rms(errors.distance) <= 2 * np.sqrt(2) / 4
    assert 0.90 <= errors.is_inside.mean() <= 0.995
    assert compute_rms(errors.yaw) < np.radians(1)


def test_a_real_receiver_alone_at_one_hertz_gives_the_heading_round_a_circle(real_data):
    lines = (real_data / "nmea" / "ruggles_circle.nmea").read_text().split()
    minutes = np.array([[float(line.split(",")[k]) % 100 for k in (4, 2)] for line in lines])
    fixes = (minutes - minutes[0]) * (-1373.3, 1851.3)  # Metres per minute of arc, at 42.34° N.
    time = np.arange(10 * len(fixes) - 9) / 10
    gnss = np.full((len(time), 2), np.nan)
    gnss[::10] = fixes
    pose = localize(time, gnss, None, None, gnss_sigma=0.5).pose[100:]
    radial = (pose[:, :2] - (-0.86, -12.37)) @ (1, 1j)  # From the centre of the fitted circle.
    assert compute_rms(np.abs(radial) - 11.35) < 0.8  # The fixes themselves scatter by 0.52 m.
    assert compute_rms(np.angle(np.exp(1j * pose[:, 2]) / (1j * radial))) < np.radians(10)


@pytest.mark.parametrize("noise", [2.0, 0.5, 0.0])
def test_calibrated_on_real_cars_whose_centres_slip_sideways(real_data, noise):
    table = pd.read_csv(real_data / "interaction" / "vehicle_tracks_000.csv")
    pooled = []
    for seed, track in table.groupby("track_id"):
        truth = track[["x", "y", "psi_rad"]].to_numpy()
        yaw, position = np.unwrap(truth[:, 2]), truth[:, :2] @ (1, 1j)
        turn = np.diff(yaw, prepend=yaw[0])
        distance = (np.diff(position, prepend=position[0]) * np.exp(-1j * (yaw - turn / 2))).real
        steering = np.arctan(WHEELBASE * turn / np.where(np.abs(distance) > 0.01, distance, np.inf))
        samples = np.random.default_rng(seed).normal(size=(len(truth), 4))
        result = localize(
            track.timestamp_ms / 1000,
            truth[:, :2] + noise * samples[:, :2],
            10 * distance + 0.1 * samples[:, 2],
            steering + 0.005 * samples[:, 3],
            gnss_sigma=noise,
            seed=seed,
        )
        pooled.append(compute_errors(result, truth)[100:])
    errors = pool_errors(pooled)
    assert compute_rms(errors.distance) <= noise * np.sqrt(2) / 4
    assert noise == 0 or 0.90 <= errors.is_inside.mean() <= 0.995
    assert 0.90 <= np.mean(errors.yaw < 1.96 * errors.yaw_sigma) <= 0.995
