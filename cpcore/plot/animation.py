"""Save the explorer's maps as an animation. This needs no extra."""

from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image

from cpcore.plot.explorer.composition import compose_panels
from cpcore.plot.explorer.factory import Source, create_player
from cpcore.plot.explorer.player import Player
from cpcore.plot.explorer.view import Point, View
from cpcore.study.arguments import FusionSpec
from cpcore.utils import validation
from cpcore.utils.files import PathLike, write_atomically

MAX_DURATION = 120.0  # s; every frame is held in memory until the file is written
PALETTE_SIZE = 127
FORMAT_OPTIONS: dict[str, dict[str, Any]] = {".gif": {}, ".png": {}, ".webp": {"lossless": True}}


def animate(
    scene: Source,
    path: PathLike,
    fusion: FusionSpec = ("paper", "robust"),
    *,
    duration: float = 5.0,
    **options: Any,
) -> Path:
    """Write `duration` seconds to a .gif, .webp or .png file that plays in real time.

    `scene`, `fusion` and `options` are those of `explore`, with `time` as the start.
    """
    player = create_player(scene, fusion, **options)
    return write_animation(player, player.initial_view, path, duration, player.initial_view.cell)


def write_animation(
    player: Player, view: View, path: PathLike, duration: float, zoom_center: Point | None
) -> Path:
    """Write the frames from `view.time` for `duration` seconds, or up to the last one."""
    path = Path(path).expanduser()
    suffix = validation.check_choice("path's suffix", path.suffix.lower(), tuple(FORMAT_OPTIONS))
    duration = validation.check_number("duration", duration, 0, MAX_DURATION)
    frame_count = max(round(duration / player.period), 1)
    times = player.times[player.find_tick(view.time) :][:frame_count].tolist()
    with write_atomically(path) as temporary_path:
        images = (compose_panels(player, view.replace(time=time), zoom_center) for time in times)
        first_image = next(images)
        # One palette keeps the file small. MAXCOVERAGE keeps rare colours, such as the legend's.
        palette = first_image.quantize(PALETTE_SIZE, Image.Quantize.MAXCOVERAGE, kmeans=1)
        first_frame, *other_frames = (
            image.quantize(palette=palette, dither=Image.Dither.NONE)
            for image in chain([first_image], images)
        )
        first_frame.save(
            temporary_path,
            save_all=True,
            append_images=other_frames,
            duration=round(1000 * player.period),
            loop=0,
            **FORMAT_OPTIONS[suffix],
        )
    return path
