"""Sources of virtual traffic behind one interface, `Simulator`."""

import os
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import xarray as xr

from cpcore.utils.files import PathLike
from cpcore.world.simulators.base import Simulator, Site, with_twin
from cpcore.world.simulators.carla import Carla
from cpcore.world.simulators.replay import Replay
from cpcore.world.simulators.sumo import Sumo

__all__ = ["Carla", "Replay", "Simulator", "Site", "Sumo", "make_simulator", "with_twin"]


def make_simulator(simulator: Simulator | xr.Dataset | PathLike | None) -> Simulator:
    """Return the simulator for a name, a CARLA URL, a `.sumocfg` file or a scene."""
    if isinstance(simulator, Simulator):
        return simulator
    if simulator is None or isinstance(simulator, xr.Dataset):
        return Replay(simulator)
    if isinstance(simulator, str | os.PathLike):
        text = os.fspath(simulator)
        if text.lower() in ("replay", "sumo"):
            return Replay() if text.lower() == "replay" else Sumo()
        if text.lower().startswith("carla://"):
            url = urlsplit(text)
            query = dict(parse_qsl(url.query, keep_blank_values=True))
            center = query.pop("center", None)
            if url.hostname and query in ({}, {"attach": ""}):
                center_values = None if center is None else center.split(",")
                return Carla(
                    url.hostname, url.port or 2000, attach=bool(query), center=center_values
                )
        elif (path := Path(text).expanduser()).exists():
            return Sumo(path) if path.suffix.lower() == ".sumocfg" else Replay(path)
    raise ValueError(
        'simulator must be "replay", "sumo", "carla://HOST:PORT[?attach&center=X,Y]", '
        f"a scene, an existing scene or .sumocfg file, or a Simulator, got {simulator!r}"
    )
