"""Odometry that the fixes contradict, reversing, and the clock of a reference track."""

from itertools import product

import numpy as np
import pytest
from drives import WHEELBASE, compute_errors, simulate_drive, simulate_gauss_markov

from cpcore.hybrid import Anchor, Vehicle
from cpcore.hybrid.drive import Drive
from cpcore.hybrid.logs import read_log
from cpcore.hybrid.measurement_buffer import Fix, MeasurementBuffer
from cpcore.hybrid.odometry import validate_motion
from cpcore.hybrid.pose_estimator import PoseEstimator
from cpcore.hybrid.reference import align_reference
from cpcore.perception.localization.particle_filter import Track

TIME = np.arange(301) / 10
SPEED, STEERING = 1, 2  # columns of the odometry


def create_buffer(times, points, odometry=None):
    buffer = MeasurementBuffer("test", is_geographic=False)
    for time, point in zip(times.tolist(), points.tolist(), strict=True):
        buffer.add(Fix(time, tuple(point)))
    if odometry is not None:
        buffer.odometry = odometry
    return buffer


def simulate_buffer(profile, fix_stride=10, white=0.0, drift=0.3, seed=0):
    """Return the true poses, and a buffer with odometry at 10 Hz."""
    truth, inputs = simulate_drive(profile, seed, white, TIME)
    fixes = inputs["gnss"] + simulate_gauss_markov(TIME, drift, 10.0, seed)
    odometry = np.column_stack([TIME, inputs["speed"], inputs["steering"]])
    return truth, create_buffer(TIME[::fix_stride], fixes[::fix_stride], odometry)


def estimate_track(buffer, gnss_sigma=0.3, times=TIME):
    """Return the filter's track and the twin's yaw at each step, as a hybrid run computes them."""
    vehicle = Vehicle("test", gnss_sigma=gnss_sigma)
    drive = Drive(vehicle, buffer, buffer, Anchor((0, 0)))
    estimator = PoseEstimator(vehicle, 1.0, 0.0, 0, 300)
    yaws = [drive.get_twin(time)[0].boxes[0, 2] for time in times]
    poses, covariances, _ = zip(
        *(estimator.step(t, drive.take_inputs(t)) for t in times), strict=True
    )
    return Track(np.array(poses), np.array(covariances)), np.array(yaws)


@pytest.mark.parametrize(("white", "drift"), [(0, 0), (0.02, 0), (0, 2), (2, 0), (0.5, 1)])
def test_valid_odometry_is_accepted(white, drift):
    profiles = "straight", "roundabout", "stop_and_go", "reversing", "slow"
    rejected = [
        validate_motion(simulate_buffer(profile, stride, white, drift, seed)[1], WHEELBASE)[2]
        for seed, (profile, stride) in enumerate(product(profiles, (1, 10, 20)))
    ]
    assert np.mean(rejected) <= (0.02 if white + drift > 1 else 0)


@pytest.mark.parametrize(
    ("rows", "fix_stride"), [(slice(None), 10), (slice(153, 156), 10), (slice(153, 207), 1)]
)
@pytest.mark.parametrize(
    ("column", "scale", "offset"),
    [
        (SPEED, 0, 0),
        (SPEED, 0, -1),
        (SPEED, 0, 255),
        (SPEED, 3.6, 0),
        (SPEED, 0.514, 0),
        (SPEED, -1, 0),
        (STEERING, 0, 0),
        (STEERING, 0, -999),
        (STEERING, -1, 0),
        (STEERING, 4, 0),
    ],
)
def test_wrong_odometry_is_counted_and_corrupts_neither_pose_nor_twin(
    column, scale, offset, rows, fix_stride
):
    truth, buffer = simulate_buffer("ring", fix_stride)
    buffer.odometry[rows, column] = buffer.odometry[rows, column] * scale + offset
    track, twin_yaws = estimate_track(buffer)
    errors = compute_errors(track, truth)[50:]
    assert list(buffer.count_faults()) == ["bad_speed" if column == SPEED else "bad_steering"]
    assert errors.distance.max() < 2
    assert errors.is_inside.mean() > 0.75  # One drive holds only three independent GNSS errors.
    assert errors.yaw.max() < 0.5 and np.cos(twin_yaws - truth[:, 2]).min() > 0.9


@pytest.mark.parametrize("white", [0.3, 1.0])
@pytest.mark.parametrize(("column", "scale"), [(SPEED, 0), (STEERING, 0), (STEERING, -1)])
def test_persistent_error_is_rejected_throughout_despite_noisy_fixes(column, scale, white):
    for seed in range(8):
        _, buffer = simulate_buffer("ring", 10, white, 0.0, seed)
        buffer.odometry = buffer.odometry[::10]
        buffer.odometry[:, column] *= scale
        assert validate_motion(buffer, WHEELBASE).is_rejected[:, column - 1].all()


def simulate_isolated_turn(steering_scale, white, seed):
    """Return the times, the true poses, and a buffer with fixes at 1 Hz."""
    times = np.arange(601) / 10
    yaws = np.interp(times, [28, 32], [0, np.pi / 2])
    points = np.cumsum(0.7 * np.column_stack([np.cos(yaws), np.sin(yaws)]), axis=0)
    steering = steering_scale * np.arctan(WHEELBASE * np.diff(yaws, prepend=0) / 0.7)
    odometry = np.column_stack([times, np.full(601, 7.0), steering])
    fixes = np.random.default_rng(seed).normal(points[::10], white)
    return times, np.column_stack([points, yaws]), create_buffer(times[::10], fixes, odometry)


