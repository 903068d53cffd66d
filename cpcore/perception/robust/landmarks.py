"""Associate the agents' detections with each other, without shared ids and despite pose errors.

A map of landmarks grows one agent at a time, starting with the most accurate pose. Each agent is
registered to the map, its matched detections are merged, and the others become new landmarks. An
agent with an ambiguous registration is deferred until its neighbours have extended the map.
"""

import math

import numpy as np

from cpcore.datatypes.detections import (
    Detection,
    Detections,
    compute_axis_difference,
    compute_point_variance,
    merge_detection,
)
from cpcore.perception.tracking.assignment import (
    AREA_PER_NEW_OBJECT,
    MAX_GATE_RADIUS,
    compute_feature_log_odds,
    create_spatial_index,
    find_neighbors,
    insert_into_index,
)
from cpcore.utils.jit import kernel, shared
from cpcore.utils.validation import FloatArray

LEVER_ARM = 20.0  # m, a typical distance to an object; converts heading errors to displacements
ACCEPTANCE_LOG_ODDS = 18.0  # A registration this good, about three matches, is not deferred.
MIN_LOG_ODDS = 2.0  # A worse registration is treated as a coincidence of clutter.
MIN_CANDIDATE_LOG_ODDS = -3.0
MAX_CANDIDATES = 6  # Landmarks per detection.
MAX_SEEDS = 24  # Pairs of a detection and a landmark from which a registration may start.
MODEL_VARIANCE = 0.05**2  # m², added to each residual for linearization and timing errors
MAX_SEARCH_SIGMAS = 8.0, 8.0, 0.5  # m, m, rad
# The hypotheses on a pose's error, in order: as predicted; anywhere within the reported
# covariance; a fault. The log odds of each must exceed twice the best so far plus this penalty.
HYPOTHESIS_PENALTIES = MIN_LOG_ODDS, 4.0, 14.0
FAULT_SIGMAS = 8.0, 8.0, 0.1  # m, m, rad
# A registration is a (4, 3) array: the covariance of a pose shift, then the shift in this row.
SHIFT = 3


