"""Select the player for a scene or for a recording."""

from collections.abc import Iterable
from typing import Any

import xarray as xr

from cpcore.datatypes.report import Report
from cpcore.plot.explorer.player import Player
from cpcore.plot.explorer.recording_player import RecordingPlayer
from cpcore.plot.explorer.scene_player import ScenePlayer
from cpcore.study.arguments import FusionSpec

Source = xr.Dataset | Iterable[Report]


def create_player(scene: Source, fusion: FusionSpec, **options: Any) -> Player:
    if isinstance(scene, xr.Dataset):
        return ScenePlayer(scene, fusion, **options)
    if isinstance(scene, str) or not isinstance(scene, Iterable):
        raise ValueError(
            "scene must be a result of read_scene or a list of reports from read_reports, "
            f"got {type(scene).__name__}"
        )
    return RecordingPlayer(scene, fusion, **options)
