"""Live SUMO traffic through libsumo. It brakes and yields for the twin."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpcore.utils import validation
from cpcore.utils.extras import import_optional
from cpcore.utils.files import PathLike
from cpcore.world import road_network
from cpcore.world.actor_geometry import SUMO_CLASSES, Body, get_person_body
from cpcore.world.road_surface import join_polylines
from cpcore.world.simulators.base import (
    SITE_RADIUS,
    STEP_LENGTH,
    Row,
    Simulator,
    Site,
    fit_circle,
    with_twin,
)
from cpcore.world.timeline import Frame

TWIN_ID = "cpcore_twin"
MAX_LANE_DISTANCE = 3.5  # m from a lane's centre, beyond which the twin is removed from SUMO
SPEED_MODE_UNCHECKED = 32  # SUMO must not limit the twin's speed
SNAP_TO_LANE = 0  # keepRoute value; libsumo can crash on a vehicle outside the lanes


class Sumo(Simulator):
    """The default roundabout, or the scenario of a `.sumocfg` file, after `warm_up` seconds.

    In a scenario of your own the site is the network's first roundabout, or the one nearest to
    `center`, or else `center` itself. `obstacles` are static (m, 5) or (m, 6) boxes.
    """

    name = "sumo"

    def __init__(
        self,
        config: PathLike | None = None,
        *,
        center: ArrayLike | None = None,
        obstacles: ArrayLike | None = None,
        warm_up: float = 60.0,
    ) -> None:
        self.config = None if config is None else Path(config).expanduser()
        if self.config and not self.config.is_file():
            raise FileNotFoundError(
                f"config must be a SUMO configuration, but {config} is not a file"
            )
        self.center = None if center is None else validation.check_array("center", center, (2,))
        default_obstacles = () if self.config else road_network.OBSTACLES
        self.obstacles = validation.check_obstacles(
            "obstacles", default_obstacles if obstacles is None else obstacles
        )
        self.warm_up = validation.check_number("warm_up", warm_up, 0, 86400)

    @contextmanager
    def open(self, seed: int = 0) -> Iterator[Site]:
        self._sumo = sumo = import_optional("libsumo", "sumo")
        if sumo.isLoaded():
            raise RuntimeError("libsumo runs one simulation per process, and one is running")
        with TemporaryDirectory() as directory:
            options = [f"--step-length={STEP_LENGTH}", f"--seed={seed}", "--collision.action=none"]
            command = ["sumo", "-c", str(self.config), "--no-step-log", "--no-warnings", *options]
            try:
                sumo.start(command if self.config else road_network.write_scenario(directory, seed))
            except (sumo.TraCIException, sumo.FatalTraCIError) as error:
                raise ValueError(f"SUMO cannot load {self.config}: {error}") from error
            try:
                self._site = self._find_site()
                self._bodies: dict[str, Body] = {}
                if self.warm_up:
                    sumo.simulationStep(sumo.simulation.getTime() + self.warm_up)
                sumo.vehicletype.copy("DEFAULT_VEHTYPE", TWIN_ID)
                sumo.route.add(TWIN_ID, [self._first_edge])
                yield self._site
            finally:
                sumo.close()

    def step(self, twin: Frame) -> Frame:
        vehicle, (x, y, yaw, length, width) = self._sumo.vehicle, twin.boxes[0].tolist()
        front = x + length / 2 * math.cos(yaw), y + length / 2 * math.sin(yaw)
        is_present = TWIN_ID in vehicle.getIDList()
        if self._is_near_lane(front):
            if is_present:
                self._update_ring_route()
            else:
                self._add_twin(length, width)
            vehicle.setSpeed(TWIN_ID, math.hypot(*twin.velocities[0]))
            vehicle.moveToXY(TWIN_ID, "", -1, *front, 90 - math.degrees(yaw), SNAP_TO_LANE)
        elif is_present:
            vehicle.remove(TWIN_ID)
        self._sumo.simulationStep()
        return with_twin(twin, self._read_road_users())

    def _is_near_lane(self, point: tuple[float, float]) -> bool:
        simulation = self._sumo.simulation
        try:
            nearest = simulation.convert2D(*simulation.convertRoad(*point, False, "passenger"))
        except self._sumo.TraCIException:
            return False
        return math.dist(nearest, point) < MAX_LANE_DISTANCE

    def _find_site(self) -> Site:
        net = import_optional("sumolib", "sumo").net.readNet(
            self._sumo.simulation.getOption("net-file"), withInternal=True
        )
        roads = [
            lane for edge in net.getEdges() for lane in edge.getLanes() if lane.allows("passenger")
        ]
        if not roads:
            raise ValueError(f"{self.config} has no lane that a passenger car may use")
        self._first_edge = next(r.getEdge().getID() for r in roads if not r.getEdge().isSpecial())
        lanes = join_polylines(lane.getShape() for lane in roads)
        rings = [
            _sort_ring_edges([net.getEdge(name) for name in r.getEdges()])
            for r in net.getRoundabouts()
        ]
        centers = [
            fit_circle(np.concatenate([edge.getShape() for edge in ring]))[0] for ring in rings
        ]
        distances = [0 if self.center is None else math.dist(c, self.center) for c in centers]
        self._ring: list[str] = []
        if not rings or min(distances) > SITE_RADIUS / 2:
            x, y = np.nanmedian(lanes, axis=0) if self.center is None else self.center
            return Site((float(x), float(y)), obstacles=self.obstacles, lanes=lanes)
        ring, center = rings[np.argmin(distances)], centers[np.argmin(distances)]
        shapes = [
            np.array(lane.getShape()) - center
            for lane in ring[0].getLanes()
            if lane.allows("passenger")
        ]
        radii = tuple(sorted(float(np.hypot(*shape.T).mean()) for shape in shapes))
        (x0, y0), (x1, y1) = shapes[0][:2]
        self._ring = [edge.getID() for edge in ring]
        return Site(tuple(center.tolist()), radii, bool(x0 * y1 < x1 * y0), self.obstacles, lanes)

    def _add_twin(self, length: float, width: float) -> None:
        sumo = self._sumo
        sumo.vehicletype.setLength(TWIN_ID, length)
        sumo.vehicletype.setWidth(TWIN_ID, width)
        sumo.vehicle.add(TWIN_ID, TWIN_ID, TWIN_ID)
        sumo.vehicle.setSpeedMode(TWIN_ID, SPEED_MODE_UNCHECKED)

    def _update_ring_route(self) -> None:
        """Route the twin one lap ahead, since entering vehicles yield according to its route."""
        vehicle = self._sumo.vehicle
        if (road := vehicle.getRoadID(TWIN_ID)) in self._ring:
            first = self._ring.index(road)
            lap = self._ring[first:] + self._ring[:first]
            if list(vehicle.getRoute(TWIN_ID)[vehicle.getRouteIndex(TWIN_ID) :]) != lap:
                with suppress(self._sumo.TraCIException):  # Fails right after a lane jump.
                    vehicle.setRoute(TWIN_ID, lap)

    def _read_road_users(self) -> Iterator[Row]:
        for domain in self._sumo.vehicle, self._sumo.person:
            is_person = domain is self._sumo.person
            for actor in domain.getIDList():
                x, y = domain.getPosition(actor)
                if actor == TWIN_ID or math.dist((x, y), self._site.center) > SITE_RADIUS:
                    continue
                if is_person and domain.getVehicle(actor):
                    continue
                body = self._get_body(domain.getTypeID(actor))
                kind, length, width, height = get_person_body(body) if is_person else body
                # SUMO gives the front bumper, and degrees clockwise from north.
                yaw, speed = math.radians(90 - domain.getAngle(actor)), domain.getSpeed(actor)
                cos, sin = math.cos(yaw), math.sin(yaw)
                box = x - length / 2 * cos, y - length / 2 * sin, yaw, length, width, height
                yield (
                    f"person {actor}" if is_person else actor,
                    kind,
                    box,
                    (speed * cos, speed * sin),
                )

    def _get_body(self, name: str) -> Body:
        if name not in self._bodies:
            types = self._sumo.vehicletype
            kind = SUMO_CLASSES.get(types.getVehicleClass(name), SUMO_CLASSES["passenger"]).kind
            size = types.getLength(name), types.getWidth(name), types.getHeight(name)
            self._bodies[name] = Body(kind, *size)
        return self._bodies[name]


def _sort_ring_edges(edges: list[Any]) -> list[Any]:
    """Return a roundabout's edges in driving order."""
    edge_by_start_node, ring = {edge.getFromNode(): edge for edge in edges}, edges[:1]
    while (edge := edge_by_start_node.get(ring[-1].getToNode())) and edge not in ring:
        ring.append(edge)
    return ring
