"""The CARLA adapter. It is tested against the client's types, but not against a server."""

import json
import math
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpcore.datatypes.report import DEFAULT_HEIGHTS, DEFAULT_SIZES
from cpcore.utils import validation
from cpcore.utils.files import PathLike
from cpcore.utils.validation import FloatArray
from cpcore.world.actor_geometry import (
    CARLA_MIN_ELEVATION,
    convert_carla_poses,
    sanitize_carla_boxes,
)
from cpcore.world.kinds import classify_blueprint
from cpcore.world.simulators.base import SITE_RADIUS, STEP_LENGTH, Row, Simulator, Site, with_twin
from cpcore.world.timeline import Frame

WORKER_SCRIPT = Path(__file__).with_name("carla_worker.py")
PYTHON_VARIABLE = "CPCORE_CARLA_PYTHON"
DEFAULT_TOWN = "Town03"
DEFAULT_CENTER = (-0.5, -0.3)  # m, right-handed, from the town's OpenDRIVE file
DEFAULT_RADII = (19.9, 23.4)  # m
SENSOR_HEIGHT = 1.5  # m above the road; static objects that do not span it are not obstacles
CLIENT_HINT = (
    "CARLA's client must have the server's version and needs Python 3.12 or older: install it in "
    f"such an environment (`make carla` does), and set {PYTHON_VARIABLE} to its interpreter"
)


