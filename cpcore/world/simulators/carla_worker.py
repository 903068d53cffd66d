"""All calls to CARLA's client, as a script for an interpreter that has the client.

The client has builds only up to Python 3.12, so this script needs nothing else. It reads one JSON
request per line from stdin and writes one JSON response per line: first the options, answered
with the map, then a pose of the twin per step, answered with the road users. All values are in
CARLA's left-handed frame, in metres and degrees. At the end of stdin, which includes the death of
the parent process, it removes its actors and restores the world's settings.
"""

from __future__ import annotations  # Older clients need Python 3.8.

import json
import math
import os
import random
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

SPAWN_RANGE = (28.0, 100.0)  # m from the centre
WARM_UP_TICKS = 150
TWIN_BLUEPRINT = "vehicle.lincoln.mkz*"
# Vegetation is excluded, since a tree's box is as wide as its crown.
OCCLUDER_LABELS = ("Buildings", "Walls", "Static", "Car", "Truck", "Bus")


class Session:
    """A connection to the server. Each change to the world registers its reversal in `cleanup`."""

    def __init__(self, carla: Any, options: SimpleNamespace, cleanup: ExitStack) -> None:
        self.carla, self.options = carla, options
        self.client = carla.Client(options.host, options.port)
        self.client.set_timeout(options.timeout)
        try:
            self.world = self.client.get_world()
        except RuntimeError as error:
            raise ConnectionError(
                f"no CARLA server at {options.host}:{options.port}: {error}"
            ) from None
        self.map = self.world.get_map()
        if options.town and options.town not in self.map.name:
            self.load_town(options.town)
        self.traffic_ids: set[int] = set()
        self.descriptions: dict[int, Any] = {}
        self.twin: Any = None
        self.clock_offset: float | None = None
        if not options.attach:
            self.enable_synchronous_mode(cleanup)
        cleanup.callback(self.destroy_own_actors)
        for _ in range(0 if options.attach else WARM_UP_TICKS):
            self.tick_world()

    def load_town(self, town: str) -> None:
        advice = "give the site's center on the current map, as in carla://HOST:PORT?center=X,Y"
        if self.options.attach:
            raise ValueError(f"the world is {self.map.name}, not {town}: {advice}")
        names = sorted(path.rpartition("/")[2] for path in self.client.get_available_maps())
        if not (matches := [name for name in names if name in (town, f"{town}_Opt")]):
            raise ValueError(
                f"the CARLA {self.client.get_server_version()} server has no map {town}, only "
                f"{', '.join(names)}: use CARLA 0.9, which includes it, or {advice}"
            )
        self.world = self.client.load_world(matches[0])
        self.map = self.world.get_map()

    def enable_synchronous_mode(self, cleanup: ExitStack) -> None:
        self.spawn_points = list(filter(self.is_inbound, self.map.get_spawn_points()))
        if self.options.traffic and not self.spawn_points:
            raise ValueError(f"center has no inbound spawn point within {SPAWN_RANGE[1]:g} m")
        blueprints = self.world.get_blueprint_library().filter("vehicle.*")
        self.blueprints = sorted(blueprints, key=lambda blueprint: blueprint.id)
        self.rng = random.Random(self.options.seed)
        cleanup.callback(self.world.apply_settings, self.world.get_settings())
        settings = self.world.get_settings()
        settings.synchronous_mode, settings.fixed_delta_seconds = True, self.options.step_length
        settings.substepping = True
        settings.max_substep_delta_time, settings.max_substeps = 0.01, 10
        self.world.apply_settings(settings)
        traffic_manager = self.client.get_trafficmanager(self.options.traffic_port)
        cleanup.callback(traffic_manager.set_synchronous_mode, False)
        traffic_manager.set_synchronous_mode(True)
        traffic_manager.set_random_device_seed(self.options.seed)

    def describe_map(self) -> dict[str, Any]:
        """Return points on the lanes, and the world-space boxes of static objects."""
        waypoints = [waypoint.transform.location for waypoint in self.map.generate_waypoints(2.0)]
        boxes = [
            item.bounding_box
            for label in OCCLUDER_LABELS
            for item in self.world.get_environment_objects(
                getattr(self.carla.CityObjectLabel, label)
            )
        ]
        return {
            "road_points": [(point.x, point.y) for point in waypoints if self.is_in_range(point)],
            "road_elevation": self.get_road_elevation(*self.options.center),
            "boxes": list(map(serialize_box, boxes)),
        }

    def step_world(self, time: float, x: float, y: float, yaw: float) -> dict[str, Any]:
        """Move the twin's box centre to (x, y), advance the world, and return the road users."""
        self.move_twin(x, y, yaw)
        states = list(self.wait_until(time) if self.options.attach else self.tick_world())
        if new_ids := [state.id for state in states if state.id not in self.descriptions]:
            self.descriptions.update(dict.fromkeys(new_ids))
            for actor in self.world.get_actors(new_ids):
                if actor.type_id.startswith(("vehicle.", "walker.")) and actor.id != self.twin.id:
                    self.descriptions[actor.id] = {
                        "id": actor.id,
                        "blueprint": actor.type_id,
                        "attributes": dict(actor.attributes),
                        "box": serialize_box(actor.bounding_box),
                    }
        actors = []
        for state in states:
            transform, description = state.get_transform(), self.descriptions[state.id]
            if description and self.is_in_range(location := transform.location):
                pose, velocity = (
                    (location.x, location.y, transform.rotation.yaw),
                    state.get_velocity(),
                )
                actors.append({**description, "pose": pose, "velocity": (velocity.x, velocity.y)})
        return {"actors": actors}

    def tick_world(self) -> Any:
        """Advance the world, replace traffic that has left the site, and return the snapshot."""
        self.world.tick(self.options.timeout)
        snapshot = self.world.get_snapshot()
        departed_ids = {
            actor_id
            for actor_id in self.traffic_ids
            if (state := snapshot.find(actor_id)) is None
            or not self.is_in_range(state.get_transform().location)
        }
        self.destroy_actors(departed_ids)
        self.traffic_ids -= departed_ids
        if len(self.traffic_ids) < self.options.traffic:
            blueprint, point = self.rng.choice(self.blueprints), self.rng.choice(self.spawn_points)
            if (actor := self.world.try_spawn_actor(blueprint, point)) is not None:
                self.traffic_ids.add(actor.id)
                actor.set_autopilot(True, self.options.traffic_port)
        return snapshot

    def wait_until(self, time: float) -> Any:
        """Return the snapshot once another client has ticked the world to the run's `time` (s)."""
        snapshot = self.world.get_snapshot()
        if self.clock_offset is None:
            self.clock_offset = snapshot.timestamp.elapsed_seconds - time
        while snapshot.timestamp.elapsed_seconds < self.clock_offset + time - 1e-3:
            snapshot = self.world.wait_for_tick(self.options.timeout)
        return snapshot

    def move_twin(self, x: float, y: float, yaw: float) -> None:
        carla, z = self.carla, self.get_road_elevation(x, y)
        if self.twin is None:
            blueprint = self.world.get_blueprint_library().filter(TWIN_BLUEPRINT)[0]
            blueprint.set_attribute("role_name", "twin")
            # Spawning above the road cannot collide, and without physics the actor does not fall.
            self.twin = self.world.spawn_actor(
                blueprint, carla.Transform(carla.Location(x, y, z + 50))
            )
            self.twin.set_simulate_physics(False)
        offset, angle = self.twin.bounding_box.location.x, math.radians(yaw)
        origin = carla.Location(x - offset * math.cos(angle), y - offset * math.sin(angle), z)
        transform = carla.Transform(origin, carla.Rotation(yaw=yaw))
        # Unlike set_transform this blocks, so the move takes effect before the next tick.
        command = carla.command.ApplyTransform(self.twin.id, transform)
        (response,) = self.client.apply_batch_sync([command])
        if response.has_error():
            raise RuntimeError(f"CARLA could not move the twin: {response.error}")

    def is_inbound(self, spawn_point: Any) -> bool:
        location, forward = spawn_point.location, spawn_point.get_forward_vector()
        dx, dy = self.options.center[0] - location.x, self.options.center[1] - location.y
        is_facing_center = dx * forward.x + dy * forward.y > 0
        return is_facing_center and SPAWN_RANGE[0] < math.hypot(dx, dy) < SPAWN_RANGE[1]

    def is_in_range(self, location: Any) -> bool:
        distance = math.dist((location.x, location.y), self.options.center)
        return location.z > self.options.min_elevation and distance < self.options.radius

    def get_road_elevation(self, x: float, y: float) -> float:
        return self.map.get_waypoint(self.carla.Location(x, y, 0.0)).transform.location.z

    def destroy_own_actors(self) -> None:
        self.destroy_actors(self.traffic_ids | (set() if self.twin is None else {self.twin.id}))

    def destroy_actors(self, actor_ids: set[int]) -> None:
        if actor_ids:  # An error response means that the actor no longer exists.
            self.client.apply_batch_sync(list(map(self.carla.command.DestroyActor, actor_ids)))


def serialize_box(box: Any) -> tuple[float, ...]:
    """Return a BoundingBox as x, y, z, yaw and the three half sizes."""
    center, extent = box.location, box.extent
    return center.x, center.y, center.z, box.rotation.yaw, extent.x, extent.y, extent.z


def main() -> None:
    # The client logs to stdout, so responses use a duplicate and stdout is redirected to stderr.
    responses = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # The adapter carla.py in this directory would shadow the client.
    sys.path[:] = [path for path in sys.path if Path(path) != Path(__file__).resolve().parent]

    def send_response(response: dict[str, Any]) -> None:
        responses.write(json.dumps(response).encode() + b"\n")

    try:
        options = SimpleNamespace(**json.loads(sys.stdin.readline()))
        import carla

        with ExitStack() as cleanup:
            session = Session(carla, options, cleanup)
            send_response(session.describe_map())
            for line in sys.stdin:
                send_response(session.step_world(*json.loads(line)))
    except BrokenPipeError:
        pass  # The parent has died, and the cleanup has run.
    except Exception as error:
        send_response({"error": type(error).__name__, "message": str(error)})


if __name__ == "__main__":
    main()
