"""Fusion and tracking of boxes, against a Stone Soup tracker on the same detections.

The peer is Stone Soup's global nearest neighbour tracker: a constant-velocity Kalman filter, a k-d
tree to gate detections, and optimal assignment. Each agent's detections update it in turn. Its
settings were tuned for HOTA on V2V4Real's training split. Only its tracking calls are timed, not
the conversions to and from its types, whereas our time covers `fuse` and reading `objects`.
"""

import time
from collections import defaultdict
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import xarray as xr
from stonesoup.dataassociator.neighbour import GNNWith2DAssignment
from stonesoup.dataassociator.tree import DetectionKDTreeMixIn
from stonesoup.hypothesiser.distance import DistanceHypothesiser
from stonesoup.initiator.simple import SimpleMeasurementInitiator
from stonesoup.measures import Mahalanobis
from stonesoup.models.measurement.linear import LinearGaussian
from stonesoup.models.transition.linear import (
    CombinedLinearGaussianTransitionModel,
    ConstantVelocity,
)
from stonesoup.predictor.kalman import KalmanPredictor
from stonesoup.types.detection import Detection
from stonesoup.types.state import GaussianState
from stonesoup.updater.kalman import KalmanUpdater

import cpcore as cp
from experiments.v2v4real_data import build_reports, fuse_sequence, load_split
from experiments.v2v4real_scoring import score_library_metrics

EPOCH = datetime(2000, 1, 1)
SCORE_NAMES = "hota", "mota", "ap_50"


class PeerSettings(NamedTuple):
    min_score: float = 0.35
    position_sigma: float = 0.6  # m
    acceleration_density: float = 10.0  # m²/s³
    gate: float = 4.0  # Mahalanobis distance
    min_hits: int = 2  # Detections before a track is listed.
    timeout: float = 0.35  # s without a detection, after which a track is deleted


class GatedAssociator(DetectionKDTreeMixIn, GNNWith2DAssignment):
    """Optimal assignment among each track's nearest detections."""


def run_peer(frames, settings=None):
    """Return the peer's `ObjectList` for each list of reports, and the seconds that it took."""
    settings = settings or PeerSettings()
    motion = [ConstantVelocity(settings.acceleration_density)] * 2
    predictor = KalmanPredictor(CombinedLinearGaussianTransitionModel(motion))
    model = LinearGaussian(4, (0, 2), settings.position_sigma**2 * np.eye(2))
    updater = KalmanUpdater(model)
    hypothesiser = DistanceHypothesiser(predictor, updater, Mahalanobis(), settings.gate)
    associator = GatedAssociator(
        hypothesiser, predictor, updater, number_of_neighbours=3, max_distance=6.0
    )
    prior = GaussianState(np.zeros((4, 1)), np.diag([0, 15.0**2, 0, 15.0**2]))
    initiator = SimpleMeasurementInitiator(prior, model)

    tracks, histories, ids, outputs, seconds = set(), defaultdict(list), {}, [], 0.0
    for reports in frames:
        now = EPOCH + timedelta(seconds=reports[0].time)
        batches = [_convert_report(report, now, model, settings.min_score) for report in reports]
        start_time = time.process_time()
        for detections in filter(None, batches):
            unassigned = set(detections)
            for track, hypothesis in associator.associate(tracks, detections, now).items():
                if hypothesis:
                    track.append(updater.update(hypothesis))
                    unassigned.remove(hypothesis.measurement)
                    histories[track].append(hypothesis.measurement.metadata["box"])
            for track in initiator.initiate(unassigned, now):
                tracks.add(track)
                histories[track].append(track.metadata["box"])
        tracks = {t for t in tracks if (now - t.timestamp).total_seconds() < settings.timeout}
        seconds += time.process_time() - start_time
        listed = [
            t for t in tracks if t.timestamp == now and len(histories[t]) >= settings.min_hits
        ]
        boxes = [_compute_box(track, histories[track]) for track in listed]
        outputs.append(cp.ObjectList(boxes, ids=[ids.setdefault(t, len(ids)) for t in listed]))
    return outputs, seconds


def _convert_report(report, timestamp, model, min_score):
    boxes = report.objects
    if report.object_scores is not None:
        boxes = boxes[report.object_scores >= min_score]
    if report.size is not None:
        boxes = [*boxes, np.array([*report.pose, *report.size])]
    return {
        Detection(box[:2], timestamp=timestamp, measurement_model=model, metadata={"box": box})
        for box in boxes
    }


def _compute_box(track, history):
    """Return the filter's position, with the mean heading and size of the recent detections."""
    yaw = np.angle(sum(np.exp(2j * box[2]) for box in history[-4:])) / 2
    size = np.mean([box[3:] for box in history[-20:]], axis=0)
    return [track.state_vector[0, 0], track.state_vector[2, 0], yaw, *size]


def simulate_sequence(frame_count):
    """Return two agents' reports in the realistic world, and the road users within their range."""
    settings = cp.Settings.realistic()
    steps = list(cp.play(cp.roundabout(), 100.0, frames=frame_count, agents=2, settings=settings))
    ids, labels = {}, []
    for step in steps:
        offsets = [step.frame.boxes[:, :2] - report.pose[:2] for report in step.reports]
        is_near = np.linalg.norm(offsets, axis=2).min(axis=0) < settings.sensor_range
        actors = np.array([ids.setdefault(actor, len(ids)) for actor in step.frame.actors])
        labels.append(cp.ObjectList(step.frame.boxes[is_near], ids=actors[is_near]))
    return [step.reports for step in steps], labels


def compare_trackers(data=None, frame_count=300, split="test"):
    """Return the processor seconds per frame, HOTA, MOTA and AP of both trackers.

    `data` is a clone of DMSTrack, of which the whole `split` is used. Without it, `frame_count`
    frames are simulated. The attribute `source` says which.
    """
    if data is None:
        sequences, source = [simulate_sequence(frame_count)], "simulated detections"
    else:
        sequences = [(build_reports(each), each.labels) for each in load_split(data, split)]
        source = f"V2V4Real's {split} split"
    first_frames = sequences[0][0][:5]
    fuse_sequence(first_frames, "robust"), run_peer(first_frames)  # Compile and import.

    outputs, seconds = ([], []), np.zeros(2)
    for (
        frames,
        _,
    ) in sequences:  # The trackers alternate, so that both run under the same system load.
        start_time = time.process_time()
        outputs[0].append(fuse_sequence(frames, "robust"))
        seconds[0] += time.process_time() - start_time
        objects, duration = run_peer(frames)
        outputs[1].append(objects)
        seconds[1] += duration
    labels = [each for _, each in sequences]
    scores = [score_library_metrics(each, labels) for each in outputs]
    columns = {name: [each[name] for each in scores] for name in SCORE_NAMES}
    columns["seconds"] = seconds / sum(map(len, labels))
    return xr.Dataset(
        {name: ("tracker", values) for name, values in columns.items()},
        {"tracker": ["cpcore", "Stone Soup"]},
        {"source": source},
    )
