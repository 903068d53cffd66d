"""Score methods over agent counts or penetration rates, noise levels, seeds and any setting."""

import itertools
import json
import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import Method
from cpcore.study.agent_selection import Actor
from cpcore.study.arguments import (
    FusionSpec,
    resolve_methods,
    validate_agent_counts,
    validate_axis_values,
    validate_noise_levels,
    validate_penetration_rates,
)
from cpcore.study.batch.runs import (
    find_unbatched_feature,
    score_batched_run,
    score_batched_runs,
    select_backend,
)
from cpcore.study.link import Link
from cpcore.study.metrics.scorer import compute_scores, validate_metrics
from cpcore.study.run import RunKey, RunTotals, SweepPlan, score_run
from cpcore.study.scenario import Scenario
from cpcore.study.settings import Settings, resolve_settings
from cpcore.study.variants import (
    SETTING_FIELDS,
    SweptSettings,
    expand_variants,
    reject_ignored_settings,
)
from cpcore.utils import validation
from cpcore.utils.cuda import BACKENDS, require_gpu
from cpcore.utils.files import PathLike
from cpcore.utils.parallel import map_on_cluster, map_on_processes
from cpcore.version import __version__
from cpcore.world.road_surface import compute_road_mask
from cpcore.world.scene import scene_hash

RESULT_FORMAT = 1
DEFAULT_AGENT_COUNTS = (1, 3, 6)


def sweep(
    scene: xr.Dataset,
    agents: int | Iterable[int] | None = None,
    noise: float | Iterable[float] = (0, 0.5, 1, 1.5, 2),
    seeds: int | Iterable[int] = range(10),
    fusion: FusionSpec = ("paper",),
    settings: Settings | None = None,
    *,
    penetration_rate: float | Iterable[float] | None = None,
    metrics: str | Iterable[str] = (),
    coverage_region: str = "grid",
    grid: Grid | None = None,
    ego: Actor | None = None,
    connected: Iterable[Actor] | None = None,
    link: Link | None = None,
    backend: str = "auto",
    workers: int | None = None,
    client: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    **changes: Any,
) -> xr.Dataset:
    """Return the scores over (fusion, agents, noise, seed), pooled over each seed's frames.

    agents: numbers of connected vehicles; by default (1, 3, 6), limited to what the scene has.
    penetration_rate: probabilities that a vehicle is connected. This dimension replaces `agents`.
    noise: total GNSS σ per axis in metres, before the filter.
    seeds: the seeds, or their number.
    fusion: names, `Method`s or functions; a dict gives them labels.
    changes: fields of `Settings`. A list of values adds a dimension; a dict gives them labels.
    metrics: additional scores. "objects" adds AP, HOTA, MOTA, identity switches and GOSPA. "kinds"
        adds the awareness of vehicles, cyclists and pedestrians, as `penetration_rate` does.
    coverage_region: the cells that count for `coverage`: "grid", or the "road" of the scene's map.
    ego, connected: actors of the scene to use as the ego, and as the only other agents.
    link: `link(reports, time) -> reports`, applied after the channel; each window copies it.
    backend: "cpu", "cuda", or "auto" for the faster. The GPU runs the paper's method and world.
    workers: the number of processes; by default one per core, or one if custom code is involved.
    client: a `dask.distributed` client to run on instead.
    checkpoint: a directory that stores each completed run, from which the same sweep resumes.
    """
    if validation.check_choice("backend", backend, BACKENDS) == "cuda" and client is None:
        require_gpu()
    swept, variants = expand_variants(resolve_settings(settings), changes)
    reject_ignored_settings(variants, grid, connected is None and penetration_rate is None)
    if isinstance(seeds, int | np.integer):
        seeds = range(validation.check_integer("seeds", seeds, 1))
    seeds = validate_axis_values("seeds", seeds, partial(validation.check_integer, low=0))
    methods, noise = resolve_methods(fusion), validate_noise_levels(noise)
    metrics = validate_metrics(metrics, needs_kinds=penetration_rate is not None)
    validation.check_choice("coverage_region", coverage_region, ("grid", "road"))
    if link is not None and not callable(link):
        raise ValueError(f"link must be a function of (reports, time), got {link!r}")

    connected = list(connected) if isinstance(connected, Iterator) else connected
    layouts = {(v.grid_size, v.cell_size, v.grid_center): v for v in variants}
    by_layout = {key: Scenario(scene, each, grid, ego, connected) for key, each in layouts.items()}
    scenarios = [by_layout[v.grid_size, v.cell_size, v.grid_center] for v in variants]
    dimension, agent_sets = _resolve_agent_sets(agents, penetration_rate, scenarios)
    regions = {
        each.grid: compute_road_mask(scene, each.grid.x, each.grid.y[:, None])
        for each in by_layout.values()
        if coverage_region == "road"
    }
    plan = SweepPlan(
        variants, scenarios, methods, dimension, agent_sets, noise, link, "cpu", metrics, regions
    )
    if workers is not None:
        validation.check_integer("workers", workers, 1)
    if backend == "cuda" or (backend == "auto" and client is None):
        plan = replace(plan, backend=select_backend(plan, backend, len(seeds), workers))
    agent_count = plan.min_agent_count if plan.agent_dimension == "agents" else math.inf
    for variant in plan.variants:
        plan.scenarios[0].reject_inactive_faults(variant, agent_count)
    attributes: dict[str, Any] = _describe_plan(plan, swept) | {
        "scene": str(scene.attrs.get("name", "")),
        "scene_hash": scene_hash(scene),
        "dropped_frames": _warn_of_dropped_frames(plan),
    }

    runs = list(itertools.product(range(len(variants)), seeds))
    store = None
    if checkpoint is not None:
        from cpcore.study.checkpoint import Checkpoint

        store = Checkpoint(checkpoint, plan, attributes["scene_hash"])
    completed = store.load(runs) if store else {}
    results = _compute_runs(plan, [run for run in runs if run not in completed], workers, client)
    bar_options = {"initial": len(completed), "unit": "run"} | (
        {} if progress else {"disable": True}
    )
    for run, totals in tqdm(results, "sweep", len(runs), **bar_options):
        completed[run] = totals
        if store:
            store.save(run, totals)
    table = _create_table(plan, swept, seeds, [completed[run] for run in runs])
    return table.assign_attrs(attributes)


