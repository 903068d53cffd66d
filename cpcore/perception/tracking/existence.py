"""The probability that a track is a real object, in log odds.

A detector repeats its errors, so consecutive frames are not independent evidence. The log odds of
a detected track therefore do not accumulate. They are the sum of a moving average over its best
detection, a bounded bonus for confirmation, a term for its range, and one term for each other agent
that detects or misses it. Those of an undetected track decay, and fall with each new miss.
"""

import math

import numpy as np

from cpcore.datatypes.detections import Agents, Detections, Observations, Tracks
from cpcore.utils.jit import kernel, shared
from cpcore.utils.validation import FloatArray

DELETION_LOG_ODDS = -8.0
BODY_LOG_ODDS = 12.0  # An agent that sends a report exists.
MAX_COASTING_LOG_ODDS = 5.0  # One clear miss does not refute a confirmed track, but two do.
DECAY_RATE = 3.0  # Of an undetected track's positive log odds, per `Method.memory`.
OUTDATED_MISS_TIME = 0.3  # s by which a miss precedes a detection for it to count 1/e
LATER_MISS_TIME = 0.09  # s by which a miss must follow a detection to show that the object left
# The rest is fitted on V2V4Real's training split.
AVERAGE_GAIN = 0.2  # Of the moving average.
CURRENT_WEIGHT = 0.15  # Of the current detection against that average.
CONFIRMATION_LOG_ODDS = 1.5  # The limit of the bonus for repeated detections,
CONFIRMATION_HITS = 3.0  # and the number of them at which 1/e of it remains to be gained.
SUPPORT_WEIGHT = 0.2  # Each further agent adds this fraction of its detection's log odds,
SUPPORT_OFFSET = 5.0  # increased by this.
SCORED_MISS_WEIGHT = 0.3  # Whatever makes one agent miss an object also lowers another's score.
# At equal scores, a distant detection is false more often. See `_compute_range_log_odds`.
RANGE_SLOPE = 2.7
NEUTRAL_RANGE = 30.0  # m, at which the term is 0
RANGE_OFFSET = 5.0  # m
MAX_FITTED_RANGE = 80.0  # m, beyond which the term is constant
FULL_GAIN_SCORE = 0.5  # A lower score gains less from a short range, where it is unusual.


@kernel
def update_existence(
    tracks: Tracks,
    detections: Detections,
    labels: np.ndarray,
    observations: Observations,
    agents: Agents,
    weights: FloatArray,
    elapsed: float,
) -> None:
    """Update `log_odds` with the evidence of each agent, scaled by its entry of `weights`.

    `elapsed` is the time since the previous step, as a fraction of `Method.memory`.
    """
    decay = math.exp(-DECAY_RATE * elapsed)
    best, support = np.empty(len(tracks)), np.empty(len(tracks))
    min_ranges = np.empty(len(tracks))  # Over the detecting agents that list sensors.
    for row in range(len(tracks)):
        best[row], support[row], min_ranges[row] = -np.inf, 0.0, np.inf
    for n in range(len(observations)):
        observation = observations[n]
        if observation.detection >= 0 and not math.isnan(observation.visible_fraction):
            min_ranges[observation.track] = min(min_ranges[observation.track], observation.range)
    for i in range(len(detections)):
        d, row = detections[i], labels[i]
        value = min(d.detection_log_odds, weights[d.agent] * d.detection_log_odds)
        if value > best[row]:
            tracks[row].score = d.score
        best[row], value = max(best[row], value), min(best[row], value)
        support[row] += SUPPORT_WEIGHT * max(value + SUPPORT_OFFSET, 0.0)

    for row in range(len(tracks)):
        track = tracks[row]
        if not track.detection_count:
            capped = min(track.log_odds, MAX_COASTING_LOG_ODDS)
            track.log_odds = min(capped, decay * capped)
            continue
        if track.is_new:
            track.hit_count += 1
            gain = max(1 / track.hit_count, AVERAGE_GAIN)
            track.detection_log_odds += gain * (best[row] - track.detection_log_odds)
        if track.time > track.miss_time - LATER_MISS_TIME:
            track.miss_log_odds = 0.0
        track.log_odds = (
            track.detection_log_odds
            + CURRENT_WEIGHT * (best[row] - track.detection_log_odds)
            + CONFIRMATION_LOG_ODDS * (1 - math.exp((1 - track.hit_count) / CONFIRMATION_HITS))
            + _compute_range_log_odds(min_ranges[row], track.score)
            + support[row]
        )
        if track.body:
            track.log_odds = BODY_LOG_ODDS

    for n in range(len(observations)):
        observation = observations[n]
        track, agent = tracks[observation.track], agents[observation.agent]
        if observation.detection >= 0 or observation.visibility == 0:
            continue
        miss_probability = 1 - observation.detection_probability / observation.visibility
        evidence = max(math.log(miss_probability + 1e-9), agent.free_log_odds)
        evidence *= observation.visibility * weights[observation.agent]
        is_new, lead = agent.time > agent.previous_time, agent.time - track.time
        recency = math.exp(-((min(lead, 0.0) / OUTDATED_MISS_TIME) ** 2))
        if not track.detection_count:
            track.log_odds += is_new * evidence * recency
        elif lead > LATER_MISS_TIME:  # The detection is late: it may be followed by many misses.
            track.miss_log_odds += is_new * evidence
            track.miss_time = max(track.miss_time, agent.time)
        elif not track.body:
            weight = 1.0 if math.isnan(track.score) else SCORED_MISS_WEIGHT
            track.log_odds += weight * evidence * recency

    for row in range(len(tracks)):
        track = tracks[row]
        if track.detection_count:
            if track.miss_log_odds < 0:
                track.log_odds = min(track.log_odds, MAX_COASTING_LOG_ODDS) + track.miss_log_odds
            # A refuted track that is still reported stays, so that it keeps its id and its misses.
            track.log_odds = max(track.log_odds, DELETION_LOG_ODDS)


@shared
def _compute_range_log_odds(distance: float, score: float) -> float:
    """Return a term that is linear in the log of `distance` (m), or 0 if an argument is unknown."""
    if distance == np.inf or math.isnan(score):
        return 0.0
    ratio = (NEUTRAL_RANGE + RANGE_OFFSET) / (min(distance, MAX_FITTED_RANGE) + RANGE_OFFSET)
    weight = min(score / FULL_GAIN_SCORE, 1.0) ** 2 if ratio > 1 else 1.0
    return weight * RANGE_SLOPE * math.log(ratio)