@kernel
def associate_detections(
    detections: Detections,
    starts: np.ndarray,
    poses: FloatArray,
    predictions: FloatArray,
    covariances: FloatArray,
    is_frozen: np.ndarray,
) -> tuple[np.ndarray, Detections, FloatArray]:
    """Return each detection's landmark index, the landmarks, and the registrations (a, 4, 3).

    `predictions` (a, 4, 3) are the expected registrations, and `covariances` (a, 3, 3) those of the
    reported poses. Connected agents are registered in the frame of the first of them. Of an agent
    with `is_frozen`, only the own box is used, and its objects get the index -1.
    """
    agent_count = len(poses)
    labels = np.empty(len(detections), np.int64)
    landmarks, landmark_count = np.empty(len(detections), detections.dtype), 0
    index = create_spatial_index(len(detections))
    scratch = np.empty(len(detections), np.int64)
    registrations, prior = np.empty((agent_count, 4, 3)), np.empty((4, 3))
    # Per agent: the log odds of its registration (NaN once it is in the map), the distance to the
    # nearest agent that was added since that registration, and the extent of its detections.
    log_odds, gaps, radii = np.empty(agent_count), np.empty(agent_count), np.empty(agent_count)
    for a in range(agent_count):
        log_odds[a], gaps[a], radii[a] = 0.0, np.inf, 0.0
        for i in range(starts[a], starts[a + 1]):
            distance = math.hypot(detections[i].x - poses[a, 0], detections[i].y - poses[a, 1])
            labels[i], radii[a] = -1, max(radii[a], distance + MAX_SEARCH_SIGMAS[0])

    remaining_count, first = agent_count, 0
    while remaining_count:
        a = _select_agent(log_odds, gaps, covariances, starts)
        start, end = starts[a], starts[a + 1]
        if is_frozen[a] and end > start:
            end = start + detections[start].body
        own, own_labels, registration = detections[start:end], labels[start:end], registrations[a]
        is_deferrable = gaps[a] < np.inf
        if is_deferrable or log_odds[a] > 0:
            log_odds[a], gaps[a], match_count = 0.0, np.inf, 0
            for hypothesis in range(len(HYPOTHESIS_PENALTIES)):
                if match_count >= 3 and 2 * match_count >= len(own):
                    break
                _set_prior(prior, hypothesis, predictions, covariances, a, first)
                threshold = 2 * log_odds[a] + HYPOTHESIS_PENALTIES[hypothesis]
                best, count = _register_boxes(
                    own, poses[a], prior, threshold, landmarks, index, scratch,
                    registration, own_labels,
                )  # fmt: skip
                if count:
                    log_odds[a], match_count = best, count
            if is_deferrable and log_odds[a] < ACCEPTANCE_LOG_ODDS:
                continue
        if log_odds[a] == 0:  # It starts a new connected component.
            first = a
            for u in range(3):
                registration[SHIFT, u] = predictions[a, SHIFT, u]
                registration[u, 0] = registration[u, 1] = registration[u, 2] = 0.0
        for i in range(len(own)):
            moved = landmarks[landmark_count]
            landmarks[landmark_count] = own[i]
            _move_detection(moved, poses[a], registration)
            if log_odds[a] > 0 and own_labels[i] >= 0:
                merge_detection(landmarks[own_labels[i]], moved)
            else:
                own_labels[i] = landmark_count
                insert_into_index(index, landmark_count, moved.x, moved.y)
                landmark_count += 1
        log_odds[a], gaps[a], remaining_count = np.nan, np.inf, remaining_count - 1
        for b in range(agent_count):
            distance = math.hypot(poses[b, 0] - poses[a, 0], poses[b, 1] - poses[a, 1])
            if log_odds[b] >= 0 and distance < radii[a] + radii[b]:
                gaps[b] = min(gaps[b], distance)
    return labels, landmarks[:landmark_count], registrations


@shared
def _select_agent(
    log_odds: FloatArray, gaps: FloatArray, covariances: FloatArray, starts: np.ndarray
) -> int:
    """Return the nearest agent to retry, else the best deferred one, else the most accurate one."""
    selected, best_priority, best_cost = 0, -1, 0.0
    for a in range(len(gaps)):
        if gaps[a] < np.inf:
            priority, cost = 2, gaps[a]
        elif log_odds[a] > 0:
            priority, cost = 1, -log_odds[a]
        elif log_odds[a] == 0:
            variance = compute_point_variance(covariances[a], LEVER_ARM, 0.0)
            priority, cost = 0, variance - 1e-9 * (starts[a + 1] - starts[a])
        else:
            continue
        if priority > best_priority or (priority == best_priority and cost < best_cost):
            selected, best_priority, best_cost = a, priority, cost
    return selected


@shared
def _set_prior(
    prior: FloatArray,
    hypothesis: int,
    predictions: FloatArray,
    covariances: FloatArray,
    agent: int,
    first: int,
) -> None:
    """Write the prior registration of `agent` to a map in the frame of the agent `first`."""
    for u in range(3):
        prior[SHIFT, u] = 0.0 if hypothesis else predictions[agent, SHIFT, u]
        for v in range(3):
            if hypothesis:
                prior[u, v] = covariances[agent, u, v] + covariances[first, u, v]
            else:
                prior[u, v] = predictions[agent, u, v] + predictions[first, u, v]
    for u in range(3):
        if u < 2:  # The heading error of the map displaces its distant parts.
            prior[u, u] += covariances[first, 2, 2] * LEVER_ARM * LEVER_ARM
        if hypothesis == 2:
            prior[u, u] += FAULT_SIGMAS[u] * FAULT_SIGMAS[u]
        scale = min(MAX_SEARCH_SIGMAS[u] / math.sqrt(prior[u, u]), 1.0)
        for v in range(3):
            prior[u, v] *= scale
            prior[v, u] *= scale