def _resolve_agent_sets(
    agents: Any, penetration_rate: Any, scenarios: list[Scenario]
) -> tuple[str, tuple[float, ...]]:
    """Return the name and the labels of the dimension that varies the agents."""
    max_count = min(int(scenario.available_agent_counts.max()) for scenario in scenarios)
    candidates = scenarios[0].candidates
    counts = None if agents is None else validate_agent_counts(agents, 0)
    needs_no_vehicle = counts == (0,) or (candidates.is_closed and not candidates.ranks)
    if not max_count and (candidates.ego is not None or not needs_no_vehicle):
        raise ValueError(
            f"no frame of the scene has a vehicle, or the named ego, on {scenarios[0].grid}: move "
            "the grid with grid_center, or name other road users as agents with connected"
        )
    if penetration_rate is not None:
        return "penetration_rate", validate_penetration_rates(penetration_rate, agents)
    if counts is None:
        counts = tuple(sorted({min(count, max_count) for count in DEFAULT_AGENT_COUNTS}))
        if counts != DEFAULT_AGENT_COUNTS:
            message = f"the grid has at most {max_count} candidate agents, so agents is {counts}"
            warnings.warn(message, stacklevel=3)
    elif max(counts) > max_count:
        raise ValueError(
            f"agents must be at most {max_count} (the maximum number of candidate agents on the "
            f"grid in any frame), got {max(counts)}"
        )
    return "agents", counts


