from itertools import product

import numpy as np
import pytest
from agent_ring import CARS, create_report
from street import GRID, find_box_cells, get_probability

import cpcore as cp

MODELS = (0.7, 0.3), (0.9, 0.4), (0.6, 0.1)


def create_conflicting_reports():
    """Return three reports with different sensor models, and their votes per cell: 1, -1 or 0."""
    reports = [
        create_report(
            a, CARS[a:], (0.6 * a, -0.4 * a, 0), sensors=[cp.Sensor(35, p_occupied=p, p_free=q)]
        )
        for a, (p, q) in enumerate(MODELS)
    ]
    votes = [1 * occupied - free for occupied, free in (cp.evidence(GRID, r) for r in reports)]
    return reports, np.stack(votes, axis=-1)


def apply_dempster_rule(votes):
    """Dempster's rule on sets, read out by sharing each set's mass among its members."""
    masses = {frozenset("of"): 1.0}
    for vote, (p, q) in zip(votes, MODELS, strict=True):
        side, mass = {1: ("o", 2 * p - 1), -1: ("f", 1 - 2 * q), 0: ("o", 0.0)}[vote]
        own, combined = {frozenset(side): mass, frozenset("of"): 1 - mass}, {}
        for a, b in product(masses, own):
            if a & b:
                combined[a & b] = combined.get(a & b, 0) + masses[a] * own[b]
        masses = {key: value / sum(combined.values()) for key, value in combined.items()}
    return sum(mass / len(key) for key, mass in masses.items() if "o" in key)


def apply_overwrite_rule(votes):
    occupied = [p for vote, (p, _) in zip(votes, MODELS, strict=True) if vote == 1]
    free = [q for vote, (_, q) in zip(votes, MODELS, strict=True) if vote == -1]
    return np.mean(occupied or free or [0.5])


@pytest.mark.parametrize(
    "name, rule", [("dempster_shafer", apply_dempster_rule), ("overwrite", apply_overwrite_rule)]
)
def test_a_baseline_follows_its_definition_on_each_cell(name, rule):
    reports, votes = create_conflicting_reports()
    probability = cp.fuse(GRID, reports, name).probability
    patterns = np.unique(votes.reshape(-1, 3), axis=0)
    assert len(patterns) > 15
    for pattern in patterns:
        # Weights are rounded to fixed point, so that their sum is exact.
        np.testing.assert_allclose(
            probability[(votes == pattern).all(-1)], rule(pattern), atol=1e-3
        )


@pytest.mark.parametrize("method", ["robust", "overwrite", "dempster_shafer"])
def test_every_method_ignores_order_and_duplicates_and_stays_in_range(method):
    assert (cp.fuse(GRID, [], method).probability == 0.5).all()
    reports = [create_report(a, CARS, (0.3 * a, 0, 0), (0.5, 0.5, 0.01)) for a in range(4)]
    once = cp.fuse(GRID, reports, method).probability
    np.testing.assert_array_equal(cp.fuse(GRID, reports[::-1] * 2, method).probability, once)
    many_reports = [
        create_report(k, CARS, pose=(k % 20 * 7.0, 30.0 + k // 20 * 4, 0)) for k in range(300)
    ]
    fused = cp.fuse(GRID, many_reports, method)
    for layer in fused.probability, fused.reliability:
        assert ((layer >= 0) & (layer <= 1)).all()


def test_the_robust_method_loses_no_precision_at_utm_coordinates():
    far = np.array([690_000.0, 5_330_000.0, 0, 0, 0])
    errors = np.random.default_rng(0).normal(0, (1, 1, 0.02), (3, 3))
    near = [create_report(a, CARS, errors[a], (1, 1, 0.02)) for a in range(3)]
    moved = [r.replace_unchecked(pose=r.pose + far[:3], objects=r.objects + far) for r in near]
    translated = cp.fuse(cp.Grid(80.0, 320, far[:2]), moved, "robust").probability
    assert np.mean(abs(translated - cp.fuse(GRID, near, "robust").probability) > 1e-3) < 1e-4


def fuse_one_box(sigma, box):
    return cp.fuse(GRID, [create_report(0, [box], sigma=sigma, pose=(0, 0, 0))], "robust")


def test_pose_error_weakens_and_spreads_evidence():
    box = [20.0, 0.0, 0.0, 4.5, 1.9]
    exact, uncertain = fuse_one_box((0, 0, 0), box), fuse_one_box((1, 1, 0), box)
    assert get_probability(exact, 20, 0) > get_probability(uncertain, 20, 0) > 0.5
    assert get_probability(exact, 20, 2) < get_probability(uncertain, 20, 2) < 0.5
    assert get_probability(exact, -20, 10) < get_probability(uncertain, -20, 10) < 0.5


def test_heading_error_spreads_a_far_object_more_than_a_near_one():
    near, far = ([distance, 0.0, 0.0, 4.5, 1.9] for distance in (8.0, 35.0))
    means = [
        fuse_one_box((0, 0, 0.03), box).probability[find_box_cells(box)].mean()
        for box in (near, far)
    ]
    assert means[0] > means[1] + 0.1


def test_explain_distinguishes_unobserved_from_conflicting_cells():
    fused = cp.fuse(GRID, [create_report(0, [[0, 0, 0, 4.5, 1.9]]), create_report(1, ())], "robust")
    assert "disagree" in fused.explain(0, 0) and "Nobody" not in fused.explain(0, 0)
    blind = cp.fuse(GRID, [create_report(0, (), sensors=[cp.Sensor(5.0)])], "robust")
    assert "No agent observes" in blind.explain(0, 0) and get_probability(blind, 0, 0) == 0.5


def test_an_incomplete_report_gives_no_evidence_of_free_space():
    fused = cp.fuse(GRID, [create_report(0, CARS, complete=False)], "robust")
    assert fused.probability.min() == 0.5 < get_probability(fused, *CARS[0, :2])


def test_detected_car_is_occupied_under_a_large_heading_error():
    box = [20.0, 0.0, 0.0, 4.5, 1.9]
    assert (fuse_one_box((0, 0, 0.35), box).probability[find_box_cells(box)] > 0.5).mean() > 0.85


def test_explain_gives_the_age_of_an_undetected_track():
    first = cp.fuse(GRID, [create_report(0, CARS[:1])], "robust")
    explanation = cp.fuse(GRID, [], "robust", first, time=0.1).explain(*CARS[0, :2])
    assert "last detected 0.1 s ago, is here" in explanation
