"""Assign detections to tracks, one agent at a time, and create tracks for the rest."""

import math

import numpy as np

from cpcore.datatypes.detections import (
    LINK_SLOTS,
    NO_KIND,
    STATE_SIZE,
    Detection,
    Detections,
    Track,
    Tracks,
)
from cpcore.perception.tracking.assignment import (
    MAX_GATE_RADIUS,
    build_spatial_index,
    compute_feature_log_odds,
    compute_position_log_odds,
    create_spatial_index,
    find_neighbors,
    insert_into_index,
    is_overlapping,
    solve_assignment,
)
from cpcore.perception.tracking.motion_model import (
    ACCELERATION,
    CENTER_OFFSET,
    VX,
    VY,
    YAW,
    X,
    Y,
    propagate_state,
)
from cpcore.utils.jit import kernel, shared
from cpcore.utils.validation import FloatArray

MAX_CANDIDATES = 4  # Tracks per detection.
GATE_SIGMAS = 4.0
GATE_MARGIN = 3.0  # m, beyond those and half the detection's length
# The log odds of a match must exceed the first value, and fall by the second for each unit of the
# track's negative log odds. Both are fitted on V2V4Real's training split.
MIN_MATCH_LOG_ODDS = 0.5
TENTATIVE_PENALTY = 0.3
MAX_NEW_TRACK_VARIANCE = 4.0  # m²; a larger one does not lower the odds of a second detection
DUPLICATE_RADIUS = 8.0  # m
UNKNOWN_ACCELERATION = 2.0  # m/s², the standard deviation for a detection without a track
YAW_PER_SPEED_CHANGE = 0.15  # rad per m/s


@kernel
def assign_detections(
    predicted: Tracks, detections: Detections, starts: np.ndarray, next_id: int
) -> tuple[Tracks, np.ndarray, int]:
    """Assign each agent's detections to tracks in turn; an unassigned one creates a track.

    Return the tracks, the row of each detection's track, and the next unused id.
    """
    tracks, count = np.empty(len(predicted) + len(detections), predicted.dtype), len(predicted)
    index, found = create_spatial_index(len(tracks)), np.empty(len(tracks), np.int64)
    for row in range(count):
        tracks[row] = predicted[row]
        insert_into_index(index, row, tracks[row].x, tracks[row].y)
    labels, radius = np.empty(len(detections), np.int64), _compute_search_radius(predicted)
    candidates = np.empty((len(detections), MAX_CANDIDATES), np.int64)
    log_odds = np.empty((len(detections), MAX_CANDIDATES))
    for agent in range(len(starts) - 1):
        start, end = starts[agent], starts[agent + 1]
        for i in range(start, end):
            _find_candidates(
                detections[i], tracks, index, radius, found, candidates[i], log_odds[i]
            )
        chosen = solve_assignment(candidates[start:end], log_odds[start:end])
        for i in range(start, end):
            d, row = detections[i], chosen[i - start]
            if row < 0:
                row, count, next_id = count, count + 1, next_id + 1
                _create_track(tracks[row], d, next_id - 1)
                insert_into_index(index, row, d.x, d.y)
            elif tracks[row].detection_count or tracks[row].variance > d.variance:
                _merge_position(tracks[row], d)  # The next agent meets a better estimate.
            tracks[row].detection_count += 1
            tracks[row].body |= d.body
            labels[i] = row
    count = _remove_duplicates(tracks[:count], detections, labels, index, found)
    return tracks[:count], labels, next_id


@shared
def _merge_position(track: Track, d: Detection) -> None:
    gain = track.variance / (track.variance + d.variance)
    track.x, track.y = track.x + gain * (d.x - track.x), track.y + gain * (d.y - track.y)
    track.variance *= 1 - gain


@shared
def _create_track(track: Track, d: Detection, track_id: int) -> None:
    """Initialize all but the filter, which `update_tracks` starts while `hit_count` is 0."""
    track.x, track.y, track.yaw, track.length, track.width = d.x, d.y, d.yaw, d.length, d.width
    track.vx, track.vy, track.time, track.first_time = d.vx, d.vy, d.time, d.time
    track.variance, track.yaw_variance = d.variance, d.yaw_variance
    track.size_variance, track.speed_variance = d.size_variance, d.speed_variance
    track.noise_variance = track.bias_variance = track.frame_variance = 0.0
    track.score = track.elevation = track.height = np.nan
    track.kind, track.kind_votes = NO_KIND, 0.0
    track.id, track.agent, track.body, track.is_new = track_id, d.agent, d.body, 1
    track.detection_count, track.hit_count = 0, 0.0
    track.log_odds, track.detection_log_odds = min(d.detection_log_odds, 0.0), 0.0
    track.miss_log_odds, track.miss_time = 0.0, -np.inf
    track.has_velocity, track.min_bias_variance = 0, np.inf
    for slot in range(LINK_SLOTS):
        for column in range(track.links.shape[1]):
            track.links[slot, column] = 0.0


