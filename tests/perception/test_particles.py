import numpy as np
import pytest
from numba import njit

from cpcore.perception.localization import particles as ops


def create_particles(count=4000, seed=0):
    """Return weighted particles whose heading, near ±π, is correlated with their position."""
    rng = np.random.default_rng(seed)
    particles = np.zeros((ops.ROW_COUNT, count), np.float32)
    yaw = np.pi + rng.normal(0, 0.05, count)
    particles[ops.X] = rng.normal(3, 1, count)
    particles[ops.Y] = 10 * yaw + rng.normal(-30, 0.2, count)
    particles[ops.COS], particles[ops.SIN], particles[ops.SCALE] = np.cos(yaw), np.sin(yaw), 1
    particles[ops.WEIGHT] = rng.uniform(0, 1, count)
    return particles, yaw


def compute_estimate(particles):
    x, y, yaw, xx, xy, yy, x_yaw, y_yaw, yaw_variance = ops.compute_pose_moments(particles)
    covariance = [[xx, xy, x_yaw], [xy, yy, y_yaw], [x_yaw, y_yaw, yaw_variance]]
    return np.array([x, y, yaw]), np.array(covariance)


def test_noise_has_unit_variance_and_is_uncorrelated():
    rows, fill_normal = np.empty((3, 100_000), np.float32), njit(ops.fill_normal)
    for key, row in enumerate(rows):
        fill_normal(row, 0.0, 1.0, key)
    rows = np.vstack([rows, np.roll(rows[0], 1)])
    assert np.abs(rows.mean(axis=1)).max() < 0.013  # Four standard errors.
    np.testing.assert_allclose(np.cov(rows), np.eye(4), atol=0.018)


@pytest.mark.parametrize("offset", [0.0, 0.37, 0.999])
def test_systematic_resampling_inverts_the_cumulative_weights(offset):
    weight = np.random.default_rng(1).uniform(size=500).astype(np.float32) ** 3
    cumulative = np.cumsum(weight, dtype=float) / weight.sum(dtype=float)
    expected = np.searchsorted(cumulative, (np.arange(500) + offset) / 500)
    ancestors = np.empty_like(weight)
    ops.select_ancestors(weight, offset, ancestors)
    np.testing.assert_array_equal(ancestors, expected)


def test_weights_follow_the_gaussian_likelihood_even_where_it_underflows():
    particles, _ = create_particles()
    for fix, precision in (((3.0, 1.0), 1.0), ((3.0, 500.0), 0.01)):  # The second gives e^-1250.
        particles[ops.NEGATIVE_LOG_WEIGHT] = 0
        ops.update_weights(particles, *fix, precision)
        cost = precision / 2 * ((particles[:2].T.astype(float) - fix) ** 2).sum(axis=1)
        expected = np.exp(cost.min() - cost)
        np.testing.assert_allclose(particles[ops.WEIGHT], expected, rtol=1e-3, atol=1e-6)  # float32


def test_mean_yaw_is_the_circular_mean_across_the_wrap():
    particles, yaw = create_particles()
    pose, covariance = compute_estimate(particles)
    values, weight = np.vstack([particles[:2], yaw]), particles[ops.WEIGHT]
    pose[2] %= 2 * np.pi
    np.testing.assert_allclose(pose, np.average(values, axis=1, weights=weight), atol=1e-4)
    expected = np.cov(values, aweights=weight, ddof=0)
    np.testing.assert_allclose(covariance, expected, rtol=0.01, atol=1e-5)  # sin(yaw) is not yaw.


def test_resampling_preserves_mean_and_covariance_and_leaves_no_duplicates():
    particles, _ = create_particles(20_000)
    before = compute_estimate(particles)
    scratch = np.empty((ops.STATE_SIZE, ops.STATE_SIZE + 1))
    njit(ops.resample_particles)(particles, ops.OFFSET + 1, 12345, scratch)
    after = compute_estimate(particles)
    np.testing.assert_allclose(after[0][:2], before[0][:2], atol=0.02)  # Sampling error.
    scale = np.sqrt(np.outer(np.diag(before[1]), np.diag(before[1])))
    assert np.abs((after[1] - before[1]) / scale).max() < 0.03
    assert np.unique(particles[:2], axis=1).shape[1] == 20_000
    assert (particles[ops.WEIGHT] == 1).all()


@pytest.mark.filterwarnings("ignore:overflow")  # The hash wraps around, also as plain Python.
@pytest.mark.parametrize("speed", [10.0, -10.0])
def test_motion_is_a_rotation_about_the_center_of_the_turn(speed):
    particles = np.zeros((ops.ROW_COUNT, 16), np.float32)
    ops.initialize_particles(particles)
    particles[[ops.SCALE, ops.OFFSET, ops.SPEED, ops.CURVATURE]] = np.c_[[1, 1.4, 10, 0.1]]
    heading = particles[ops.COS] + 1j * particles[ops.SIN]
    ops.move_particles(particles, speed / 10, 0.0, 0)
    center, turn = heading * (-1.4 + 10j), np.exp(1j * speed / 10)
    positions = particles[ops.X] + 1j * particles[ops.Y]
    np.testing.assert_allclose(positions, center * (1 - turn), atol=1e-3)
    headings = particles[ops.COS] + 1j * particles[ops.SIN]
    np.testing.assert_allclose(headings, heading * turn, atol=1e-4)
