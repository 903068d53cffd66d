import numpy as np
import pytest
from agent_ring import CARS, GRID, POSES, apply_pose_error, create_report, fuse_steps, list_flags
from scipy.optimize import least_squares

import cpcore as cp
from cpcore.datatypes.detections import tabulate_detections
from cpcore.perception.robust.pose_filter import AlignmentState, align_poses

LARGE_SIGMA = 2.0, 2.0, np.radians(2)


def align(reports, state=None):
    """Return the corrected poses and the `Alignment`, with a detection σ of 0.2 m."""
    time = max((report.time for report in reports), default=0.0)
    detections, starts = tabulate_detections(reports, 0.2)
    alignment = align_poses(reports, detections, starts, time, state or AlignmentState())
    return alignment.poses + alignment.shifts, alignment


def add_noise(boxes, rng):
    return boxes + rng.normal(0, (0.2, 0.2, 0.04, 0, 0), boxes.shape)


def sample_clutter(count, rng):
    return rng.uniform((-35, -35, -3, 4, 1.7), (35, 35, 3, 5, 2), (count, 5))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("clutter_count", [0, 5])
def test_peers_are_aligned_with_an_exact_ego(seed, clutter_count):
    rng = np.random.default_rng(seed)
    sigmas = np.outer([0, 1, 1, 1], LARGE_SIGMA)
    reports = [
        create_report(a, [*CARS, *sample_clutter(clutter_count, rng)], rng.normal(0, sigma), sigma)
        for a, sigma in enumerate(sigmas)
    ]
    fused = cp.fuse(GRID, reports, "robust")
    # The priors retain about 0.5% of each error, and two false positives may coincide.
    np.testing.assert_allclose([fused.poses[a] for a in range(4)], POSES, atol=0.15)
    assert not [flag for flag in fused.flags if flag.kind == "localization"]


def test_alignment_can_be_disabled():
    reports = [create_report(0), create_report(1, error=(1.5, 0, 0), sigma=LARGE_SIGMA)]
    fused = cp.fuse(GRID, reports, cp.Method.robust(align=False))
    np.testing.assert_allclose(fused.poses[1], reports[1].pose)


def test_no_reports_and_empty_reports_are_accepted():
    assert align([])[0].shape == (0, 3)
    reports = [create_report(a, [], size=None, sigma=LARGE_SIGMA) for a in range(2)]
    np.testing.assert_array_equal(align(reports)[0], POSES[:2])


def test_first_step_is_least_squares_with_known_matches():
    rng = np.random.default_rng(3)
    sigmas = np.array([[0.3, 0.3, 0.01], [1.0, 0.5, 0.02], [0.7, 1.5, 0.03]])
    reports = [
        create_report(a, add_noise(CARS, rng), rng.normal(0, sigma), sigma)
        for a, sigma in enumerate(sigmas)
    ]
    poses, alignment = align(reports)
    noise = np.column_stack([np.full((len(CARS), 2), 0.2), 0.2 / np.minimum(CARS[:, 3], 4.5)])

    def compute_residuals(unknowns):
        shifts, cars = unknowns[:9].reshape(3, 3), unknowns[9:].reshape(-1, 3)
        pairs = zip(reports, shifts, strict=True)
        boxes = [apply_pose_error(report.objects, report.pose, shift) for report, shift in pairs]
        return np.append(shifts / sigmas, [(box[:, :3] - cars) / noise for box in boxes])

    expected = least_squares(compute_residuals, np.append(np.zeros(9), CARS[:, :3]))
    joint = np.linalg.inv(expected.jac.T @ expected.jac)
    for a, shift in enumerate(expected.x[:9].reshape(3, 3)):
        # The floor of 1 cm on each σ and the last linearization account for the difference.
        np.testing.assert_allclose(poses[a], reports[a].pose + shift, atol=3e-3)
        block = joint[3 * a : 3 * a + 3, 3 * a : 3 * a + 3]
        np.testing.assert_allclose(alignment.covariances[a], block, rtol=0.03, atol=1e-4)


def test_agents_that_only_detect_each_other_are_aligned():
    bodies = np.column_stack([POSES, np.tile((4.5, 1.9), (4, 1))])
    peer = create_report(1, bodies[0], (1.5, -2, 0.03), LARGE_SIGMA)
    np.testing.assert_allclose(align([create_report(0, bodies[1]), peer])[0][1], POSES[1], atol=0.1)


def test_agent_without_shared_objects_keeps_its_pose_and_covariance():
    isolated = create_report(2, CARS[3:], (1, 1, 0.02), LARGE_SIGMA)
    others = [create_report(0, CARS[:3]), create_report(1, CARS[:3], (1, 0, 0), LARGE_SIGMA)]
    poses, alignment = align([*others, isolated])
    np.testing.assert_allclose(poses[2], isolated.pose, atol=1e-9)
    np.testing.assert_allclose(alignment.covariances[2], isolated.covariance, rtol=1e-3, atol=1e-9)


def test_agents_connected_only_through_a_third_are_aligned():
    reports = [
        create_report(0, CARS[:2]),
        create_report(1, CARS[2:], (-2, 1, 0.03), LARGE_SIGMA),
        create_report(2, CARS, (2, 2, -0.03), LARGE_SIGMA),
    ]
    np.testing.assert_allclose(align(reports)[0][1], POSES[1], atol=0.1)


