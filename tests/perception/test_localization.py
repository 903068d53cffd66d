import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from drives import (
    TIME,
    WHEELBASE,
    compute_errors,
    compute_rms,
    pool_errors,
    simulate_drive,
    simulate_gauss_markov,
)
from hypothesis import given
from hypothesis import strategies as st

from cpcore.perception.localization import filter_step
from cpcore.perception.localization.particle_filter import ParticleFilter, localize
from cpcore.utils import validation

MOVING_PROFILES = ["straight", "roundabout", "stop_and_go", "slow", "reversing"]


def run_trials(profile, noise=2.0, modify_drive=None, after=10.0, time=TIME, seeds=20):
    """Return the errors pooled over seeds. `modify_drive(inputs, truth)` modifies each drive."""
    pooled = []
    for seed in range(seeds):
        truth, inputs = simulate_drive(profile, seed, noise, time)
        if modify_drive:
            modify_drive(inputs, truth)
        track = localize(**inputs, gnss_sigma=noise, seed=seed)
        pooled.append(compute_errors(track, truth)[time >= after])
    return pool_errors(pooled)


@pytest.mark.parametrize("noise", [2.0, 0.5])
@pytest.mark.parametrize("profile", MOVING_PROFILES)
def test_accurate_and_calibrated_without_an_initial_heading(profile, noise):
    errors = run_trials(profile, noise)
    assert compute_rms(errors.distance) <= noise * np.sqrt(2) / 4
    assert 0.90 <= errors.is_inside.mean() <= 0.995
    assert compute_rms(errors.yaw) < np.radians(2)
    assert np.mean(errors.yaw < 1.96 * errors.yaw_sigma) >= 0.90
    assert compute_rms(errors.yaw_sigma) < 2.5 * compute_rms(errors.yaw)


@pytest.mark.parametrize(
    ("white", "drift", "correlation_time", "options"),
    [
        (2.0, 0.0, 1.0, {}),
        (0.0, 2.0, 10.0, {}),
        (0.0, 0.5, 120.0, {}),
        (1.4, 1.4, 30.0, {}),
        (2.0, 1.0, 60.0, {}),
        (0.5, 2.0, 60.0, {"gnss_correlation_time": 60.0}),
    ],
)
def test_the_ellipse_is_consistent_under_white_drifting_and_mixed_errors(
    white, drift, correlation_time, options
):
    pooled, time = [], TIME[:250]
    for seed in range(150):  # A slow drift gives about one independent error per drive.
        truth, inputs = simulate_drive("roundabout", seed, white, time)
        inputs["gnss"] += simulate_gauss_markov(time, drift, correlation_time, seed)
        track = localize(**inputs, gnss_sigma=np.hypot(white, drift), particles=300, **options)
        pooled.append(compute_errors(track, truth)[100:])
    errors = pool_errors(pooled)
    assert 0.90 <= errors.is_inside.mean() <= 0.99
    assert compute_rms(errors.distance) < np.sqrt(2) * np.hypot(white / 4, 1.15 * drift)
    assert np.mean(errors.yaw < 1.96 * errors.yaw_sigma) >= 0.90


def test_the_covariance_follows_a_per_fix_gnss_sigma():
    truth, inputs = simulate_drive("roundabout", 0, 0.0)
    sigmas = np.where((TIME > 15) & (TIME < 25), 1.5, 0.02)  # RTK is lost for 10 s.
    inputs["gnss"] += sigmas[:, None] * simulate_gauss_markov(TIME, 1.0, 30.0, 0)
    track = localize(**inputs, gnss_sigma=sigmas)
    np.testing.assert_allclose(np.sqrt(track.covariance[50:, 0, 0]), sigmas[50:], rtol=0.2)
    assert compute_errors(track, truth).distance[250:].max() < 0.1


def run_kalman_filter(inputs, yaw, noise):
    """Extended Kalman filter for a straight drive, linearised about its true heading.

    The state is the distance along and across the road, the heading error and the speed's scale.
    """
    turn = np.array([[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]])
    fixes = inputs["gnss"] @ turn
    mean = np.array([*fixes[0], 0, 1])
    covariance = np.diag([noise**2, noise**2, 1, filter_step.SCALE_SIGMA**2])
    for fix, speed in zip(fixes[1:], inputs["speed"][1:], strict=True):
        step = speed * 0.1
        model = np.eye(4)
        model[0, 3] = model[1, 2] = step
        position = (
            0.01**2
            + filter_step.POSITION_RANDOM_WALK**2 * 0.1
            + filter_step.SLIP_PER_DISTANCE**2 * step
        )
        steer = np.array([0, step / 2, 1, 0]) * step * 0.005 / WHEELBASE
        added = np.diag([position, position, 0, filter_step.SCALE_RANDOM_WALK**2 * 0.1])
        mean = model @ mean
        covariance = model @ covariance @ model.T + added + np.outer(steer, steer)
        gain = covariance[:, :2] @ np.linalg.inv(covariance[:2, :2] + noise**2 * np.eye(2))
        mean, covariance = mean + gain @ (fix - mean[:2]), covariance - gain @ covariance[:2]
    back = np.eye(3)
    back[:2, :2] = turn
    return back @ mean[:3] + (0, 0, yaw), back @ covariance[:3, :3] @ back.T


