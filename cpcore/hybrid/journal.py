"""The append-only file of a run in progress, from which its datasets are built.

Each line is JSON: a header, then one step per line. A line is written with one system call, so a
killed process loses at most the step that it was computing.
"""

import json
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cpcore.hybrid.drive import INPUTS
from cpcore.hybrid.results import Step, TimedFault
from cpcore.utils.validation import FloatArray
from cpcore.world.timeline import Frame


def _encode_floats(values: FloatArray) -> str:
    return b64encode(np.asarray(values, "<f8").tobytes()).decode()


def _decode_floats(text: str, column_count: int) -> FloatArray:
    return np.frombuffer(b64decode(text), "<f8").reshape(-1, column_count)


class Journal:
    """Writes the steps of one run to `path`."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        self.path, self.file, self.step_count = path, path.open("x+b", buffering=0), 0
        self._write_line(header)

    def append(self, step: Step, new_faults: list[TimedFault]) -> None:
        frame = step.frame
        states = np.column_stack([frame.boxes, frame.velocities, frame.heights])
        arrays = _encode_floats(states), _encode_floats(step.inputs)
        self._write_line([frame.time, frame.actors, frame.kinds, *arrays, step.values, new_faults])
        self.step_count += 1

    def _write_line(self, record: object) -> None:
        line = json.dumps(record, default=lambda array: array.tolist()).encode() + b"\n"
        if self.file.write(line) != len(line):
            raise OSError(f"{self.path}: the disk is full")


def read_journal(file: BinaryIO) -> tuple[dict[str, Any], list[Step], list[TimedFault]]:
    """Return the header, the steps and the faults. An incomplete last line is ignored."""
    records = (json.loads(line) for line in file if line.endswith(b"\n"))
    header: dict[str, Any] = next(records, {})
    steps, faults = [], []
    for time, actors, kinds, encoded_states, encoded_inputs, values, new_faults in records:
        states = _decode_floats(encoded_states, 8)
        columns = states[:, :5], states[:, 5:7], states[:, 7]
        frame = Frame(time, tuple(actors), np.array(kinds), *columns)
        steps.append(Step(frame, _decode_floats(encoded_inputs, len(INPUTS) + 1), values))
        faults += new_faults
    if not steps:
        raise ValueError("the journal has no complete step")
    return header, steps, faults
