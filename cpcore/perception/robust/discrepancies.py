"""Accumulate the disagreements between agents, and test each agent's against the fleet's.

A discrepancy is one agent's disagreement about one track in one report, and a run is a sequence of
them. Every detector has false positives and misses, and both persist. So the frequency and the
persistence of runs are estimated from the other agents, and only an improbably long run is a fault.
"""

import math

import numpy as np

from cpcore.datatypes.detections import LINK_SLOTS, SERIAL, Detections, Observations, Tracks
from cpcore.utils.jit import shared
from cpcore.utils.validation import FloatArray

# The kinds of discrepancy. Near objects are missed least often, so they also have their own test.
INVENTED, OMITTED, OMITTED_NEAR, OUTSIDE_FOV = range(4)
KIND_COUNT = 4
MAX_NEAR_RANGE = 0.4  # As a fraction of the sensors' range.
MIN_CLAIMED_SCORE = 0.5  # A detection with a lower score does not claim that the object exists.
MAX_RUN_COUNT = 8  # Per agent and kind; the shortest is dropped first.

MIN_REFUTING_VISIBILITY = 1.5  # Summed over the agents that miss an object: two at least.
MIN_OMISSION_VISIBILITY = 0.05
MIN_REAL_SPEED, MIN_REAL_AGE = 1.0, 1.0  # m/s, s; false positives rarely move for this long
MIN_OMISSION_LENGTH = 3.0  # Reports, however reliable the other detectors are.
MAX_TIME_DIFFERENCE = 0.15  # s within which two reports count as simultaneous

# The probability of such a run in a report of a fault-free agent, below which it is a fault.
SIGNIFICANCE_LEVEL = 0.002
STATISTICS_TIME = 20.0  # s in which the counts of past discrepancies decay to 1/e
# The priors count as this many reports, and as this many discrepancies for the persistence.
PRIOR_REPORT_COUNT, PRIOR_DISCREPANCY_COUNT = 5.0, 2.0
PRIOR_RATE = 0.001  # Runs per report of a detector without scores; misses follow `miss_rate`.
PRIOR_OBJECT_COUNT = 3.0  # In clear view and confirmed by others, per report.
PRIOR_PERSISTENCE = 0.3  # The probability that a run continues.
MAX_PERSISTENCE = 0.98
# The errors of a learned detector, which has scores, persist. These lower bounds for each kind
# apply to it, and also if fewer than two other agents give statistics. They were set on
# V2V4Real's training split and in the realistic world.
MIN_RATES = 0.004, 0.02, 0.002, 0.03
MIN_PERSISTENCES = 0.75, 0.92, 0.8, 0.9
MAX_RARE_RUN_COUNT = 3.0  # More runs of one agent are a property of its detector.
# A run stays on record with up to this many reports more than the test needs. Each report that
# other agents confirm removes the first number from it, and any other report the second.
MAX_SURPLUS = 20.0
CLEARING_RATES = 0.5, 0.125

DISCREPANCY_HISTORY = np.dtype(
    [
        ("time", np.float64),  # s, of the latest report
        ("report_count", np.float64),
        ("counts", np.float64, (KIND_COUNT, 3)),  # First, second and later discrepancies of runs.
        ("run_ids", np.int64, (KIND_COUNT, MAX_RUN_COUNT)),  # Track ids.
        ("run_lengths", np.float64, (KIND_COUNT, MAX_RUN_COUNT)),  # 0 marks a free slot.
        ("evidence", np.float64, KIND_COUNT),  # The length of the run on record.
        ("positions", np.float64, (KIND_COUNT, 2)),  # Of its latest discrepancy.
        ("is_significant", np.int64, KIND_COUNT),
    ],
    align=True,
)


