"""A CARLA world without a server: real value types, inside fakes of the classes that need one.

This runs under the interpreter that has CARLA's client:

    fake_carla.py SCENARIO STATE_PATH WORKER_PATH

runs the worker against the world that the function SCENARIO sets up, and stores the world's final
state as JSON. Without arguments it checks the fakes against the client's type stub.
"""

import ast
import fnmatch
import inspect
import itertools
import json
import math
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import carla


def make_transform(x, y, yaw=0.0, z=0.0):
    return carla.Transform(carla.Location(x, y, z), carla.Rotation(yaw=yaw))


def make_box(center, extent, yaw=0.0):
    box = carla.BoundingBox(carla.Location(*center), carla.Vector3D(*extent))
    box.rotation = carla.Rotation(yaw=yaw)
    return box


def copy_transform(transform):
    location = transform.location
    return make_transform(location.x, location.y, transform.rotation.yaw, location.z)


class ActorBlueprint:
    def __init__(self, id, base_type="car", extent=(2.25, 0.9, 0.75)):
        self.id, self._extent, self._attributes = id, extent, {"base_type": base_type}

    def set_attribute(self, id, value):
        self._attributes[id] = value


class BlueprintLibrary:
    def filter(self, wildcard_pattern):
        blueprints = [
            ActorBlueprint("vehicle.lincoln.mkz_2020"),
            ActorBlueprint("vehicle.mitsubishi.fusorosa", "Bus", (5.1, 1.9, 2.1)),
            ActorBlueprint("walker.pedestrian.0001"),
        ]
        return [b for b in blueprints if fnmatch.fnmatch(b.id, wildcard_pattern)]


class Vehicle:
    def __init__(self, id, type_id, transform, box, attributes, velocity=(0.0, 0.0)):
        self.id, self.type_id, self.bounding_box, self.attributes = id, type_id, box, attributes
        self._transform, self._velocity, self._physics = transform, velocity, True

    def set_simulate_physics(self, enabled=True):
        self._physics = enabled

    def set_autopilot(self, enabled=True, port=8000):
        forward = self._transform.get_forward_vector()
        self._velocity = 8 * forward.x, 8 * forward.y


class ActorSnapshot:
    def __init__(self, actor):
        self.id, self._transform, self._velocity = (
            actor.id,
            copy_transform(actor._transform),
            actor._velocity,
        )

    def get_transform(self):
        return copy_transform(self._transform)

    def get_velocity(self):
        return carla.Vector3D(*self._velocity, 0.0)


class WorldSnapshot:
    def __init__(self, world):
        self.timestamp = carla.Timestamp(world._frame, world._elapsed, 0.0, 0.0)
        self._states = {id: ActorSnapshot(actor) for id, actor in world._actors.items()}

    def __iter__(self):
        return iter(self._states.values())

    def find(self, actor_id):
        return self._states.get(actor_id)


class Map:
    def __init__(self, name):
        self.name = f"Carla/Maps/{name}"

    def generate_waypoints(self, distance):
        turns = (turn * distance / 20 for turn in range(int(math.tau * 20 / distance)))
        return [
            SimpleNamespace(transform=make_transform(20 * math.cos(a), 20 * math.sin(a)))
            for a in turns
        ]

    def get_waypoint(self, location):
        return SimpleNamespace(transform=make_transform(location.x, location.y, z=0.25))

    def get_spawn_points(self):
        inbound = [
            make_transform(60, -4, 180),
            make_transform(-60, 4, 0),
            make_transform(4, 60, -90),
            make_transform(-4, -60, 90),
        ]
        return [*inbound, make_transform(60, 4, 0), make_transform(300, 0, 180)]


class TrafficManager:
    _synchronous, _seed = False, None

    def set_synchronous_mode(self, mode_switch=True):
        self._synchronous = mode_switch

    def set_random_device_seed(self, value):
        self._seed = value


