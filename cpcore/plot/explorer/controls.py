"""The explorer's sliders and menus, synchronized with a `View`."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from cpcore.plot.explorer.player import Player
from cpcore.plot.explorer.view import LAYERS, MAX_ZOOM, OVERLAYS, View
from cpcore.world.faults import FAULT_KINDS

FAULT_LABELS = {
    "invent": "invents a car",
    "omit": "omits an object",
    "jump": "position jumps",
    "freeze": "sensor freezes",
}
LAYER_TOOLTIPS = {
    "probability": "The probability that each cell is occupied",
    "reliability": "The method's own probability that each cell is classified correctly",
    "conflicts": "Where agents agree and disagree",
    "errors": "The fused grid against the ground truth",
    "agent": "One agent's classification of each cell",
}
EMPTY_OPTION = ()  # A Dropdown takes None to mean that nothing is selected.


class Controls:
    """Calls `on_change(name, **changes)` whenever the user changes the control `name`."""

    def __init__(self, player: Player, on_change: Callable[..., None]) -> None:
        self._player, self._on_change, self._is_updating = player, on_change, False
        last_tick, methods = len(player.times) - 1, [(name, name) for name in player.methods]
        faults = [("none", EMPTY_OPTION), *((FAULT_LABELS[kind], kind) for kind in FAULT_KINDS)]
        self.widgets: dict[str, Any] = {
            "time": widgets.IntSlider(max=last_tick, readout=False),
            "zoom": widgets.IntSlider(description="Zoom", min=1, max=MAX_ZOOM),
            "agents": widgets.IntSlider(description="Agents", min=1, max=12),
            "noise": widgets.FloatSlider(
                description="GNSS σ (m)", max=5, step=0.1, readout_format=".1f"
            ),
            "latency": widgets.FloatSlider(description="Latency (s)", max=0.9, step=0.05),
            "loss": widgets.FloatSlider(description="Loss", max=1, step=0.05, readout_format=".0%"),
            "method": widgets.Dropdown(description="Method", options=methods),
            "beside": widgets.Dropdown(
                description="Beside", options=[("–", EMPTY_OPTION), *methods]
            ),
            "fault": widgets.Dropdown(description="Fault", options=faults),
            "faulty": widgets.Dropdown(description="in agent"),
            "realistic": widgets.Checkbox(
                description="Realistic world",
                indent=False,
                tooltip="False positives, scores, persistent errors and GNSS drift",
            ),
            "layer": widgets.ToggleButtons(
                options=[(layer.capitalize(), layer) for layer in LAYERS],
                tooltips=[LAYER_TOOLTIPS[layer] for layer in LAYERS],
                style={"button_width": "auto"},
            ),
            "viewer": widgets.Dropdown(tooltip="The agent whose evidence is shown"),
            **{n: widgets.Checkbox(description=n.capitalize(), indent=False) for n in OVERLAYS},
        }
        interval = round(1000 * player.period)
        self._play = widgets.Play(max=last_tick, interval=interval, show_repeat=False)
        self._clock = widgets.Label()
        self._link = widgets.jslink((self._play, "value"), (self.widgets["time"], "value"))
        for name, widget in self.widgets.items():
            widget.add_class(f"cpcore-{name}")
            widget.disabled = name in player.disabled_controls
            widget.observe(lambda _, name=name: self._handle_change(name), "value")
        get = self.widgets.__getitem__
        self.rows = [
            _create_row("timeline", self._play, get("time"), self._clock, get("zoom")),
            _create_row("experiment", *map(get, ("agents", "noise", "latency", "loss"))),
            _create_row(
                "experiment", *map(get, ("method", "beside", "fault", "faulty", "realistic"))
            ),
            _create_row("drawing", *map(get, ("layer", "viewer", *OVERLAYS))),
        ]

    def update(self, view: View, active_control: str | None = None) -> None:
        """Set the controls to `view`, except `active_control`, which the user may be dragging."""
        controls, values = self.widgets, vars(view) | {"time": self._player.find_tick(view.time)}
        values["method"], values["beside"] = (*view.fusion, EMPTY_OPTION)[:2]
        values["fault"] = view.fault or EMPTY_OPTION
        self._is_updating = True
        try:
            for name in "agents", "noise", "latency":
                controls[name].max = max(controls[name].max, values[name])
            for name in "faulty", "viewer":
                numbers = tuple(range(1, max(view.agents, values[name]) + 1))
                if controls[name].options != numbers:
                    controls[name].options = numbers
            for name in controls.keys() - {active_control}:
                controls[name].value = values[name]
            if active_control is None:
                self._play.value = values["time"]
        finally:
            self._is_updating = False
        controls["faulty"].disabled = view.fault is None
        controls["viewer"].disabled = view.layer != "agent"
        self._clock.value = f"{view.time:.1f} s"

    def pause(self) -> None:
        self._play.playing = False

    def _handle_change(self, name: str) -> None:
        if self._is_updating:
            return
        value = self.widgets[name].value
        if name == "time":
            self._on_change(name, time=float(self._player.times[value]))
        elif name in ("method", "beside"):
            selected = self.widgets["method"].value, self.widgets["beside"].value
            self._on_change(name, fusion=[each for each in selected if each != EMPTY_OPTION])
        else:
            self._on_change(name, **{name: None if value == EMPTY_OPTION else value})


def _create_row(name: str, *children: widgets.Widget) -> widgets.Box:
    return widgets.Box(children).add_class(f"cpcore-{name}")