@shared
def _register_boxes(
    own: Detections,
    pose: FloatArray,
    prior: FloatArray,
    threshold: float,
    landmarks: Detections,
    index: np.ndarray,
    scratch: np.ndarray,
    registration: FloatArray,
    labels: np.ndarray,
) -> tuple[float, int]:
    """Return the log odds and the match count of the best registration above `threshold`.

    Write it to `registration` and `labels`, unless the count is 0. Each plausible pair of a
    detection and a landmark seeds a Kalman filter on the shift, which adds every match that fits.
    """
    count = len(own)
    candidates, chosen = np.empty((count, MAX_CANDIDATES), np.int64), np.empty(count, np.int64)
    seed_log_odds, features = np.empty((count, MAX_CANDIDATES)), np.empty((count, MAX_CANDIDATES))
    queries, estimate = np.empty(1, own.dtype), np.empty((4, 3))
    query = queries[0]
    for i in range(count):
        queries[0] = own[i]
        _move_detection(query, pose, prior)
        for k in range(MAX_CANDIDATES):
            candidates[i, k], seed_log_odds[i, k] = -1, MIN_CANDIDATE_LOG_ODDS
        radius = min(4 * math.sqrt(query.variance) + 2, MAX_GATE_RADIUS)
        for n in range(find_neighbors(index, landmarks, query.x, query.y, radius, scratch)):
            j = scratch[n]
            feature = compute_feature_log_odds(query, landmarks[j])
            value = feature + _compute_position_log_odds(own[i], landmarks[j], pose, prior)
            for k in range(MAX_CANDIDATES):
                if value > seed_log_odds[i, k]:
                    seed_log_odds[i, k], value = value, seed_log_odds[i, k]
                    candidates[i, k], j = j, candidates[i, k]
                    features[i, k], feature = feature, features[i, k]
    for j in candidates.flat:  # From here on, `scratch` holds the last seed that took a landmark.
        if j >= 0:
            scratch[j] = -1

    best_log_odds, best_count = threshold, 0
    for seed in range(MAX_SEEDS):
        seed_row, seed_rank, top = -1, 0, MIN_CANDIDATE_LOG_ODDS
        for i in range(count):
            for k in range(MAX_CANDIDATES):
                if seed_log_odds[i, k] > top:
                    seed_row, seed_rank, top = i, k, seed_log_odds[i, k]
        if seed_row < 0:
            break
        _copy_registration(prior, estimate)
        total, match_count = 0.0, 0
        for step in range(2 * count):  # The second pass retries with the converged shift.
            i = (seed_row + step) % count
            if step >= count and chosen[i] >= 0:
                continue
            rank, gain = (-1, 0.0) if step else (seed_rank, top)
            for k in range(MAX_CANDIDATES if step else 0):
                j = candidates[i, k]
                if j >= 0 and scratch[j] != seed:
                    value = _compute_position_log_odds(own[i], landmarks[j], pose, estimate)
                    if value + features[i, k] > gain:
                        rank, gain = k, value + features[i, k]
            chosen[i] = j = candidates[i, rank] if rank >= 0 else -1
            if j >= 0:
                _add_match(own[i], landmarks[j], pose, estimate)
                total, match_count, scratch[j] = total + gain, match_count + 1, seed
                seed_log_odds[i, rank] = MIN_CANDIDATE_LOG_ODDS  # It would repeat this result.
        if total > best_log_odds:
            best_log_odds, best_count = total, match_count
            _copy_registration(estimate, registration)
            for i in range(count):
                labels[i] = chosen[i]
    return best_log_odds, best_count


@shared
def _copy_registration(source: FloatArray, target: FloatArray) -> None:
    for u in range(4):
        for v in range(3):
            target[u, v] = source[u, v]


