"""The explorer in a notebook: controls above one or two maps."""

import threading
import traceback
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import numpy as np
import traitlets
from IPython.display import display
from PIL import Image

from cpcore.perception.result import Fused
from cpcore.plot.animation import write_animation
from cpcore.plot.canvas import encode_png
from cpcore.plot.explorer import captions, rendering
from cpcore.plot.explorer.composition import compose_panels
from cpcore.plot.explorer.controls import Controls
from cpcore.plot.explorer.player import Player
from cpcore.plot.explorer.view import LAYERS
from cpcore.plot.html import render_image
from cpcore.study.loop import Outcome
from cpcore.utils.files import PathLike

MAP_SIZE = 720  # px of a map's image, which the page scales down


class MapsWidget(anywidget.AnyWidget):
    """Displays the maps and their text, and sends back clicks and the removal of its view."""

    _esm = Path(__file__).with_name("maps.js").read_text(encoding="utf-8")
    _css = Path(__file__).with_name("maps.css").read_text(encoding="utf-8")

    panels = traitlets.List[dict[str, Any]]().tag(sync=True)
    legend = traitlets.List[Any]().tag(sync=True)
    notices = traitlets.List[str]().tag(sync=True)
    error = traitlets.Unicode().tag(sync=True)
    snapshot_class = traitlets.Unicode().tag(sync=True)  # of the static image that it hides


class Explorer:
    """The result of `explore`. A notebook displays it, and code may also drive it."""

    def __init__(self, player: Player) -> None:
        self._player, self.view = player, player.initial_view
        self._lock = threading.RLock()  # Jupyter may run a callback concurrently with a cell.
        self._zoom_center = self.view.cell
        self.maps = MapsWidget()
        self.maps.snapshot_class = f"cpcore-snapshot-{self.maps.model_id}"
        self.maps.on_msg(self._handle_message)
        self.controls = Controls(player, self._apply_changes)
        self.widget = widgets.VBox([*self.controls.rows, self.maps]).add_class("cpcore-explorer")
        self._warm_up()
        self.set()

    def set(self, **changes: Any) -> None:
        """Set controls, by the names that `explore` takes. `fusion` names one method or two."""
        self._apply_changes(None, **changes)

    @property
    def fused(self) -> dict[str, Fused]:
        """The `Fused` result of each displayed method."""
        return {outcome.fusion: outcome.fused for outcome in self.outcomes}

    @property
    def outcomes(self) -> list[Outcome]:
        """The step loop's outcome for each map, with its reports and ground truth."""
        with self._lock:
            return self._player.compute_outcomes(self.view)

    def picture(self) -> Image.Image:
        """Return the displayed maps, with captions, as one image."""
        with self._lock:
            return compose_panels(self._player, self.view, self._zoom_center)

    def animate(self, path: PathLike, duration: float = 5.0) -> Path:
        """Save the next `duration` seconds with the current controls to a .gif, .webp or .png."""
        with self._lock:
            player = self._player.copy()
            return write_animation(player, self.view, path, duration, self._zoom_center)

    def _ipython_display_(self) -> None:
        """Display the widget, and a snapshot that it hides while the kernel is alive."""
        image = self.picture()
        text = f"Explorer: {captions.describe_experiment(self._player, self.view)}"
        png = encode_png(image.quantize())
        html = render_image(png, image.width, text, self.maps.snapshot_class)
        bundle = self.widget._repr_mimebundle_() | {"text/plain": "Run this cell for the controls."}
        display(bundle, raw=True)
        display({"text/html": html, "image/png": png, "text/plain": text}, raw=True)

    def _warm_up(self) -> None:
        """Load the compiled kernels now, so that no control is slow on first use."""
        player = self._player.copy()
        grid = player.get_grid(player.find_tick(self.view.time))
        view = self.view.replace(fusion=("robust", "overwrite"), latency=0.1, cell=grid.center)
        if player.is_simulated:
            view = view.replace(fault="invent", realistic=not view.realistic)
        for outcome in player.compute_outcomes(view):
            captions.describe_outcome(player, view, outcome)
        window = rendering.compute_window(grid, 1, None, MAP_SIZE)
        for layer in LAYERS:
            rendering.render_map(player, view.replace(layer=layer), outcome, window)

    def _apply_changes(self, active_control: str | None, **changes: Any) -> None:
        """Redraw after the user changed `active_control`, or, if it is None, after `set`."""
        with self._lock:
            last_zoom, self.view = self.view.zoom, self._player.update_view(self.view, **changes)
            recenters = active_control == "zoom" or (active_control is None and "cell" in changes)
            if recenters or self.view.zoom != last_zoom:
                self._zoom_center = self.view.cell
            self.controls.update(self.view, active_control)
            try:
                self._draw_maps()
            except Exception as error:  # From a callback it would reach only Jupyter's log.
                self.controls.pause()
                summary = f"{type(error).__name__}: {error}".splitlines()[0]
                self.maps.error = f"{summary}\n{traceback.format_exc()}"
                if active_control is None:
                    raise

    def _handle_message(self, _: MapsWidget, message: dict[str, Any], buffers: Any) -> None:
        """Handle an event. A click has `x` and `y` as fractions of the map from its top left."""
        if message["event"] == "remove":  # The output was cleared, but the play timer runs on.
            self.controls.pause()
        elif message["event"] == "clear":
            self._apply_changes("cell", cell=None)
        else:
            grid = self._player.get_grid(self._player.find_tick(self.view.time))
            window = rendering.compute_window(grid, self.view.zoom, self._zoom_center, MAP_SIZE)
            offset = np.array([message["x"] - 0.5, 0.5 - message["y"]]) * window.size
            point = np.clip(window.center + offset, grid.extent[::2], grid.extent[1::2])
            row, column = grid.index(*point)
            control = "zoom" if message["event"] == "dblclick" else "cell"
            self._apply_changes(control, cell=(grid.x[column], grid.y[row]))

    def _draw_maps(self) -> None:
        player, view, maps = self._player, self.view, self.maps
        outcomes = player.compute_outcomes(view)
        grid = outcomes[0].fused.grid
        window = rendering.compute_window(grid, view.zoom, self._zoom_center, MAP_SIZE)
        panels = [
            captions.describe_outcome(player, view, outcome)
            | {
                "png": encode_png(rendering.render_map(player, view, outcome, window)),
                "labels": rendering.list_labels(player, view, outcome, window),
            }
            for outcome in outcomes
        ]
        with maps.hold_sync():
            maps.panels, maps.error = panels, ""
            maps.legend = rendering.list_legend_entries(player, view, outcomes[0])
            maps.notices = captions.list_notices(player, view, outcomes[0])