@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_a_kalman_filter_on_a_straight_road(seed):
    truth, inputs = simulate_drive("straight", seed)
    inputs["steering"] = np.zeros(len(TIME))
    pose, covariance = run_kalman_filter(inputs, truth[0, 2], 2.0)
    track = localize(**inputs, particles=20_000, seed=seed, gnss_correlation_time=0)
    sigma = np.sqrt(np.diag(covariance))
    # What remains is sampling error: about 1% of a standard deviation per resampling.
    assert np.abs((track.pose[-1] - pose) / sigma).max() < 0.1
    assert np.abs((track.covariance[-1] - covariance) / np.outer(sigma, sigma)).max() < 0.1


def test_at_standstill_it_is_a_kalman_filter_and_has_no_heading():
    _, inputs = simulate_drive("standstill", 0)
    track = localize(**inputs, gnss_correlation_time=0)
    mean, variance = inputs["gnss"][0], 4.0
    for t in range(1, len(TIME)):
        variance += 0.01**2 + filter_step.POSITION_RANDOM_WALK**2 * 0.1
        gain = variance / (variance + 4)
        mean, variance = mean + gain * (inputs["gnss"][t] - mean), variance * (1 - gain)
        np.testing.assert_allclose(track.pose[t, :2], mean, atol=1e-4)  # float32 offsets
        np.testing.assert_allclose(track.covariance[t, :2, :2], variance * np.eye(2), atol=1e-6)
    np.testing.assert_allclose(track.covariance[:, 2, 2], np.pi**2 / 3)


@pytest.mark.parametrize("profile", MOVING_PROFILES)
def test_exact_fixes_are_the_position_and_still_give_the_heading(profile):
    errors = run_trials(profile, 0.0, after=3.0, seeds=5)
    assert errors.distance.max() == 0
    assert compute_rms(errors.yaw) < np.radians(1)
    assert np.mean(errors.yaw < 1.96 * errors.yaw_sigma) >= 0.90


def test_an_exact_fix_is_followed_however_far_it_jumps():
    truth, inputs = simulate_drive("roundabout", 0, 0.0)
    inputs["gnss"][200] += 80
    track = localize(**inputs, gnss_sigma=0)
    np.testing.assert_array_equal(track.pose[:, :2], inputs["gnss"])
    assert compute_errors(track, truth).yaw[100:].max() < np.radians(3)


def test_uneven_steps():
    time = np.cumsum(np.random.default_rng(0).choice([0, 0.01, 0.05, 0.1, 0.3, 1], 400) / 2)
    errors = run_trials("roundabout", time=time)
    assert compute_rms(errors.distance) < 0.71
    assert 0.90 <= errors.is_inside.mean() <= 0.995


def displace_fixes(rows, offset):
    def modify_drive(inputs, truth):
        inputs["gnss"][rows] += offset

    return modify_drive


@pytest.mark.parametrize("noise", [2.0, 0.02])
@pytest.mark.parametrize(
    "modify_drive",
    [
        displace_fixes(0, 300),
        displace_fixes(1, 300),
        displace_fixes(150, 1e6),
        displace_fixes(slice(150, 160), 50),
    ],
    ids=["first", "second", "one", "burst"],
)
def test_outliers_are_rejected(modify_drive, noise):
    clean, corrupted = (
        run_trials("roundabout", noise, seeds=5),
        run_trials("roundabout", noise, modify_drive, seeds=5),
    )
    assert corrupted.distance.max() < 1.5 * clean.distance.max() + 0.1
    assert corrupted.is_inside.mean() >= 0.90


@pytest.mark.parametrize("noise", [2.0, 0.02])
@pytest.mark.parametrize("jump", [4, 15, 500])
def test_recovers_from_a_lasting_jump_within_five_seconds(jump, noise):
    def modify_drive(inputs, truth):
        inputs["gnss"][150:, 1] += jump
        truth[150:, 1] += jump

    errors = run_trials("roundabout", noise, modify_drive, after=20.0, seeds=10)
    assert compute_rms(errors.distance) < 0.3 * noise + 0.03
    assert errors.is_inside.mean() >= 0.90
    assert compute_rms(errors.yaw) < np.radians(2)


