"""The runs of the V2V4Real notebook. Each function returns scores only, never boxes."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import cpcore as cp
from cpcore.datatypes.method import ROBUST_COMPONENTS
from experiments import v2v4real_scoring as scoring
from experiments.v2v4real_data import (
    DETECTION_DIRECTORY,
    build_reports,
    fuse_sequence,
    load_outputs,
    load_split,
)

PEER_DIRECTORIES = {"Late fusion": "late_fusion", "CoBEVT": "cobevt"}
# Detection: Xu et al., CVPR 2023. Tracking, with AB3DMOT for CoBEVT: Chiu et al., ICRA 2024.
PUBLISHED = pd.DataFrame(
    {
        "Vehicle 0 alone": {"ap_50_frame_order": 39.8, "ap_70_frame_order": 22.0},
        "Late fusion": {"ap_50_frame_order": 55.0, "ap_70_frame_order": 26.7},
        "CoBEVT": {
            "ap_50_frame_order": 66.5,
            "ap_70_frame_order": 36.0,
            "amota_dmstrack": 37.16,
            "samota_dmstrack": 84.54,
            "best_mota_dmstrack": 84.14,
        },
        "DMSTrack": {
            "amota_dmstrack": 43.52,
            "samota_dmstrack": 91.50,
            "best_mota_dmstrack": 88.32,
        },
    }
).T
GRID_MIN_SCORE = 0.3  # Methods without existence probabilities draw the boxes from this score up.
GRID_SCORE_CANDIDATES = 0.2, 0.25, 0.3, 0.35, 0.4
POSITION_NOISE = 0.0, 0.5, 1.0, 2.0  # m per axis
YAW_NOISE_PER_METRE = np.radians(1.0)
CALIBRATION_BIN_COUNT = 10


class Benchmark:
    """The test split, with the optional poses of vehicle 1."""

    def __init__(self, root: str | Path, poses: str | Path | None = None) -> None:
        self.root = Path(root).expanduser()
        self.sequences = load_split(root, "test", poses)
        self.labels = [sequence.labels for sequence in self.sequences]
        self._label_cells = [
            scoring.find_box_cells(frame.boxes) for frames in self.labels for frame in frames
        ]

    def score_peers(self) -> xr.Dataset:
        """Score the detections of vehicle 0 and the peers' fused detections."""
        outputs = {"Vehicle 0 alone": [sequence.detections[0] for sequence in self.sequences]}
        for name, directory in PEER_DIRECTORIES.items():
            path = self.root / DETECTION_DIRECTORY / f"{directory}_Car_val"
            outputs[name] = load_outputs(path, self.sequences)
        rows = {name: self._score_boxes(each) for name, each in outputs.items()}
        return _build_dataset(rows).assign(sequence_ap_50=self._score_sequences(outputs))

    def score_peer_tracks(self, directory: str | Path) -> xr.Dataset:
        """Score AB3DMOT's tracks, from a subdirectory for each of `PEER_DIRECTORIES`."""
        rows = {}
        for name, subdirectory in PEER_DIRECTORIES.items():
            tracks = load_outputs(Path(directory, subdirectory), self.sequences)
            rows[name] = scoring.score_tracking(tracks, self.labels)
        return _build_dataset(rows)

    def score_methods(self) -> xr.Dataset:
        """Score cpcore's methods on DMSTrack's files alone, with the robust one's calibration."""
        outputs, rows = {}, {}
        for name in "late_fusion", "paper", "robust":
            # The paper's rule ignores scores, so it gets the same threshold as the peers' grids.
            min_score = GRID_MIN_SCORE if name == "paper" else 0.0
            outputs[name], rows[name] = self._score_method(name, min_score=min_score)
        rows["late_fusion"] |= self._score_boxes(outputs["late_fusion"])
        calibration = self._bin_scores([outputs["late_fusion"], outputs["robust"]])
        return _build_dataset(rows).assign(
            calibration | {"sequence_ap_50": self._score_sequences(outputs)}
        )

    def score_variants(self) -> xr.Dataset:
        """Score the robust method with one component removed, or with other inputs."""
        rows = {
            f"without {component}": self._score_method(cp.Method.robust(**{component: False}))[1]
            for component in ROBUST_COMPONENTS
        }
        rows["without scores"] = self._score_method(
            "robust", use_scores=False, min_score=GRID_MIN_SCORE
        )[1]
        rows["with vehicle 0's own box"] = self._score_method("robust", own_boxes=True)[1]
        outputs = [fuse_sequence(build_reports(each), "robust") for each in self.sequences]
        confirmed = [[frame.select(frame.scores > 0.5) for frame in each] for each in outputs]
        rows["only objects above 0.5"] = scoring.score_detection(confirmed, self.labels)
        return _build_dataset(rows)

    def score_with_poses(self) -> xr.Dataset:
        """Score the robust method when it knows vehicle 1's pose and field of view."""
        variants = {"with poses": False, "with poses and both own boxes": True}
        return _build_dataset(
            {
                name: self._score_method("robust", use_poses=True, own_boxes=own_boxes)[1]
                for name, own_boxes in variants.items()
            }
        )

    def score_pose_noise(self) -> xr.Dataset:
        """Return AP with white noise on vehicle 1's pose."""
        methods: dict[str, Any] = {"late_fusion": "late_fusion", "robust": "robust"}
        methods["robust without align"] = cp.Method.robust(align=False)
        tables = []
        for sigma in POSITION_NOISE:
            noise = sigma, sigma * YAW_NOISE_PER_METRE
            frames = [build_reports(s, use_poses=True, pose_noise=noise) for s in self.sequences]
            rows = {
                name: scoring.score_detection(
                    [fuse_sequence(f, method) for f in frames], self.labels
                )
                for name, method in methods.items()
            }
            tables.append(_build_dataset(rows).expand_dims(noise=[sigma]))
        return xr.concat(tables, "noise")

    def _score_method(self, method: Any, **inputs: Any) -> tuple[scoring.Frames, dict[str, float]]:
        cells, flagged_fractions = [], []

        def collect_result(fused: cp.Fused) -> None:
            cells.append(scoring.find_occupied_cells(fused))
            flagged_fractions.append(len({flag.agent for flag in fused.flags}) / len(fused.reports))

        outputs = [
            fuse_sequence(build_reports(sequence, **inputs), method, collect_result)
            for sequence in self.sequences
        ]
        return outputs, {
            **scoring.score_library_metrics(outputs, self.labels),
            **scoring.score_detection(
                outputs, self.labels
            ),  # Its exact AP replaces the binned one.
            **scoring.score_tracking(outputs, self.labels),
            "grid_f1": scoring.compute_grid_f1(cells, self._label_cells),
            "flagged_fraction": float(np.mean(flagged_fractions)),
        }

    def _score_boxes(self, outputs: scoring.Frames) -> dict[str, float]:
        """Return AP, and the grid F1 at `GRID_MIN_SCORE` and at the best threshold in hindsight."""
        frames = [frame for sequence in outputs for frame in sequence]
        f1_scores = {
            threshold: scoring.compute_grid_f1(
                (scoring.find_box_cells(f.boxes[f.scores >= threshold]) for f in frames),
                self._label_cells,
            )
            for threshold in GRID_SCORE_CANDIDATES
        }
        grid_scores = {
            "grid_f1": f1_scores[GRID_MIN_SCORE],
            "best_grid_f1": max(f1_scores.values()),
        }
        return scoring.score_detection(outputs, self.labels) | grid_scores

    def _score_sequences(self, outputs: dict[str, scoring.Frames]) -> xr.DataArray:
        values = [
            [
                scoring.score_detection([a], [b])["ap_50"]
                for a, b in zip(each, self.labels, strict=True)
            ]
            for each in outputs.values()
        ]
        names = [sequence.name for sequence in self.sequences]
        return xr.DataArray(values, {"fusion": list(outputs), "sequence": names})

    def _bin_scores(self, outputs: list[scoring.Frames]) -> dict[str, xr.DataArray]:
        """Return the count, score sum and true positive count of the objects per score bin."""
        sums = []
        for each in outputs:
            scores, is_true = scoring.label_true_positives(each, self.labels)
            sums.append(
                [
                    np.histogram(scores, CALIBRATION_BIN_COUNT, (0, 1), weights=weights)[0]
                    for weights in (np.ones(len(scores)), scores, is_true.astype(float))
                ]
            )
        coordinates = {"source": ["Detector scores", "Robust existence probabilities"]}
        names = "object_count", "score_sum", "true_count"
        return {
            name: xr.DataArray(values, coordinates, ("source", "bin"))
            for name, values in zip(names, np.swapaxes(sums, 0, 1), strict=True)
        }


def _build_dataset(rows: dict[str, dict[str, float]]) -> xr.Dataset:
    table = pd.DataFrame(rows).T
    variables = {name: ("fusion", table[name].to_numpy()) for name in table}
    return xr.Dataset(variables, {"fusion": list(rows)})