def _warn_of_dropped_frames(plan: SweepPlan) -> float:
    """Return the largest fraction of the non-empty frames that a variant cannot score."""
    frame_count = len(plan.scenarios[0].timeline.occupied_ticks)
    usable_count = min(len(each.find_usable_ticks(plan.min_agent_count)) for each in plan.scenarios)
    fraction, candidates = 1 - usable_count / frame_count, plan.scenarios[0].candidates
    if fraction:
        missing = [] if candidates.ego is None else [f"ego {candidates.ego!r}"]
        if plan.min_agent_count > len(missing) and not candidates.is_closed:
            missing.append(f"{plan.min_agent_count} candidate agents")
        warnings.warn(
            f"{frame_count - usable_count} of {frame_count} frames ({fraction:.0%}) are dropped: "
            f"the scores describe only those with {' and '.join(missing)} on the grid",
            stacklevel=3,
        )
    return fraction


def _compute_runs(
    plan: SweepPlan, runs: list[RunKey], workers: int | None, client: Any
) -> Iterator[tuple[RunKey, RunTotals]]:
    compute_run = score_run if find_unbatched_feature(plan) else score_batched_run
    if client is not None:
        if workers is not None:
            raise ValueError(
                f"workers has no effect with client: remove one, got workers={workers}"
            )
        return map_on_cluster(compute_run, plan, runs, client)
    if plan.backend == "cuda":
        return score_batched_runs(plan, runs)
    has_custom_code = (
        plan.link is not None
        or any(settings.has_custom_model for settings in plan.variants)
        or not all(isinstance(method, Method) for method in plan.methods.values())
    )
    if workers is None and has_custom_code:
        workers = 1  # In another process, the side effects of custom code would be lost.

    def warm_up() -> None:
        variants = [replace(settings, frames=1, run_in=0.1) for settings in plan.variants]
        for index in {0, len(variants) - 1}:
            compute_run(replace(plan, variants=variants), (index, 0))

    return map_on_processes(compute_run, plan, runs, workers, warm_up)


def _create_table(
    plan: SweepPlan, swept: SweptSettings, seeds: tuple[int, ...], runs: list[RunTotals]
) -> xr.Dataset:
    inner = {"fusion": plan.methods, plan.agent_dimension: plan.agent_sets, "noise": plan.noise}
    coords = {name: list(labels) for name, labels in (swept | {"seed": seeds} | inner).items()}
    shape = tuple(len(labels) for labels in coords.values())
    counts = np.array([run.counts for run in runs]).reshape(*shape, -1)
    variables = compute_scores(counts, plan.metrics)
    if "frames" in swept:  # A variable cannot have the name of a dimension.
        variables["scored_frames"] = variables.pop("frames")
    for name in dict.fromkeys(name for run in runs for link in run.links for name in link):
        totals = np.array([[link.get(name, 0) for link in run.links] for run in runs])
        totals = totals.reshape(*shape[:-3], 1, *shape[-2:])  # All methods share a link.
        variables[f"link_{name}"] = np.broadcast_to(totals, shape).copy()
    table = xr.Dataset({name: (tuple(coords), v) for name, v in variables.items()}, coords)
    for name in {"noise", "pose_rmse", "gospa"} & set(table.variables):
        table[name].attrs["units"] = "m"
    for name, values in swept.items():
        unit = SETTING_FIELDS[name].metadata["unit"]
        if all(isinstance(label, float) for label in values):
            table[name].attrs["units"] = unit.partition(",")[0]
    return table.transpose(*inner, *swept, "seed")


def _describe_plan(plan: SweepPlan, swept: SweptSettings) -> dict[str, Any]:
    """Return the attributes that record how the table was computed."""
    scenario, candidates = plan.scenarios[0], plan.scenarios[0].candidates
    record = {name: getattr(plan.variants[0], name) for name in SETTING_FIELDS}
    record |= {name: list(values.values()) for name, values in swept.items()}
    record |= {"fusion": plan.methods, "link": plan.link, "grid": scenario.grid}
    record["coverage_region"] = "road" if plan.regions else "grid"
    record["ego"] = candidates.ego
    record["connected"] = list(candidates.ranks) if candidates.is_closed else None
    return {
        "settings": json.dumps(record, default=serialize_for_json),
        "backend": plan.backend,
        "cpcore_version": __version__,
        "result_format": RESULT_FORMAT,
    }


def serialize_for_json(value: Any) -> Any:
    """Return the JSON representation of a method, a link or another object."""
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return getattr(value, "__qualname__", type(value).__qualname__)