def test_uncertainty_grows_while_fixes_are_missed_and_ellipse_contains_the_true_position():
    assert (
        run_trials(
            "roundabout", modify_drive=displace_fixes(slice(150, 300), np.nan)
        ).is_inside.mean()
        >= 0.90
    )
    _, inputs = simulate_drive("roundabout", 0)
    inputs["gnss"][150:300] = np.nan
    size = np.trace(localize(**inputs).covariance, axis1=1, axis2=2)
    assert size[299] > 3 * size[149]
    assert size[-1] < 2 * size[149]


def test_rows_before_the_first_fix_have_unknown_poses_and_no_effect():
    truth, inputs = simulate_drive("straight", 0)
    truth[:, :2] += (5e5, 5.4e6)
    inputs["gnss"] += (5e5, 5.4e6)
    inputs["gnss"][:30] = np.nan
    track = localize(**inputs)
    assert compute_errors(track, truth).is_inside[:30].all()
    later = localize(**{name: values[30:] for name, values in inputs.items()})
    np.testing.assert_array_equal(track.pose[30:], later.pose)


def test_fixes_held_or_masked_in_a_log_count_as_missed():
    _, inputs = simulate_drive("roundabout", 0)
    gaps = np.repeat(np.arange(len(TIME))[:, None] % 10 > 0, 2, axis=1)
    expected = localize(**inputs | {"gnss": np.where(gaps, np.nan, inputs["gnss"])})
    for gnss in np.repeat(inputs["gnss"][::10], 10, axis=0), np.ma.array(inputs["gnss"], mask=gaps):
        np.testing.assert_array_equal(localize(**inputs | {"gnss": gnss}).pose, expected.pose)


def test_utm_coordinates_lose_no_precision():
    truth, inputs = simulate_drive("roundabout", 0, 0.02)
    near = compute_errors(localize(**inputs, gnss_sigma=0.02), truth)
    inputs["gnss"] += (5e5, 5.4e6)
    inputs["time"] = TIME + 1.8e9
    truth[:, :2] += (5e5, 5.4e6)
    far = compute_errors(localize(**inputs, gnss_sigma=0.02), truth)
    assert compute_rms(far.distance) == pytest.approx(compute_rms(near.distance), abs=1e-3)


@pytest.mark.parametrize("missing", [("speed",), ("steering",), ("speed", "steering")])
@pytest.mark.parametrize("profile", ["straight", "roundabout"])
def test_works_without_odometry(profile, missing):
    errors = run_trials(
        profile, modify_drive=lambda inputs, _: inputs.update(dict.fromkeys(missing)), seeds=5
    )
    assert compute_rms(errors.distance) < 2.83 / 2
    assert 0.90 <= errors.is_inside.mean() <= 0.995
    assert compute_rms(errors.yaw) < np.radians(15)
    assert np.mean(errors.yaw < 1.96 * errors.yaw_sigma) >= 0.90


def keep_one_fix_per_second(inputs, truth):
    inputs.update(speed=None, steering=None)
    inputs["gnss"][np.arange(len(TIME)) % 10 > 0] = np.nan


@pytest.mark.parametrize("modify_drive", [None, keep_one_fix_per_second])
def test_finds_the_heading_when_starting_after_a_standstill(modify_drive):
    errors = run_trials("pulling_away", 0.02, modify_drive, after=16.0, seeds=10)
    assert errors.distance.max() < 2
    assert errors.is_inside.mean() >= 0.90
    assert compute_rms(errors.yaw) < np.radians(5)


def test_circles_on_one_fix_a_second_alone():
    errors = run_trials("circle", 0.5, keep_one_fix_per_second, seeds=5)
    assert compute_rms(errors.distance) < 1.1  # Holding each fix for its second gives 2.0 m.
    assert 0.90 <= errors.is_inside.mean() <= 0.995
    assert compute_rms(errors.yaw) < np.radians(13)


@pytest.mark.parametrize(
    "options", [{}, {"offset": 1.4, "offset_sigma": 0.0}], ids=["estimated", "given"]
)
def test_tracks_a_point_ahead_of_the_rear_axle(options):
    pooled = []
    for seed in range(10):
        truth, inputs = simulate_drive("roundabout", seed, 0.5)
        lever = 1.4 * np.column_stack([np.cos(truth[:, 2]), np.sin(truth[:, 2])])
        truth[:, :2] += lever
        inputs["gnss"] += lever
        pooled.append(
            compute_errors(localize(**inputs, gnss_sigma=0.5, seed=seed, **options), truth)[100:]
        )
    errors = pool_errors(pooled)
    assert compute_rms(errors.distance) < 0.18
    assert errors.is_inside.mean() >= 0.90
    assert compute_rms(errors.yaw) < np.radians(1)


