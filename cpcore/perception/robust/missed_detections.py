"""Negative evidence: which tracks each agent detects, and how clearly it could see the others."""

import math
from collections.abc import Sequence

import numpy as np

from cpcore.datatypes.detections import (
    OBSERVATION,
    Detections,
    Observations,
    Track,
    Tracks,
    compute_point_variance,
)
from cpcore.datatypes.layouts import get_agent_end, join_rows, read_header, read_sensor
from cpcore.datatypes.report import Report
from cpcore.perception.field_of_view.box_visibility import WORKSPACE_WIDTH, update_visible_fractions
from cpcore.perception.tracking.assignment import (
    build_spatial_index,
    find_neighbors,
    is_overlapping,
)
from cpcore.utils.jit import kernel, shared
from cpcore.utils.validation import FloatArray

# A miss is no evidence up to the first visible fraction of an outline, and full evidence from the
# second.
MIN_VISIBLE_FRACTION = 0.5
CLEAR_VISIBLE_FRACTION = 0.8
SHADOW_MARGIN = 0.7  # Standard deviations by which each side of a box is enlarged.
RANGE_MARGIN = 8.0  # m by which the centre of a box that is in range may lie beyond the range
UNKNOWN_RANGE = 200.0  # m, for an agent that lists no sensors
OUT_OF_RANGE = 1e9  # m, the x of a box that occludes nothing


def observe_tracks(
    reports: Sequence[Report],
    poses: FloatArray,
    covariances: FloatArray,
    tracks: Tracks,
    detections: Detections,
    labels: np.ndarray,
    obstacles: FloatArray,
    time: float,
    miss_rate: float,
) -> Observations:
    """Return the observations of `tracks`, whose boxes are at `time`, sorted by agent.

    Each agent looks from its row of `poses`, at the time of its report. `labels` gives each
    detection's row of `tracks`. A track with negative `log_odds` occludes only for the agents that
    detect it.
    """
    packed = join_rows([report.packed for report in reports])
    offsets = np.array([report.time - time for report in reports], dtype=float)
    arguments = poses, covariances, tracks, detections, labels, obstacles, miss_rate
    return _observe_tracks(packed, offsets, *arguments)


@kernel
def _observe_tracks(
    packed: FloatArray,
    time_offsets: FloatArray,
    poses: FloatArray,
    covariances: FloatArray,
    tracks: Tracks,
    detections: Detections,
    labels: np.ndarray,
    obstacles: FloatArray,
    miss_rate: float,
) -> Observations:
    size, observations = len(tracks), np.empty(8 * len(tracks), OBSERVATION)
    index, near = build_spatial_index(tracks), np.empty(size, np.int64)
    targets, occluders = np.empty((size, 6)), np.empty((size, 6))
    fractions, sigmas = np.empty(size), np.empty(size)
    workspace = np.empty((size + len(obstacles) + 3, WORKSPACE_WIDTH))
    detection_rows = np.empty(size, np.int64)  # Of the current agent, by track.
    for row in range(size):
        detection_rows[row] = -1
    count = end = header_row = 0
    for agent in range(len(poses)):
        header, x, y = read_header(packed, header_row), poses[agent, 0], poses[agent, 1]
        sensor_rows = range(header_row + 1, header_row + 1 + header.sensor_count)
        header_row, start = get_agent_end(packed, header_row), end
        max_range = 0.0 if header.sensor_count else UNKNOWN_RANGE
        for row in sensor_rows:
            sensor = read_sensor(packed, row)
            max_range = max(max_range, sensor.range + math.hypot(sensor.forward, sensor.left))

        # List the tracks in range, and those that the agent detects beyond it.
        radius, body, own = max_range + RANGE_MARGIN, -1, -1
        near_count = find_neighbors(index, tracks, x, y, radius, near)
        while end < len(detections) and detections[end].agent == agent:
            row = labels[end]
            dx, dy = tracks[row].x - x, tracks[row].y - y
            if dx * dx + dy * dy > radius * radius and detection_rows[row] < 0:
                near[near_count] = row
                near_count += 1
            detection_rows[row], body = end, row if detections[end].body else body
            end += 1
        for n in range(near_count):
            track, is_detected = tracks[near[n]], detection_rows[near[n]] >= 0
            pose_variance = compute_point_variance(covariances[agent], track.x - x, track.y - y)
            fractions[n], sigmas[n] = 0.0, math.sqrt(track.variance + pose_variance)
            _write_box(targets[n], track, time_offsets[agent], SHADOW_MARGIN * sigmas[n])
            _write_box(occluders[n], track, time_offsets[agent], SHADOW_MARGIN * sigmas[n])
            if track.log_odds < 0 and not is_detected:
                occluders[n, 0] = OUT_OF_RANGE
            # Without a size in its report, the agent is the track that covers its position.
            if near[n] == body or (body < 0 and not is_detected and _contains_point(track, x, y)):
                own = n
        for row in sensor_rows:
            update_visible_fractions(
                fractions, (x, y, poses[agent, 2]), read_sensor(packed, row), targets[:near_count],
                occluders[:near_count], obstacles, own, workspace,
            )  # fmt: skip

        if count + near_count > len(observations):
            filled, observations = observations, np.empty(2 * len(observations), OBSERVATION)
            for n in range(count):
                observations[n] = filled[n]
        for n in range(near_count):
            if n == own:
                continue
            track, o = tracks[near[n]], observations[count]
            o.agent, o.track, o.detection = agent, near[n], detection_rows[near[n]]
            o.visible_fraction = fractions[n] if header.sensor_count else np.nan
            o.range = math.sqrt((track.x - x) ** 2 + (track.y - y) ** 2)
            o.relative_range = o.range / max_range
            excess = max(fractions[n] - MIN_VISIBLE_FRACTION, 0.0) * header.is_complete
            o.visibility = min(excess / (CLEAR_VISIBLE_FRACTION - MIN_VISIBLE_FRACTION), 1.0)
            if o.visibility > 0 and o.detection < 0 and track.detection_count:
                # The agent may have detected this object, with an error that prevented the match.
                for i in range(start, end):
                    if is_overlapping(tracks[labels[i]], track, 2 * sigmas[n]):
                        o.visibility = 0.0
            o.detection_probability = o.visibility * (1 - miss_rate)
            count += 1
        for i in range(start, end):
            detection_rows[labels[i]] = -1
    return observations[:count]


@shared
def _write_box(box: FloatArray, track: Track, dt: float, margin: float) -> None:
    """Write the box and the height of `track`, `dt` seconds later and enlarged by `margin` (m)."""
    box[0], box[1], box[2] = track.x + dt * track.vx, track.y + dt * track.vy, track.yaw
    box[3], box[4] = track.length + 2 * margin, track.width + 2 * margin
    box[5] = track.height if track.height > 0 else math.inf


@shared
def _contains_point(track: Track, x: float, y: float) -> bool:
    cos, sin, dx, dy = math.cos(track.yaw), math.sin(track.yaw), x - track.x, y - track.y
    along, across = cos * dx + sin * dy, cos * dy - sin * dx
    return abs(along) < track.length / 2 and abs(across) < track.width / 2
