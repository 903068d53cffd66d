"""A run's two datasets, the scene and the result, built from its steps."""

import json
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from cpcore.hybrid.drive import EGO_ID, INPUTS
from cpcore.hybrid.measurement_buffer import FAULTS
from cpcore.study.metrics.scorer import KIND_COUNTS, compute_scores, get_count_dtype
from cpcore.utils.timestamps import TIME_EPSILON
from cpcore.utils.validation import FloatArray
from cpcore.version import __version__
from cpcore.world.scene import make_scene, scene_hash
from cpcore.world.timeline import Frame

FORMAT_VERSION = 1
SETTLING_TIME = 5.0  # s at the start that are not scored, while the filter finds its heading
STATE_COLUMNS = ("x", "y", "yaw", "length", "width", "vx", "vy", "height")
AXES = ["x", "y", "yaw"]
DIMENSIONS = {
    "counts": ("fusion", "agents", "counted"),
    "pose": ("axis",),
    "covariance": ("axis", "axis2"),
}
UNITS = {
    "time": "s",
    "latency": "s",
    "fix_age": "s",
    "input_sigma": "m",
    "last_fix_error": "m",
    "pose_error": "m",
    "pose_sigma": "m",
    "pose_rmse": "m",
}

TimedFault = tuple[float, str]  # time in the run, and a key of FAULTS


class Step(NamedTuple):
    frame: Frame
    inputs: FloatArray  # The rows that the real vehicle's filter took in this step.
    values: dict[str, Any]


def scores(counts: xr.DataArray) -> xr.Dataset:
    """Return the metrics of `result.counts`, or of any sum of it over time.

    Counts are read by label. A metric is NaN if the recording lacks one of its counts.
    """
    metrics = ["kinds"] if KIND_COUNTS[0] in counts.counted else []
    counts = counts.reindex(counted=list(get_count_dtype(metrics).names or ()))
    counts = counts.transpose(..., "counted").astype(float)
    template = counts.isel(counted=0, drop=True)
    values = compute_scores(counts.values, metrics)
    return xr.Dataset(
        {name: template.copy(data=values[name]) for name in values if name != "frames"}
    )


def build_datasets(
    header: dict[str, Any], steps: list[Step], faults: list[TimedFault], ended: str
) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the scene and the result of a journal's `header` and `steps`."""
    scene, result = (
        _build_scene(header, [step.frame for step in steps]),
        build_result(header, steps),
    )
    if ended not in ("silence", "log ended"):  # A log's later faults were never reached.
        faults = [fault for fault in faults if fault[0] <= steps[-1].frame.time]
    _add_faults(result, faults, header["fix_interval"])
    return scene, result.assign_attrs(ended=ended, scene_hash=scene_hash(scene))


def _build_scene(header: dict[str, Any], frames: list[Frame]) -> xr.Dataset:
    states = [np.column_stack([frame.boxes, frame.velocities, frame.heights]) for frame in frames]
    table: dict[str, Any] = dict(zip(STATE_COLUMNS, np.concatenate(states).T, strict=True))
    table["time"] = np.repeat([frame.time for frame in frames], [len(f.actors) for f in frames])
    table["actor"] = [actor for frame in frames for actor in frame.actors]
    table["kind"] = np.concatenate([frame.kinds for frame in frames])
    name = f"hybrid run in {header['attributes']['simulator']}"
    scene = make_scene(table, header["obstacles"], name)
    if header["lanes"]:
        scene["lanes"] = ("lane_point", "xy"), np.array(header["lanes"])
    return scene.assign_attrs(ego=EGO_ID, site=json.dumps(header["site"]))


def build_result(header: dict[str, Any], steps: list[Step]) -> xr.Dataset:
    """Return the values of each step, and the scores pooled over the scored steps."""
    variables = {
        name: (("time", *DIMENSIONS.get(name, ())), np.array([step.values[name] for step in steps]))
        for name in steps[0].values
    }
    coordinates = {"time": [step.frame.time for step in steps], "input": list(INPUTS)}
    result = xr.Dataset(
        variables, coordinates | header["coordinates"] | {"axis": AXES, "axis2": AXES}
    )
    inputs = np.concatenate([step.inputs for step in steps])
    result["inputs"] = ("measurement", "input"), inputs[:, :-1]
    result["input_sigma"] = "measurement", inputs[:, -1]
    result["input_rows"] = "time", [len(step.inputs) for step in steps]
    covariances = result.covariance.values
    result["pose_sigma"] = "time", np.sqrt((covariances[:, 0, 0] + covariances[:, 1, 1]) / 2)
    result["scored"] = _select_scored_steps(result)
    pooled = scores(result.counts.isel(time=result.scored.values).sum("time"))
    result = xr.merge([pooled, result], compat="override", join="exact")
    for name in UNITS.keys() & result.variables:
        result[name].attrs["units"] = UNITS[name]
    return result.assign_attrs(
        header["attributes"], cpcore_version=__version__, hybrid_format=FORMAT_VERSION
    )


