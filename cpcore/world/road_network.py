"""The default roundabout as a SUMO scenario: network, traffic demand and static obstacles.

Two ring lanes run anticlockwise around (0, 0), with the radii of CARLA's Town03. Arms 0 to 3 point
east, north, west and south. Each has two lanes each way, pavements and a zebra crossing.
"""

import math
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from cpcore.utils import validation
from cpcore.utils.extras import import_optional
from cpcore.utils.files import PathLike
from cpcore.utils.validation import FloatArray
from cpcore.world.road_surface import join_polylines

RING_RADIUS = 21.65  # m, between the two ring lanes
LANE_WIDTH = 3.5  # m
CROSSING_DISTANCE = 38.0  # m from the centre
ARM_LENGTH = 130.0  # m
STEP_LENGTH = 0.1  # s
VEHICLES_PER_HOUR = 2750.0
PEDESTRIANS_PER_HOUR = 280.0

VEHICLE_TYPES = {  # name: SUMO class, length (m), width (m), fraction of the traffic
    "car_city": ("passenger", 3.6, 1.65, 0.10),
    "car_small": ("passenger", 4.0, 1.73, 0.17),
    "car_compact": ("passenger", 4.3, 1.8, 0.22),
    "car_saloon": ("passenger", 4.7, 1.83, 0.18),
    "car_suv": ("passenger", 4.6, 1.9, 0.14),
    "car_large": ("passenger", 4.95, 1.93, 0.07),
    "car_van": ("passenger", 5.4, 2.0, 0.06),
    "truck_light": ("truck", 6.8, 2.3, 0.025),
    "truck_heavy": ("truck", 8.5, 2.5, 0.015),
    "bus": ("bus", 12.0, 2.5, 0.02),
}
PEDESTRIAN_SIZE = (0.6, 0.6)  # m

OBSTACLES = np.array(
    [
        (0.0, 0.0, math.pi / 4, 5.0, 5.0),  # a monument on the island
        (39.0, 38.0, 0.0, 14.0, 12.0),  # buildings
        (-39.0, 39.0, 0.0, 12.0, 14.0),
        (38.0, -38.0, 0.0, 12.0, 10.0),
        (-27.0, -27.0, -math.pi / 4, 5.0, 3.0),  # a kiosk
        (-10.5, 46.0, math.pi / 2, 4.0, 1.5),  # bus shelters
        (46.0, -10.5, 0.0, 4.0, 1.5),
    ]
)


def get_route_edges(entry_arm: int, exit_arm: int) -> list[str]:
    """Return the edges from `entry_arm` to `exit_arm`. Equal arms give a full circle."""
    quarters = (exit_arm - entry_arm - 1) % 4 + 1
    ring = [f"ring{(entry_arm + quarter) % 4}" for quarter in range(quarters)]
    return [
        f"approach{entry_arm}",
        f"entry{entry_arm}",
        *ring,
        f"exit{exit_arm}",
        f"away{exit_arm}",
    ]


def write_scenario(directory: PathLike, seed: int = 0, duration: float = 86400.0) -> list[str]:
    """Write the network and the demand into `directory`. Returns the command that runs them.

    `libsumo.start` and `traci.start` take the command as it is.
    """
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    options = {
        "net-file": _write_network(directory),
        "route-files": _write_demand(
            directory, validation.check_number("duration", duration, 0, strict=True)
        ),
        "seed": validation.check_integer("seed", seed, 0, 2**31 - 1),
        "step-length": STEP_LENGTH,
        "lanechange.duration": 3,
        "collision.action": "none",
        "time-to-teleport": -1,
        "precision": 4,
        "no-step-log": "true",
        "no-warnings": "true",
    }
    return _build_command("sumo", options)


def read_lane_centerlines(directory: PathLike) -> FloatArray:
    """Return the vehicle lanes' centre lines of the scenario in `directory`."""
    lanes = ElementTree.parse(Path(directory) / "roundabout.net.xml").iter("lane")
    return join_polylines(_parse_shape(lane) for lane in lanes if lane.get("allow") != "pedestrian")


def _parse_shape(lane: ElementTree.Element) -> FloatArray:
    return np.array([point.split(",") for point in lane.attrib["shape"].split()], dtype=float)


def _build_command(program: str, options: dict[str, object]) -> list[str]:
    binary = Path(import_optional("sumo", "sumo").SUMO_HOME) / "bin" / program
    return [str(binary), *(f"--{key}={value}" for key, value in options.items())]


def _write_xml(path: Path, root: str, lines: list[str]) -> Path:
    path.write_text("\n".join([f"<{root}>", *lines, f"</{root}>"]))
    return path


def _compute_point(radius: float, degrees: float) -> tuple[float, float]:
    angle = math.radians(degrees)
    return round(radius * math.cos(angle), 3), round(radius * math.sin(angle), 3)


def _format_arc(radius: float, start: int, stop: int) -> str:
    return " ".join(
        "{},{}".format(*_compute_point(radius, turn)) for turn in range(start, stop + 1, 3)
    )