class World:
    def __init__(self, name):
        self._map, self._actors, self._ids = Map(name), {}, itertools.count(1)
        self._settings, self._static_boxes = (False, None), {}
        self._frame, self._elapsed, self._ticks, self._failing_tick = 0, 500.0, 0, None
        self._add_actor("spectator", make_transform(0, 0), make_box((0, 0, 0), (math.nan,) * 3))

    def _add_actor(self, type_id, transform, box, velocity=(0.0, 0.0), **attributes):
        actor = Vehicle(next(self._ids), type_id, transform, box, attributes, velocity)
        self._actors[actor.id] = actor
        self._snapshot = WorldSnapshot(self)
        return actor

    def _advance(self, seconds):
        self._frame, self._elapsed = self._frame + 1, self._elapsed + seconds
        for actor in self._actors.values():
            old, (vx, vy) = actor._transform, actor._velocity
            x, y = old.location.x + vx * seconds, old.location.y + vy * seconds
            actor._transform = make_transform(x, y, old.rotation.yaw, old.location.z)
        self._snapshot = WorldSnapshot(self)

    def get_map(self):
        return self._map

    def get_settings(self):
        settings = carla.WorldSettings()
        settings.synchronous_mode, settings.fixed_delta_seconds = self._settings
        return settings

    def apply_settings(self, world_settings):
        self._settings = world_settings.synchronous_mode, world_settings.fixed_delta_seconds

    def get_blueprint_library(self):
        return BlueprintLibrary()

    def get_environment_objects(self, object_type=carla.CityObjectLabel.Any):
        return [
            SimpleNamespace(bounding_box=box) for box in self._static_boxes.get(object_type, [])
        ]

    def get_actors(self, actor_ids=None):
        return [self._actors[id] for id in actor_ids if id in self._actors]

    def get_snapshot(self):
        return self._snapshot

    def spawn_actor(self, blueprint, transform):
        if (actor := self.try_spawn_actor(blueprint, transform)) is None:
            raise RuntimeError("Spawn failed because of collision at spawn position")
        return actor

    def try_spawn_actor(self, blueprint, transform):
        others = (a for a in self._actors.values() if a.type_id != "spectator")
        if any(a._transform.location.distance(transform.location) < 12 for a in others):
            return None
        box, snapshot = make_box((0.2, 0, 0.75), blueprint._extent), self._snapshot
        actor = self._add_actor(
            blueprint.id, copy_transform(transform), box, **blueprint._attributes
        )
        self._snapshot = snapshot  # A new actor shows only after the next tick.
        return actor

    def tick(self, seconds=10.0):
        assert self._settings[0], "only a synchronous world may be ticked"
        self._ticks += 1
        if self._ticks == self._failing_tick:
            raise RuntimeError("time-out of 10000ms while waiting for the simulator")
        self._advance(self._settings[1])
        return self._frame

    def wait_for_tick(self, seconds=10.0):
        self._advance(0.05)  # The other client ticks at 20 Hz.
        return self._snapshot


class Client:
    """Also replaces `carla.Client`: calling it records the address and opens no socket."""

    def __init__(self, town="Town03"):
        self._world, self._manager, self._address = World(town), TrafficManager(), None
        self._maps = ["Town01", "Town03_Opt", "Town03"]

    def __call__(self, host, port):
        self._address = host, port
        os.write(1, b"INFO: the client logs to stdout\n")
        return self

    def set_timeout(self, seconds):
        assert isinstance(seconds, float)

    def get_available_maps(self):
        return [f"/Game/Carla/Maps/{name}" for name in self._maps]

    def get_server_version(self):
        return "0.10.0"

    def get_world(self):
        if self._world is None:
            raise RuntimeError("time-out of 30000ms while waiting for the simulator")
        return self._world

    def load_world(self, map_name):
        self._world = World(map_name)
        return self._world

    def get_trafficmanager(self, client_connection=8000):
        return self._manager

    def apply_batch_sync(self, commands, do_tick=False):
        responses, actors = [], self._world._actors
        for command in commands:
            error = "" if command.actor_id in actors else "actor could not be found"
            if isinstance(command, carla.command.DestroyActor):
                actors.pop(command.actor_id, None)
            elif not error:
                actors[command.actor_id]._transform = copy_transform(command.transform)
            responses.append(SimpleNamespace(error=error, has_error=lambda e=error: bool(e)))
        return responses