@shared
def compute_lever_arm(d: Detection, pose: FloatArray, rotation: float) -> tuple[float, float]:
    """Return the vector from `pose` to the detection, rotated by `rotation` (rad)."""
    cos, sin, dx, dy = math.cos(rotation), math.sin(rotation), d.x - pose[0], d.y - pose[1]
    return cos * dx - sin * dy, sin * dx + cos * dy


@shared
def _move_detection(d: Detection, pose: FloatArray, registration: FloatArray) -> None:
    """Apply the shift of `registration` to `d` in place, and add its uncertainty."""
    rotation = registration[SHIFT, 2]
    dx, dy = compute_lever_arm(d, pose, rotation)
    d.x, d.y = pose[0] + registration[SHIFT, 0] + dx, pose[1] + registration[SHIFT, 1] + dy
    d.vx, d.vy, d.yaw = d.vx - rotation * d.vy, d.vy + rotation * d.vx, d.yaw + rotation
    d.variance += compute_point_variance(registration, dx, dy)
    d.yaw_variance += registration[2, 2]
    d.speed_variance += registration[2, 2] * (d.vx * d.vx + d.vy * d.vy) / 2


@shared
def _compute_position_log_odds(
    d: Detection, landmark: Detection, pose: FloatArray, estimate: FloatArray
) -> float:
    """Return the log odds, from position, that `d` is `landmark` rather than a new object."""
    dx, dy = compute_lever_arm(d, pose, estimate[SHIFT, 2])
    error_x = landmark.x - pose[0] - estimate[SHIFT, 0] - dx
    error_y = landmark.y - pose[1] - estimate[SHIFT, 1] - dy
    noise = d.variance + landmark.variance + MODEL_VARIANCE
    xx = estimate[0, 0] - 2 * dy * estimate[0, 2] + dy * dy * estimate[2, 2] + noise
    yy = estimate[1, 1] + 2 * dx * estimate[1, 2] + dx * dx * estimate[2, 2] + noise
    xy = estimate[0, 1] + dx * estimate[0, 2] - dy * estimate[1, 2] - dx * dy * estimate[2, 2]
    determinant = xx * yy - xy * xy
    distance = yy * error_x * error_x - 2 * xy * error_x * error_y + xx * error_y * error_y
    peak = AREA_PER_NEW_OBJECT / (2 * math.pi * math.sqrt(max(determinant, 0.01)))
    return math.log(peak) - distance / determinant / 2


@shared
def _add_match(d: Detection, landmark: Detection, pose: FloatArray, estimate: FloatArray) -> None:
    """Apply the Kalman updates for the heading, then for y and x, of one match."""
    for axis in range(2, -1, -1):
        dx, dy = compute_lever_arm(d, pose, estimate[SHIFT, 2])
        noise = d.variance + landmark.variance + MODEL_VARIANCE
        # The measurement is shift[axis] + lever * shift[2].
        if axis == 0:
            lever, residual = -dy, landmark.x - pose[0] - estimate[SHIFT, 0] - dx
        elif axis == 1:
            lever, residual = dx, landmark.y - pose[1] - estimate[SHIFT, 1] - dy
        else:
            lever, residual = 0.0, compute_axis_difference(landmark.yaw, d.yaw + estimate[SHIFT, 2])
            noise = d.yaw_variance + landmark.yaw_variance + 0.01**2
            if residual * residual > 9 * (noise + estimate[2, 2]):
                continue
        cross = (
            estimate[0, axis] + lever * estimate[0, 2],
            estimate[1, axis] + lever * estimate[1, 2],
            estimate[2, axis] + lever * estimate[2, 2],
        )
        variance = noise + cross[axis] + lever * cross[2]
        for u in range(3):
            estimate[SHIFT, u] += cross[u] * residual / variance
            for v in range(3):
                estimate[u, v] -= cross[u] * cross[v] / variance