def test_steps_runs_copies_and_threads_give_the_same_numbers():
    _, inputs = simulate_drive("roundabout", 0)
    inputs["gnss"][::7] = inputs["speed"][::11] = np.nan
    expected_track = localize(**inputs, seed=(1, 2))
    live = ParticleFilter(seed=(1, 2))
    live.run(*(values[:100] for values in inputs.values()))
    live = pickle.loads(pickle.dumps(copy.deepcopy(live).copy()))
    for t in range(100, len(TIME)):
        row = (None if np.isnan(values[t]).any() else values[t] for values in inputs.values())
        pose, covariance = live.step(*row)
        assert (pose == expected_track.pose[t]).all() and (
            covariance == expected_track.covariance[t]
        ).all()
    with ThreadPoolExecutor(2) as pool:
        tracks = list(pool.map(lambda s: localize(**inputs, seed=(1, s)), [2, 2, 3]))
    assert [np.array_equal(track.pose, expected_track.pose) for track in tracks] == [
        True,
        True,
        False,
    ]


def generate_optional_floats(limit):
    return st.none() | st.floats(-limit, limit)


@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 1e-9, 0.1, 0.1, 3, 3000, 1e9]),
            st.none() | st.tuples(*[st.floats(-30, 30) | st.floats(-1e8, 1e8)] * 2),
            generate_optional_floats(200),
            generate_optional_floats(np.pi / 2),
        ),
        max_size=25,
    ),
    st.sampled_from([0, 1e-6, 2, 1e4]),
    st.sampled_from([0, 0.1]),
)
def test_any_accepted_input_gives_a_finite_pose_and_a_valid_covariance(rows, noise, odometry):
    live = ParticleFilter(
        gnss_sigma=noise, speed_sigma=odometry, steering_sigma=odometry, particles=37
    )
    time = 0.0
    for duration, *measured in rows:
        time += duration
        pose, covariance = live.step(time, *measured)
        assert np.isfinite(pose).all() and abs(pose[2]) <= np.pi
        validation.check_covariance("covariance", covariance, (3, 3))


@pytest.mark.parametrize(
    ("modify_drive", "message"),
    [
        ({"time": TIME[::-1]}, "time must not run backwards, got 39.8 after 39.9"),
        ({"time": TIME * np.nan}, "time must be finite"),
        ({"time": np.arange(400).astype("timedelta64[ms]")}, "time must be in seconds"),
        ({"gnss": np.zeros((2, 400))}, r"gnss must have shape \(400, 2\)"),
        ({"gnss": np.full((400, 2), np.inf)}, "gnss must be finite"),
        ({"gnss": np.full((400, 2), np.nan)}, "gnss must hold at least one fix"),
        ({"gnss": np.column_stack([48 + TIME * 1e-4, 11 + 0 * TIME])}, "latitude and longitude"),
        ({"speed": np.ones(399)}, r"speed must have shape \(400,\)"),
        ({"speed": ["fast"] * 400}, "speed must be an array of numbers"),
        ({"steering": np.full(400, 12.0)}, "steering .* radians"),
        ({"gnss_sigma": -1}, "gnss_sigma must be at least 0"),
        ({"gnss_sigma": np.full(400, -1)}, "gnss_sigma must be at least 0"),
        ({"gnss_correlation_time": -1}, "gnss_correlation_time must be at least 0"),
        ({"wheelbase": 0}, "wheelbase must be at least"),
        ({"particles": 0}, "particles must be at least 10"),
        ({"particles": 10**12}, "particles must be .* at most"),
        ({"seed": 0.5}, "seed must be a whole number"),
    ],
)
def test_bad_input_is_named(modify_drive, message):
    with pytest.raises(ValueError, match=message):
        localize(**simulate_drive("straight", 0)[1] | modify_drive)


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("speed", 0),
        ("speed", 3.6),
        ("speed", 0.5),
        ("steering", 0),
        ("steering", -1),
        ("steering", 4),
    ],
)
def test_odometry_that_the_fixes_contradict_is_refused(name, factor):
    _, inputs = simulate_drive("ring", 0)
    with pytest.raises(ValueError, match=f"^{name} (is|contradicts)"):
        localize(**inputs | {name: factor * inputs[name]})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((0.5, (0, 0)), "time must not run backwards"),
        ((np.nan, (0, 0)), "time must be finite"),
        ((2, (0, 0, 0)), "gnss must have shape"),
        ((2, (np.inf, 0)), "gnss must be finite"),
        ((2, None, "fast"), "speed must be"),
        ((2, None, 1, 30), "steering .* radians"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(row, message):
    live, control = ParticleFilter(), ParticleFilter()
    live.step(1, (0, 0)), control.step(1, (0, 0))
    with pytest.raises(ValueError, match=message):
        live.step(*row)
    np.testing.assert_array_equal(live.step(2, (1, 1))[0], control.step(2, (1, 1))[0])
