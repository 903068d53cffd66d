"""Learn each agent's clutter rate, and the detection probability by range, online."""

import math

import numpy as np

from cpcore.datatypes.detections import (
    LINK_SLOTS,
    MISS_COUNT,
    SERIAL,
    Agents,
    Detections,
    Observations,
    Tracks,
)
from cpcore.utils.jit import kernel
from cpcore.utils.validation import FloatArray

# The statistics of all agents: detections per clear view in each range bin, and clutter per report.
RANGE_BIN_COUNT = CLUTTER = 4
RATE_STATISTICS_SHAPE = RANGE_BIN_COUNT + 1, 2
EVENTS, TRIALS = range(2)

# The log odds of a detection are linear in its score's. Fitted on V2V4Real's training split.
SCORE_INTERCEPT = -0.35
SCORE_SLOPE = 2.7
SCORE_LIMITS = 0.05, 0.95
# Buses and trucks get low scores, so a box gains log odds for each metre beyond a car's length.
# Also fitted.
MAX_CAR_LENGTH = 5.5  # m
LENGTH_SLOPE = 0.5  # 1/m
MAX_LENGTH_LOG_ODDS = 4.0
# Without a score they are log(BIRTH_RATE / clutter rate), and rise as the track is detected again.
BIRTH_RATE = 0.1  # Real objects per report that no agent has detected before.
MAX_NEW_LOG_ODDS = 3.0  # Less than one clear miss, which therefore refutes a new track.
RECURRENCE_LOG_ODDS = 1.0  # Per earlier update of the track, and twice per other agent.
MAX_RECURRENCE_LOG_ODDS = 3.0  # Per agent, since clutter persists too.
MAX_CLUTTER_HITS = 3  # A track that ends after so few updates counts as clutter.
CLUTTER_PRIOR_COUNT = 3.0  # The weight, in reports, of all agents' rate in the estimate for one.
MISS_PRIOR_COUNT = 20.0  # The weight, in observations, of `Method.miss_rate`.
CONFIRMED_LOG_ODDS = 1.0


@kernel
def set_detection_log_odds(detections: Detections, agents: Agents, statistics: FloatArray) -> None:
    """Set the log odds that each detection is real, from its score or its agent's clutter rate."""
    mean_rate = statistics[CLUTTER, EVENTS] / (statistics[CLUTTER, TRIALS] + 1)
    for i in range(len(detections)):
        d, agent = detections[i], agents[detections[i].agent]
        if d.body:
            log_odds = MAX_NEW_LOG_ODDS
        elif math.isnan(d.score):
            rate = agent.clutter_count + CLUTTER_PRIOR_COUNT * mean_rate
            rate /= agent.report_count + CLUTTER_PRIOR_COUNT
            log_odds = min(math.log(BIRTH_RATE / (rate + 1e-9)), MAX_NEW_LOG_ODDS)
        else:
            score = min(max(d.score, SCORE_LIMITS[0]), SCORE_LIMITS[1])
            log_odds = SCORE_INTERCEPT + SCORE_SLOPE * math.log(score / (1 - score))
            log_odds += min(LENGTH_SLOPE * max(d.length - MAX_CAR_LENGTH, 0.0), MAX_LENGTH_LOG_ODDS)
        d.detection_log_odds = min(log_odds, agent.occupied_log_odds)


@kernel
def update_detection_rates(
    observations: Observations,
    detections: Detections,
    tracks: Tracks,
    agents: Agents,
    statistics: FloatArray,
    miss_rate: float,
) -> None:
    """Apply the learned rates to `observations` and `detections`, then learn from this step."""
    probabilities = np.empty(RANGE_BIN_COUNT)
    for k in range(RANGE_BIN_COUNT):
        hits = statistics[k, EVENTS] + MISS_PRIOR_COUNT * (1 - miss_rate)
        probabilities[k] = hits / (statistics[k, TRIALS] + MISS_PRIOR_COUNT)
    for n in range(len(observations)):
        o = observations[n]
        track, agent = tracks[o.track], agents[o.agent]
        link = track.links[int(agent.serial) % LINK_SLOTS]
        has_link, is_new = link[SERIAL] == agent.serial, agent.time > agent.previous_time
        is_detected = o.detection >= 0
        range_bin = min(int(o.relative_range * RANGE_BIN_COUNT), RANGE_BIN_COUNT - 1)
        # Only the tracks that another agent confirms give an unbiased detection probability.
        if is_new and track.detection_count > is_detected and track.log_odds > CONFIRMED_LOG_ODDS:
            statistics[range_bin, EVENTS] += o.visibility * is_detected
            statistics[range_bin, TRIALS] += o.visibility
        if has_link and agent.is_complete and math.isnan(o.visible_fraction):
            # Without sensors, a miss counts only if no other agent detects the track either.
            o.visibility = not track.detection_count
        o.detection_probability = o.visibility * probabilities[range_bin]

        if is_detected and math.isnan(detections[o.detection].score):
            d, agent_count = detections[o.detection], track.detection_count
            earlier_count = track.hit_count + track.is_new - 1
            gain = RECURRENCE_LOG_ODDS * (earlier_count + 2 * (agent_count - 1))
            d.detection_log_odds += min(gain, MAX_RECURRENCE_LOG_ODDS * agent_count)
            d.detection_log_odds = min(d.detection_log_odds, agent.occupied_log_odds)
        elif not is_detected and has_link and is_new and agent.is_complete:
            is_lost = link[MISS_COUNT] == 0 and not track.detection_count
            if is_lost and track.hit_count <= MAX_CLUTTER_HITS:
                agent.clutter_count += 1
                statistics[CLUTTER, EVENTS] += 1
            link[MISS_COUNT] += 1
    for a in range(len(agents)):
        if agents[a].time > agents[a].previous_time:
            agents[a].report_count += 1
            statistics[CLUTTER, TRIALS] += 1