class Carla(Simulator):
    """The CARLA server at `host`, which has no default so that nothing connects by accident.

    By default this loads Town03, ticks it synchronously and keeps `traffic` vehicles around its
    roundabout. With `attach=True` it only adds the twin to a world that another client ticks.
    On another map give the `center` (right-handed: CARLA's y negated) and any ring lanes' `radii`.
    The client runs under the interpreter `python`; the default is the environment variable
    CPCORE_CARLA_PYTHON, or else the current interpreter.
    """

    name = "carla"

    def __init__(
        self,
        host: str,
        port: int = 2000,
        *,
        attach: bool = False,
        traffic: int = 20,
        center: ArrayLike | None = None,
        radii: ArrayLike = (),
        traffic_port: int = 8000,
        timeout: float = 30.0,
        python: PathLike | None = None,
    ) -> None:
        if not isinstance(host, str) or not host:
            raise ValueError(f"host must name a CARLA server, got {host!r}")
        self.host, self.port = host, validation.check_integer("port", port, 1, 65535)
        self.own_clock = bool(attach)
        self.traffic = validation.check_integer("traffic", traffic, 0, 500)
        self.center = None if center is None else validation.check_array("center", center, (2,))
        self.radii = tuple(validation.check_array("radii", np.atleast_1d(radii), (-1,)).tolist())
        self.traffic_port = validation.check_integer("traffic_port", traffic_port, 1024, 65535)
        self.timeout = validation.check_number("timeout", timeout, 0, strict=True)
        self.python = Path(python or os.environ.get(PYTHON_VARIABLE) or sys.executable).expanduser()

    @contextmanager
    def open(self, seed: int = 0) -> Iterator[Site]:
        x, y = DEFAULT_CENTER if self.center is None else self.center.tolist()
        names = "host", "port", "traffic", "traffic_port", "timeout"
        options = {name: getattr(self, name) for name in names} | {
            "attach": self.own_clock,
            "town": DEFAULT_TOWN if self.center is None else None,
            "center": (x, -y),
            "radius": SITE_RADIUS,
            "min_elevation": CARLA_MIN_ELEVATION,
            "step_length": STEP_LENGTH,
            "seed": int(seed),
        }
        try:
            # In its own session the worker is not interrupted by Ctrl-C while it cleans up.
            self._worker = subprocess.Popen(
                [self.python, WORKER_SCRIPT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise ImportError(f"cannot run {self.python} ({error}). {CLIENT_HINT}") from error
        try:
            obstacles = _select_obstacles(x + 1j * y, **self._send_request(options))
            radii = self.radii or (DEFAULT_RADII if self.center is None else ())
            yield Site((x, y), radii, obstacles=obstacles)
        finally:
            self._stop_worker()

    def step(self, twin: Frame) -> Frame:
        x, y, yaw = twin.boxes[0, :3].tolist()
        response = self._send_request([float(twin.time), x, -y, -math.degrees(yaw)])
        return with_twin(twin, _convert_actors(response["actors"]))

    def _send_request(self, request: object) -> dict[str, Any]:
        assert self._worker.stdin and self._worker.stdout
        with suppress(BrokenPipeError):  # A dead worker is reported below.
            self._worker.stdin.write(json.dumps(request).encode() + b"\n")
            self._worker.stdin.flush()
        if not (line := self._worker.stdout.readline()):
            status = self._worker.wait()
            raise RuntimeError(f"the CARLA worker exited with status {status}. {CLIENT_HINT}")
        response = json.loads(line)
        match response.get("error"):
            case None:
                return response
            case "ImportError" | "ModuleNotFoundError":
                raise ImportError(f"{self.python}: {response['message']}. {CLIENT_HINT}")
            case "ValueError":
                raise ValueError(response["message"])
            case "ConnectionError":
                raise ConnectionError(response["message"])
        raise RuntimeError(f"CARLA's client raised {response['error']}: {response['message']}")

    def _stop_worker(self) -> None:
        """Close the worker's stdin, and wait while it restores the world."""
        try:
            # The current request and each of the three cleanup calls may time out.
            output = self._worker.communicate(timeout=4 * self.timeout + 5)[0]
        except subprocess.TimeoutExpired:
            self._worker.kill()
            output = self._worker.communicate()[0] + b'{"error": "timeout"}'
        if error := output.partition(b'{"error": ')[2]:
            warnings.warn(f"CARLA's world may not be restored: {error.decode()}", stacklevel=2)


def _convert_actors(actors: list[dict[str, Any]]) -> Iterator[Row]:
    poses = np.array([actor["pose"] for actor in actors]).reshape(-1, 3)
    local_boxes = np.array([actor["box"] for actor in actors]).reshape(-1, 7)
    position, offset = (values[:, 0] + 1j * values[:, 1] for values in (poses, local_boxes))
    offset, size = sanitize_carla_boxes(offset, local_boxes[:, 4:])
    boxes = np.column_stack([*convert_carla_poses(position, poses[:, 2], offset), size])
    has_footprint = ~np.isnan(boxes[:, 3:5]).any(axis=1)
    boxes[has_footprint, 2] -= np.radians(local_boxes[has_footprint, 3])
    for actor, box in zip(actors, boxes, strict=True):
        kind = classify_blueprint(actor["blueprint"], actor["attributes"])
        box[3:] = np.where(
            np.isnan(box[3:]), (*DEFAULT_SIZES[kind], DEFAULT_HEIGHTS[kind]), box[3:]
        )
        vx, vy = actor["velocity"]
        yield str(actor["id"]), kind, box, (vx, -vy)


def _select_obstacles(
    center: complex, road_points: list[Any], road_elevation: float, boxes: list[Any]
) -> FloatArray:
    """Return the (m, 5) boxes of the static objects near `center` that occlude a sensor."""
    road = np.array(road_points).reshape(-1, 2) @ (1, -1j)
    obstacles = []
    for x, y, z, yaw, half_length, half_width, half_height in boxes:
        position, yaw = complex(x, -y), -math.radians(yaw)
        spans_sensor = abs(z - road_elevation - SENSOR_HEIGHT) <= half_height
        is_near = abs(position - center) < SITE_RADIUS + math.hypot(half_length, half_width)
        if spans_sensor and is_near and min(half_length, half_width) > 0:
            # The box of a curved wall or an archway covers road that the object does not occlude.
            local = (road - position) * np.exp(-1j * yaw)
            if not ((np.abs(local.real) < half_length) & (np.abs(local.imag) < half_width)).any():
                obstacles.append((x, -y, yaw, 2 * half_length, 2 * half_width))
    return np.array(obstacles).reshape(-1, 5)