def add_road_users(client):
    world = client._world
    # In CARLA's frame a yaw of 90° points along +y, which is south.
    box = make_box((0.5, 0, 1), (5, 1.25, 1.5))
    world._add_actor("vehicle.bus", make_transform(10, 20, 90), box, (0.0, 3.0), base_type="Bus")
    degenerate_box = make_box((0, 160, 250), (1.0, 0.0, 250), yaw=40)
    world._add_actor(
        "vehicle.yamaha.yzf", make_transform(0, 30), degenerate_box, number_of_wheels="2"
    )
    world._add_actor(
        "walker.pedestrian.0001", make_transform(5, 5), make_box((0, 0, 0), (0.2, 0.2, 0.9))
    )
    world._add_actor("vehicle.parked.underground", make_transform(0, 9, z=-500), box)
    world._add_actor("traffic.traffic_light", make_transform(3, 3), box)


def add_static_objects(client):
    client._world._static_boxes = {
        carla.CityObjectLabel.Buildings: [
            make_box((40, 30, 5), (6, 4, 5), yaw=30),
            make_box((40, 30, 15), (6, 4, 5)),  # an upper storey
            make_box((400, 0, 5), (6, 4, 5)),
        ],
        carla.CityObjectLabel.Walls: [
            make_box((0, 0, 1), (30, 30, 1)),  # a circular wall around the road
            make_box((0, 40, 0.2), (3, 1, 0.2)),
        ],
    }


def add_other_client(client):
    client._world._settings = (False, 0.05)
    client._world._add_actor("vehicle.other", make_transform(0, 90), make_box((0, 0, 0), (2, 1, 1)))


def fail_during_warm_up(client):
    add_other_client(client)
    client._world._failing_tick = 20


def fail_during_run(client):
    add_other_client(client)
    client._world._failing_tick = 160


def load_other_town(client):
    client._world = World("Town10HD_Opt")


def remove_town03(client):
    load_other_town(client)
    client._maps = ["Town10HD_Opt", "Mine_01"]


def stop_server(client):
    client._world = None


def describe_world(client):
    world = client._world
    actors = {}
    for actor in world._actors.values():
        offset = actor.bounding_box.location
        center = actor._transform.transform(carla.Location(offset.x, offset.y, 0))
        pose = center.x, center.y, center.z, actor._transform.rotation.yaw
        actors[actor.type_id] = {"pose": pose, "physics": actor._physics}
    return {
        "address": client._address,
        "map": world._map.name,
        "settings": world._settings,
        "traffic_manager": (client._manager._synchronous, client._manager._seed),
        "ticks": world._ticks,
        "elapsed": world._elapsed,
        "actors": actors,
    }


def check_signatures():
    """Assert that the client has each faked method and its parameters. Returns their count."""
    stub = ast.parse(Path(carla.__file__).with_name("libcarla.pyi").read_text(encoding="utf-8"))
    classes = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef)}
    method_count = 0
    for name, fake in inspect.getmembers(sys.modules[__name__], inspect.isclass):
        if fake.__module__ != __name__:
            continue
        body = classes[name].body + (classes["Actor"].body if name == "Vehicle" else [])
        parameters = {
            node.name: node.args.args for node in body if isinstance(node, ast.FunctionDef)
        }
        for method, function in vars(fake).items():
            if not method.startswith("_"):
                assert hasattr(getattr(carla, name), method), f"{name}.{method}"
                assert len(inspect.signature(function).parameters) <= len(parameters[method])
                method_count += 1
    return method_count


def run_worker(scenario, state_path, worker_path):
    carla.Client = client = Client()
    globals()[scenario](client)
    states, apply_batch = {}, client.apply_batch_sync

    def record_state(commands):
        responses = apply_batch(commands)
        if isinstance(commands[0], carla.command.ApplyTransform):
            states["running"] = describe_world(client)
        return responses

    client.apply_batch_sync = record_state
    try:
        runpy.run_path(worker_path, run_name="__main__")
    finally:
        if client._world:
            temporary_path = Path(f"{state_path}.partial")
            temporary_path.write_text(json.dumps(states | {"final": describe_world(client)}))
            temporary_path.replace(state_path)


if __name__ == "__main__":
    if sys.argv[1:]:
        run_worker(*sys.argv[1:])
    else:
        print(check_signatures())
