"""A real vehicle among virtual traffic."""

from cpcore.hybrid.anchor import Anchor
from cpcore.hybrid.gnss_simulation import broadcast, simulate_log
from cpcore.hybrid.recording import load, replay
from cpcore.hybrid.results import scores, summary
from cpcore.hybrid.session import run
from cpcore.hybrid.vehicle import Vehicle
from cpcore.world.simulators import Carla, Replay, Simulator, Site, Sumo, with_twin

__all__ = [
    "Anchor",
    "Carla",
    "Replay",
    "Simulator",
    "Site",
    "Sumo",
    "Vehicle",
    "broadcast",
    "load",
    "replay",
    "run",
    "scores",
    "simulate_log",
    "summary",
    "with_twin",
]