@shared
def _remove_duplicates(
    tracks: Tracks, detections: Detections, labels: np.ndarray, index: np.ndarray, found: np.ndarray
) -> int:
    """Merge overlapping tracks, unless one agent detects both. Return the number that remain."""
    agent_masks, rows = np.empty(len(tracks), np.int64), np.empty(len(tracks), np.int64)
    for i in range(len(tracks)):
        agent_masks[i], rows[i] = 0, i
    for i in range(len(detections)):
        agent_masks[labels[i]] |= 1 << detections[i].agent % 63
    for i in range(len(tracks)):
        a = tracks[i]
        for n in range(find_neighbors(index, tracks, a.x, a.y, DUPLICATE_RADIUS, found)):
            j = found[n]
            b = tracks[j]
            is_distinct = agent_masks[i] & agent_masks[j] or (a.body and b.body)
            is_weaker = not a.detection_count or (a.log_odds, j) < (b.log_odds, i)
            if (
                rows[j] == j
                and b.detection_count
                and is_weaker
                and not is_distinct
                and is_overlapping(a, b, 0.0)
            ):
                rows[i], b.body = j, b.body | a.body
                agent_masks[j] |= agent_masks[i]
                b.detection_count += a.detection_count
                break
    count, new_rows = 0, agent_masks
    for i in range(len(tracks)):
        if rows[i] == i:
            tracks[count], new_rows[i] = tracks[i], count
            count += 1
    for i in range(len(labels)):
        while rows[labels[i]] != labels[i]:
            labels[i] = rows[labels[i]]
        labels[i] = new_rows[labels[i]]
    return count


@shared
def _compute_search_radius(tracks: Tracks) -> float:
    """Return the gate (m) of the most uncertain track that the previous step updated."""
    variance = 0.0
    for row in range(len(tracks)):
        variance = max(variance, tracks[row].variance * tracks[row].is_new)
    return GATE_SIGMAS * math.sqrt(variance)


@shared
def _find_candidates(
    d: Detection,
    tracks: Tracks,
    index: np.ndarray,
    track_radius: float,
    found: np.ndarray,
    candidates: np.ndarray,
    log_odds: FloatArray,
) -> None:
    """Write the best tracks for `d`, best first and padded with -1, and their log odds."""
    for k in range(len(candidates)):
        candidates[k], log_odds[k] = -1, 0.0
    margin = d.length / 2 + GATE_MARGIN
    radius = min(GATE_SIGMAS * math.sqrt(d.variance) + track_radius + margin, MAX_GATE_RADIUS)
    for n in range(find_neighbors(index, tracks, d.x, d.y, radius, found)):
        row, track = found[n], tracks[found[n]]
        gate = GATE_SIGMAS * math.sqrt(d.variance + track.variance) + margin
        if (d.x - track.x) ** 2 + (d.y - track.y) ** 2 > gate * gate:
            continue
        value = compute_position_log_odds(d, track) + compute_feature_log_odds(d, track)
        value += TENTATIVE_PENALTY * min(track.log_odds, 0.0) - MIN_MATCH_LOG_ODDS
        if track.hit_count == 1 and track.is_new:  # Its velocity may be unknown.
            value += math.log(max(track.variance / MAX_NEW_TRACK_VARIANCE, 1.0))
        for k in range(len(candidates)):
            if value > log_odds[k]:
                log_odds[k], value = value, log_odds[k]
                candidates[k], row = row, candidates[k]


@kernel
def advance_detections(
    detections: Detections, tracks: Tracks, track_time: float, time: float
) -> Detections:
    """Return the detections moved to `time`, given tracks whose boxes are at `track_time`.

    Reports have no turn rate or acceleration, and some no velocity. The nearest track gives them.
    """
    moved = np.empty(len(detections), detections.dtype)
    index, found = build_spatial_index(tracks), np.empty(len(tracks), np.int64)
    state, jacobian = np.empty(STATE_SIZE), np.empty((STATE_SIZE, STATE_SIZE))
    nearest, log_odds, radius = np.empty(1, np.int64), np.empty(1), _compute_search_radius(tracks)
    for i in range(len(moved)):
        moved[i] = detections[i]
        d = moved[i]
        for k in range(STATE_SIZE):
            state[k] = 0.0
        _advance_detection(d, state, track_time - d.time, UNKNOWN_ACCELERATION, jacobian)
        _find_candidates(d, tracks, index, radius, found, nearest, log_odds)
        moved[i], acceleration_sigma = detections[i], UNKNOWN_ACCELERATION
        if nearest[0] >= 0:
            track, acceleration_sigma = tracks[nearest[0]], UNKNOWN_ACCELERATION / 2
            for k in range(STATE_SIZE):
                state[k] = track.state[k]
            propagate_state(state, d.time - track.time, jacobian)
            direction = math.cos(d.yaw - state[YAW])  # The headings may differ by 180°.
            state[ACCELERATION] *= direction
            state[CENTER_OFFSET] *= direction
            gain = d.speed_variance / (d.speed_variance + track.speed_variance)
            d.vx, d.vy = d.vx + gain * (state[VX] - d.vx), d.vy + gain * (state[VY] - d.vy)
            d.speed_variance *= 1 - gain
        _advance_detection(d, state, time - d.time, acceleration_sigma, jacobian)
    return moved


@shared
def _advance_detection(
    d: Detection, state: FloatArray, dt: float, acceleration_sigma: float, jacobian: FloatArray
) -> None:
    """Move `d` by `dt` seconds, with the turn rate and acceleration of `state`."""
    state[X], state[Y], state[VX], state[VY], state[YAW] = d.x, d.y, d.vx, d.vy, d.yaw
    propagate_state(state, dt, jacobian)
    d.x, d.y, d.vx, d.vy, d.yaw = state[X], state[Y], state[VX], state[VY], state[YAW]
    speed_change = acceleration_sigma * dt
    d.variance += (d.speed_variance + (speed_change / 2) ** 2) * dt * dt
    d.speed_variance += speed_change**2
    d.yaw_variance += (YAW_PER_SPEED_CHANGE * speed_change) ** 2