def _write_network(directory: Path) -> Path:
    nodes, edges, connections = [], [], []
    for arm in range(4):
        ring, zebra, end, previous_ring = f"r{arm}", f"z{arm}", f"e{arm}", f"ring{(arm - 1) % 4}"
        for name, radius, corner_radius in (
            (ring, RING_RADIUS, 3.5),
            (zebra, CROSSING_DISTANCE, 0),
            (end, ARM_LENGTH, 0),
        ):
            x, y = _compute_point(radius, 90 * arm)
            nodes.append(f'<node id="{name}" x="{x}" y="{y}" radius="{corner_radius}"/>')
        arc = _format_arc(RING_RADIUS, 90 * arm, 90 * arm + 90)
        edges.append(
            f'<edge id="ring{arm}" from="{ring}" to="r{(arm + 1) % 4}" speed="7.5" '
            f'spreadType="center" sidewalkWidth="2" shape="{arc}"/>'
        )
        for name, source, target, speed in (
            ("approach", end, zebra, 11.1),
            ("entry", zebra, ring, 7.5),
            ("exit", ring, zebra, 8.3),
            ("away", zebra, end, 11.1),
        ):
            edges.append(
                f'<edge id="{name}{arm}" from="{source}" to="{target}" speed="{speed}" '
                'sidewalkWidth="2"/>'
            )
        connections.append(
            f'<crossing node="{zebra}" edges="approach{arm} away{arm}" priority="true"/>'
        )
        for lane, radius in (
            (1, RING_RADIUS + LANE_WIDTH / 2),
            (2, RING_RADIUS - LANE_WIDTH / 2),
        ):  # Lane 0 is the pavement.
            lane_pair = f'fromLane="{lane}" toLane="{lane}"'
            shape = _format_arc(radius, 90 * arm - 27, 90 * arm + 27)
            connections += [
                f'<connection from="entry{arm}" to="ring{arm}" {lane_pair} speed="6" '
                'visibility="20"/>',
                f'<connection from="{previous_ring}" to="ring{arm}" {lane_pair} shape="{shape}"/>',
                f'<connection from="{previous_ring}" to="exit{arm}" {lane_pair} speed="6.5"/>',
            ]
    options: dict[str, object] = {
        "node-files": _write_xml(directory / "roundabout.nod.xml", "nodes", nodes),
        "edge-files": _write_xml(directory / "roundabout.edg.xml", "edges", edges),
        "connection-files": _write_xml(
            directory / "roundabout.con.xml", "connections", connections
        ),
        "output-file": directory / "roundabout.net.xml",
        "default.lanenumber": 2,
        "default.lanewidth": LANE_WIDTH,
        "default.disallow": "pedestrian",
        "junctions.internal-link-detail": 16,
        "no-turnarounds": "true",
        "offset.disable-normalization": "true",
    }
    process = subprocess.run(_build_command("netconvert", options), capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"SUMO's netconvert failed: {process.stderr.strip()}")
    # netconvert gives the lanes of an edge one length, which shortens gaps on the inner lane.
    network = ElementTree.parse(directory / "roundabout.net.xml")
    for element in network.iter("lane"):
        if element.attrib["id"].startswith("ring"):
            element.set(
                "length", f"{np.hypot(*np.diff(_parse_shape(element), axis=0).T).sum():.2f}"
            )
    network.write(directory / "roundabout.net.xml")
    return directory / "roundabout.net.xml"


def _write_demand(directory: Path, duration: float) -> Path:
    # Vehicles select their lane on the approach and keep it, as on a marked two-lane roundabout.
    lines = ['<vTypeDistribution id="traffic">']
    for name, (kind, length, width, fraction) in VEHICLE_TYPES.items():
        lines.append(
            f'<vType id="{name}" vClass="{kind}" length="{length}" width="{width}" '
            f'probability="{fraction}" sigma="0.2" decel="3" minGap="2.2" tau="0.9" '
            'jmTimegapMinor="0.5" impatience="0.3" '
            'lcStrategic="-1" lcSpeedGain="0" lcKeepRight="0" lcCooperative="-1"/>'
        )
    lines.append("</vTypeDistribution>")
    lines.append(
        '<vType id="pedestrian" vClass="pedestrian" length="{}" width="{}"/>'.format(
            *PEDESTRIAN_SIZE
        )
    )
    for arm in range(4):
        for quarters, lane, fraction in (1, 1, 0.35), (2, 1, 0.3), (2, 2, 0.12), (3, 2, 0.23):
            edges = " ".join(get_route_edges(arm, (arm + quarters) % 4))
            lines.append(
                f'<flow id="v{arm}{quarters}{lane}" type="traffic" end="{duration}" '
                f'period="exp({fraction * VEHICLES_PER_HOUR / 4 / 3600:.6f})" '
                f'departLane="{lane}" departSpeed="max"><route edges="{edges}"/></flow>'
            )
        walks = (  # Over the crossing, and around the corner; positions in metres along the edges.
            (f"approach{arm}", 58, f"away{arm}", 34),
            (f"approach{arm}", 58, f"away{(arm + 1) % 4}", 34),
        )
        for index, (source, start, target, finish) in enumerate(walks):
            lines.append(
                f'<personFlow id="p{arm}{index}" type="pedestrian" end="{duration}" '
                f'period="exp({PEDESTRIANS_PER_HOUR / 8 / 3600:.6f})" departPos="{start}">'
                f'<walk from="{source}" to="{target}" arrivalPos="{finish}"/></personFlow>'
            )
    return _write_xml(directory / "roundabout.rou.xml", "routes", lines)