@shared
def update_discrepancies(
    histories: np.ndarray,
    times: FloatArray,
    is_excluded: np.ndarray,
    detections: Detections,
    labels: np.ndarray,
    tracks: Tracks,
    observations: Observations,
    miss_rate: float,
) -> None:
    """Add each agent's report of `times` to its DISCREPANCY_HISTORY, and set `is_significant`.

    `labels` gives each detection's row of `tracks`. The detections and misses of an agent with
    `is_excluded` do not count against other agents.
    """
    # Per track: the number of agents that detect it, the time of their latest report, and the
    # summed visibility of those that miss it. An agent's own box counts twice.
    support, refutation = np.zeros(len(tracks)), np.zeros(len(tracks))
    latest_times = np.zeros(len(tracks))
    for j in range(len(tracks)):
        latest_times[j] = tracks[j].time
    for i in range(len(detections)):
        if detections[i].body and not is_excluded[detections[i].agent]:
            support[labels[i]] += 2
    for o in observations:
        if o.detection >= 0 and not is_excluded[o.agent]:
            support[o.track] += 1
            latest_times[o.track] = max(latest_times[o.track], times[o.agent])
    # A miss is no evidence before the track's first detection, and weak evidence long after its
    # latest one, since the object may have left in between.
    miss_weights = np.zeros(len(observations))
    for n in range(len(observations)):
        o, time = observations[n], times[observations[n].agent]
        if o.detection < 0 and time > tracks[o.track].first_time - MAX_TIME_DIFFERENCE:
            lag = max(time - latest_times[o.track], MAX_TIME_DIFFERENCE)
            miss_weights[n] = (o.visibility > MIN_OMISSION_VISIBILITY) * MAX_TIME_DIFFERENCE / lag
            if lag == MAX_TIME_DIFFERENCE and not is_excluded[o.agent]:
                refutation[o.track] += o.visibility

    # Per run of the current agent: 0 if resolved, 1 if unresolved, and more if extended.
    end, is_kept = 0, np.zeros((KIND_COUNT, MAX_RUN_COUNT))
    for agent in range(len(histories)):
        history, start, is_confirmed, has_view = histories[agent], end, False, False
        while end < len(observations) and observations[end].agent == agent:
            has_view, end = has_view | (observations[end].visible_fraction > 0), end + 1
        if times[agent] <= history.time:
            continue
        decay = math.exp(min(history.time - times[agent], 0.0) / STATISTICS_TIME)
        history.time, history.report_count = times[agent], decay * history.report_count + has_view
        for kind in range(KIND_COUNT):
            for k in range(3):
                history.counts[kind, k] *= decay
        for n in range(start, end):
            o, track = observations[n], tracks[observations[n].track]
            others = support[o.track] - (o.detection >= 0 and not is_excluded[agent])
            source_count = 0  # The agents that have ever detected it.
            for slot in range(LINK_SLOTS):
                source_count += track.links[slot, SERIAL] > 0
            if o.detection < 0:
                is_moving = math.hypot(track.vx, track.vy) > MIN_REAL_SPEED
                is_moving &= times[agent] - track.first_time > MIN_REAL_AGE
                # One agent against one is decided by the history of the track.
                is_real = (
                    others > 0 and refutation[o.track] <= 1 and (source_count > 1 or is_moving)
                )
                # False positives with low scores persist and move too.
                is_real &= math.isnan(track.score) or track.log_odds > 0
                weight = miss_weights[n] * (others > 1 or is_real)
                _extend_run(history, is_kept, OMITTED, track, weight)
                is_near = o.relative_range < MAX_NEAR_RANGE
                _extend_run(history, is_kept, OMITTED_NEAR, track, weight * is_near)
            elif others:
                is_confirmed = True
            else:
                weight = 0.0 if detections[o.detection].score < MIN_CLAIMED_SCORE else 1.0
                is_refuted = refutation[o.track] >= MIN_REFUTING_VISIBILITY and source_count < 2
                _extend_run(history, is_kept, INVENTED, track, weight * is_refuted)
                is_hidden = o.visible_fraction == 0
                _extend_run(history, is_kept, OUTSIDE_FOV, track, weight * is_hidden)
        for kind in range(KIND_COUNT):
            evidence = history.evidence[kind] - CLEARING_RATES[0 if is_confirmed else 1]
            for k in range(MAX_RUN_COUNT):
                if not is_kept[kind, k]:
                    history.run_lengths[kind, k] = 0.0
                elif is_kept[kind, k] > 1:
                    evidence = max(evidence, history.run_lengths[kind, k])
                is_kept[kind, k] = 0.0
            history.evidence[kind] = max(evidence, 0.0)
    _test_runs(histories, is_excluded, detections, miss_rate)