@pytest.mark.parametrize("faulty", range(3))
@pytest.mark.parametrize("error", [(1.5, 0, 0), (4, -3, 0), (-9, 8, 0), (0, 0, 0.1)])
@pytest.mark.parametrize("sigma", [(0, 0, 0), (0.1, 0.1, 0.003)])
def test_overconfident_agent_is_flagged_and_corrected(faulty, error, sigma):
    errors = np.outer(np.arange(3) == faulty, error)
    fused = cp.fuse(GRID, [create_report(a, CARS, errors[a], sigma) for a in range(3)], "robust")
    assert list_flags(fused) == [(faulty, "localization")]
    np.testing.assert_allclose([fused.poses[a] for a in range(3)], POSES[:3], atol=0.06)


@pytest.mark.parametrize(("error", "expected_shift"), [(0.8, 0.0), (4.0, 2.0)])
def test_two_exact_agents_split_only_a_large_disagreement(error, expected_shift):
    _, alignment = align([create_report(0), create_report(1, error=(error, 0, 0))])
    np.testing.assert_allclose(alignment.shifts[:, 0], [expected_shift, -expected_shift], atol=0.05)
    assert not alignment.fault_displacements.any()


def test_roadside_unit_is_not_moved_by_one_overconfident_vehicle():
    poses, _ = align([create_report(0, size=None), create_report(1, error=(4.0, 0, 0))])
    np.testing.assert_allclose(poses, POSES[:2], atol=0.02)


def test_vehicles_with_a_shared_bias_do_not_outvote_a_roadside_unit():
    vehicles = [create_report(a, CARS, (5.0, -3.0, 0), (2, 2, 0.005)) for a in (1, 2, 3)]
    poses, alignment = align([create_report(0, size=None), *vehicles])
    np.testing.assert_allclose(poses, POSES, atol=0.05)
    assert not alignment.fault_displacements.any()


def test_bias_is_kept_after_the_roadside_unit_is_out_of_range():
    rng, state, bias = np.random.default_rng(0), None, (2.0, -1.0, 0.0)
    for step in range(30):
        fields = {"time": step / 10, "velocity": (0, 0)}
        reports = [create_report(1, add_noise(CARS, rng), bias, (2, 2, 0.005), **fields)]
        if step < 10:
            reports.append(create_report(0, add_noise(CARS, rng), size=None, **fields))
        poses, alignment = align(reports, state)
        state = alignment.state
    np.testing.assert_allclose(poses[0], POSES[1], atol=0.3)
    # Two seconds of a Gauss-Markov process with a σ of 2 m and a correlation time of 60 s.
    assert alignment.covariances[0, 0, 0] == pytest.approx(4 * (1 - np.exp(-4 / 60)), rel=0.15)


def test_filtering_over_time_beats_single_frames():
    rng, sigma = np.random.default_rng(1), (0.5, 0.5, 0.005)
    state, errors = None, []
    for step in range(40):
        fields = {"time": step / 10, "velocity": (0, 0)}
        reports = [
            create_report(0, add_noise(CARS[:3], rng), **fields),
            create_report(1, add_noise(CARS[:3], rng), (0.5, -0.4, 0), sigma, **fields),
        ]
        poses, alignment = align(reports, state)
        state = alignment.state
        errors.append([poses[1] - POSES[1], align(reports)[0][1] - POSES[1]])
    filtered, single = np.sqrt(np.mean(np.array(errors)[10:, :, :2] ** 2, axis=(0, 2)))
    assert filtered < 0.7 * single


def test_unfiltered_fixes_are_corrected_and_are_no_jumps():
    rng = np.random.default_rng(2)
    results = fuse_steps(
        [
            create_report(0, time=step / 10),
            create_report(
                1, CARS, rng.normal(0, LARGE_SIGMA), LARGE_SIGMA, step / 10, velocity=(0, 0)
            ),
        ]
        for step in range(40)
    )
    np.testing.assert_allclose([fused.poses[1] - POSES[1] for fused in results], 0, atol=0.2)
    assert not any(map(list_flags, results))


def test_state_is_not_modified():
    reports = [create_report(0), create_report(1, error=(1, 0, 0), sigma=LARGE_SIGMA)]
    state = align(reports)[1].state
    later = [report.replace_unchecked(time=0.1) for report in reports]
    np.testing.assert_array_equal(align(later, state)[0], align(later, state)[0])


def test_long_chain_is_aligned_across_groups_and_steps():
    rng = np.random.default_rng(0)
    cars = rng.uniform((0, -15, -3, 4, 1.8), (0, 15, 3, 5, 1.8), (400, 5))
    cars[:, 0] = np.arange(400) * 7.0
    sigmas = np.outer(np.arange(100) % 20 > 0, LARGE_SIGMA)
    errors, state = rng.normal(0, sigmas), None
    for time in 0.0, 0.1:
        reports = []
        for a, body in enumerate(cars[::4]):
            distances = abs(cars[:, 0] - body[0])
            boxes = cars[(distances > 0) & (distances < 45)]
            reports.append(
                create_report(a, boxes, errors[a], sigmas[a], time, body[:3], size=body[3:])
            )
        poses, alignment = align(reports, state)
        state = alignment.state
        assert np.sqrt(np.mean((poses - cars[::4, :3])[:, :2] ** 2)) < 0.3  # From 2 m.
        assert len(set(alignment.labels)) == len(cars)


def test_drift_is_removed_in_the_ego_frame_and_by_a_roadside_unit():
    options = {"agents": 6, "noise": 2.0, "seeds": 2, "frames": 40, "progress": False}
    options |= {"fusion": ("paper", "robust"), "gnss_correlation_time": 30.0, "workers": 1}
    for reference in {"frame": "ego"}, {"roadside": [(12.0, 22.0, 0.0)]}:
        paper, robust = cp.sweep(cp.roundabout(), **options, **reference).grid_f1.mean("seed")
        assert paper < 0.6
        assert robust > 0.83