def _select_scored_steps(result: xr.Dataset) -> xr.DataArray:
    """Return a mask of the steps with a settled filter, a known twin on the grid and all agents."""
    agent_count, max_connected = int(result.agents.max()), int(result.connected.max())
    if max_connected < agent_count:
        message = f"agents is {agent_count}, but at most {max_connected} vehicles were on the grid"
        warnings.warn(message, stacklevel=6)
    elapsed = result.time - result.time[0].item()
    is_settled = elapsed >= min(SETTLING_TIME, elapsed[-1].item() / 2)
    is_scored = is_settled & ~result.guessed & result.on_grid & (result.connected == max_connected)
    if not is_scored.any():
        advice = "drive for longer" if result.on_grid.any() else "check the anchor"
        warnings.warn(f"no step could be scored, so the scores are NaN: {advice}", stacklevel=6)
    return is_scored


def _add_faults(result: xr.Dataset, faults: list[TimedFault], fix_interval: float) -> None:
    """Add the fault counts of each step, and the stalls by the age of the last fix."""
    times, inputs, kinds = result.time.values, result.inputs.values, list(FAULTS)
    fix_times = np.where(np.isnan(inputs[:, 1]), -np.inf, inputs[:, 0])
    fix_ages = times - np.maximum.accumulate(fix_times)[result.input_rows.values.cumsum() - 1]
    is_stalled = fix_ages > max(1.5 * fix_interval, 0.5)
    counts = np.zeros((len(times), len(kinds) + 1), np.int32)
    for time, kind in faults:
        counts[min(times.searchsorted(time - TIME_EPSILON), len(times) - 1), kinds.index(kind)] += 1
    counts[:, -1] = np.diff(is_stalled.astype(int), prepend=0) > 0
    result["fix_age"] = "time", fix_ages, {"units": UNITS["fix_age"]}
    result["stalled"] = "time", is_stalled
    result["faults"] = xr.DataArray(counts, {"time": times, "fault": [*kinds, "stall"]})


def format_code_span(text: str) -> str:
    """Return a Markdown code span that shows any `text` literally, on one line."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def summary(result: xr.Dataset) -> str:
    """Return a few lines of Markdown on a run's sources, timing and faults."""
    attributes, faults = result.attrs, result.faults.sum("time").to_series()
    fault_list = ", ".join(f"{count} {kind}" for kind, count in faults.items() if count) or "none"
    truth = "the fixes"
    if attributes["reference"]:
        truth = f"the reference {format_code_span(attributes['reference'])}"
    if offset := attributes.get("reference_offset"):
        truth += f", with its clock corrected by {offset:+g} s"
    median, high = np.percentile(result.latency, (50, 99)) * 1000
    return "\n".join(
        [
            f"- Vehicle: {format_code_span(attributes['vehicle'])}"
            + ", **simulated**" * attributes["vehicle_simulated"]
            + ".",
            f"- The twin follows {truth}. The filter gets the fixes "
            f"with {attributes['noise']:g} m of noise added.",
            f"- Anchor: {attributes['anchored']}.",
            f"- Traffic: {format_code_span(attributes['simulator'])}. Sensing is simulated. The "
            f"twin overlapped a road user in {(result.overlaps > 0).mean().item():.1%} of steps.",
            f"- {result.sizes['time']} steps, {int(result.scored.sum())} scored, "
            f"{int(result.paced.sum())} paced in real time; end: {attributes['ended']}.",
            f"- A step took {median:.1f} ms at the median and {high:.1f} ms at the 99th "
            f"percentile; {int(result.missed.sum())} missed their deadline.",
            f"- Stream faults: {fault_list}.",
        ]
    )