@shared
def _extend_run(
    history: np.record, is_kept: FloatArray, kind: int, track: np.record, weight: float
) -> None:
    """Keep the run of `track`, which is still unresolved, and extend it by `weight`."""
    slot, lengths = 0, history.run_lengths[kind]
    for k in range(MAX_RUN_COUNT):
        if lengths[k] and history.run_ids[kind, k] == track.id:
            slot = k
            break
        if lengths[k] < lengths[slot]:
            slot = k
    else:
        if not weight:
            return
        history.run_ids[kind, slot], lengths[slot] = track.id, 0.0
    is_kept[kind, slot] = 1 + weight
    if weight:
        history.counts[kind, min(int(lengths[slot]), 2)] += weight
        lengths[slot] += weight
        if lengths[slot] >= history.evidence[kind] - MAX_SURPLUS * history.is_significant[kind]:
            history.positions[kind, 0], history.positions[kind, 1] = track.x, track.y


@shared
def _test_runs(
    histories: np.ndarray, is_excluded: np.ndarray, detections: Detections, miss_rate: float
) -> None:
    """Compare each run on record with a geometric distribution fitted to the other agents."""
    has_scores = False
    for d in detections:
        has_scores |= not math.isnan(d.score)
    for kind in range(KIND_COUNT):
        is_omission = kind in (OMITTED, OMITTED_NEAR)
        prior = max(PRIOR_RATE, is_omission * PRIOR_OBJECT_COUNT * miss_rate)
        observers = reports = firsts = seconds = laters = 0.0
        for agent in range(len(histories)):
            if not is_excluded[agent]:
                counts = histories[agent].counts[kind]
                reports += histories[agent].report_count
                observers += histories[agent].report_count > 0
                firsts, seconds, laters = (
                    firsts + counts[0],
                    seconds + counts[1],
                    laters + counts[2],
                )
        for agent in range(len(histories)):
            history, own = histories[agent], 0.0 if is_excluded[agent] else 1.0
            counts = history.counts[kind]
            report_count = reports - own * history.report_count + PRIOR_REPORT_COUNT
            first_rate = (firsts - own * counts[0] + PRIOR_REPORT_COUNT * prior) / report_count
            second_count, later_count = seconds - own * counts[1], laters - own * counts[2]
            second_rate = second_count + PRIOR_REPORT_COUNT * PRIOR_PERSISTENCE * first_rate
            second_rate /= report_count
            persistence = later_count + PRIOR_DISCREPANCY_COUNT * PRIOR_PERSISTENCE
            persistence /= second_count + later_count + PRIOR_DISCREPANCY_COUNT
            persistence = min(persistence, MAX_PERSISTENCE)
            has_peers = observers - own * (history.report_count > 0) >= 2
            is_rare = kind == OUTSIDE_FOV and counts[0] <= MAX_RARE_RUN_COUNT
            if has_scores or not (has_peers or is_rare or kind == INVENTED):
                first_rate = max(first_rate, MIN_RATES[kind])
                second_rate = max(second_rate, MIN_RATES[kind])
                persistence = max(persistence, MIN_PERSISTENCES[kind])
            # A report has second_rate * persistence**(n - 2) / (1 - persistence) runs of n or more.
            tail = SIGNIFICANCE_LEVEL * (1 - persistence) / second_rate
            min_length = 2 + max(math.log(tail) / math.log(persistence), 0.0)
            if first_rate < SIGNIFICANCE_LEVEL:
                min_length = 1.0
            min_length = max(min_length, is_omission * MIN_OMISSION_LENGTH)
            history.evidence[kind] = min(history.evidence[kind], min_length + MAX_SURPLUS)
            history.is_significant[kind] = history.evidence[kind] >= min_length