def test_zero_steering_is_rejected_in_an_isolated_turn_despite_white_noise():
    for seed in range(10):
        result = validate_motion(simulate_isolated_turn(0, 1.0, seed)[2], WHEELBASE)
        assert result.is_rejected[280:320, STEERING - 1].all()


@pytest.mark.parametrize("steering_scale", [0, -1])
def test_filter_recovers_from_wrong_steering_that_the_noise_hides(steering_scale):
    for seed in range(12):
        times, truth, buffer = simulate_isolated_turn(steering_scale, 2.0, seed)
        errors = compute_errors(estimate_track(buffer, 2.0, times)[0], truth)[100:]
        assert errors.distance.max() < 21  # Three fixes at 7 m/s.
        assert errors.is_inside.mean() > 0.85


@pytest.mark.parametrize("fix_stride", [2, 10])
@pytest.mark.parametrize("speed", ["signed", "unsigned", "absent"])
@pytest.mark.parametrize("profile", ["reversing", "backing_out"])
def test_reversing_turns_neither_twin_nor_estimate_around(profile, speed, fix_stride):
    truth, buffer = simulate_buffer(profile, fix_stride, drift=0.1)
    if speed != "signed":
        buffer.odometry[:, SPEED] = np.abs(buffer.odometry[:, SPEED])
        buffer.odometry[:, STEERING if speed == "unsigned" else SPEED :] = np.nan
    track, twin_yaws = estimate_track(buffer, 0.1)
    errors = compute_errors(track, truth)[40:]
    assert np.cos(twin_yaws - truth[:, 2]).min() > 0.85 and not buffer.faults
    assert errors.yaw.max() < 0.8 and errors.distance.max() < 2


@pytest.mark.parametrize(("white", "drift"), [(2, 0), (0, 0.5), (1, 1)])
def test_fixes_alone_give_no_false_reversal_and_a_consistent_covariance(white, drift):
    errors = []
    for seed in range(30, 42):
        truth, buffer = simulate_buffer("ring", 10, white, drift, seed)
        buffer.odometry = buffer.odometry[:0]
        errors.append(
            compute_errors(estimate_track(buffer, np.hypot(white, drift))[0], truth)[100:]
        )
        assert not any(fix.is_reverse for fix in buffer.fixes)
    assert 0.90 <= np.concatenate(errors)["is_inside"].mean() <= 0.995


def test_a_slow_drive_with_only_negative_speeds_has_the_wrong_sign():
    _, buffer = simulate_buffer("slow", drift=0.1)
    buffer.odometry[:, SPEED] *= -1
    assert validate_motion(buffer, WHEELBASE).is_rejected.mean(axis=0) == pytest.approx(
        (1, 0), abs=0.02
    )
    assert not any(fix.is_reverse for fix in buffer.fixes)


def test_a_stream_finds_a_reversal_and_a_wrong_speed_from_its_past_alone():
    times = np.arange(600) / 5
    speeds = np.select([times < 80, times < 83, times < 93, times < 95], [3.0, 0.0, -2.0, 0.0], 3.0)
    stream = MeasurementBuffer("test", is_geographic=False)
    stream.is_live, drive, inputs, yaws = True, None, [], []
    for time, x, speed in zip(times, np.cumsum(speeds) / 5, speeds, strict=True):
        stream.add(Fix(time, (x, 0.0), 0.0 if time > 105 else abs(speed)))
        stream.revision += 1
        if time >= 1:
            drive = drive or Drive(Vehicle("test"), stream, stream, Anchor((0, 0)))
            yaws.append(drive.get_twin(time - 0.4)[0].boxes[0, 2])
            inputs.append(drive.take_inputs(time - 0.4))
    time, _, _, speed, *_ = np.concatenate(inputs).T
    assert np.cos(yaws).min() > 0.99
    assert np.nanmax(speed[(time > 85) & (time < 92)]) == -2
    assert np.nanmin(speed[(time > 97) & (time < 104)]) == 3 and np.isnan(speed[time > 106]).all()


def test_real_odometry_is_accepted(real_data):
    names = "gnss_ublox.csv", "can_speed.csv", "can_steering.csv"
    buffer = read_log([real_data / "comma2k19" / name for name in names], 16.88)
    assert not validate_motion(buffer, 2.65).is_rejected.any()
    assert not any(fix.is_reverse for fix in buffer.fixes)


@pytest.mark.parametrize("clock_error", [0, -1, 0.6, 18])
@pytest.mark.parametrize("profile", ["straight", "roundabout"])
def test_the_clock_offset_of_a_reference_is_corrected(profile, clock_error):
    truth, buffer = simulate_buffer(profile, drift=0.5)
    reference = create_buffer(TIME + clock_error, truth[:, :2])
    offset = align_reference(reference, buffer, 0.5)
    # On a straight road the receiver's bias looks like an offset: 1 m is 0.08 s.
    assert offset == pytest.approx(-clock_error, abs=0.12 if clock_error else 0)
    assert reference.fixes[0].time == pytest.approx(clock_error + offset)


def test_a_reference_of_another_drive_is_refused():
    reference = create_buffer(TIME, simulate_drive("ring", 1)[0][: len(TIME), :2] + 50)
    with pytest.raises(ValueError, match="from the reference at the median, and no clock offset"):
        align_reference(reference, simulate_buffer("roundabout")[1], 0.5)
