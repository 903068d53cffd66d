"""Compute the runs of a sweep in batches, where its settings allow that."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from cpcore.datatypes.layouts import OWN_INDEX_COLUMN
from cpcore.study.batch import cpu
from cpcore.study.batch.arrays import Batch, BatchBuilder
from cpcore.study.link import create_link
from cpcore.study.loop import is_plain_method
from cpcore.study.metrics.cells import CELLS, COUNTS, FRAMES, POSE_SQUARES, POSES
from cpcore.study.run import RunKey, RunTotals, SweepPlan
from cpcore.utils.cuda import has_gpu
from cpcore.utils.parallel import get_worker_count
from cpcore.utils.validation import FloatArray

# A batch holds whole windows, and two bit planes per observer and condition, so these limits
# bound its memory.
MAX_WINDOW = 1000  # frames
MAX_PLANE_CELLS = 10**9  # cells times observers times conditions

# The estimates behind backend="auto". docs/performance.md has the measurements.
CPU_FRAME_RATE = 5_000  # scored frames per second and core
GPU_FRAME_RATE = 100_000
GPU_START_TIME = 2.0  # s to import numba-cuda, create a context and load the kernels

BatchResult = tuple[Batch, np.ndarray, FloatArray]  # A batch, its counts and its estimated poses.


def find_unbatched_feature(plan: SweepPlan) -> str | None:
    """Return what in `plan` needs the per-frame loop, or None if it can be batched."""
    variants = plan.variants
    has_link = plan.link is not None or any(create_link(each, 0) for each in variants)
    observer_count = plan.min_agent_count + max(len(each.roadside) for each in variants)
    plane_cells = max(scenario.grid.cells for scenario in plan.scenarios) ** 2 * observer_count
    plane_cells *= len(plan.noise) * len(plan.methods)
    features = {
        "a method other than plain log odds": not all(map(is_plain_method, plan.methods.values())),
        "penetration_rate": plan.agent_dimension != "agents",
        "metrics or coverage_region": not plan.has_default_counts,
        "a channel or link": has_link,
        "a detector or GNSS model other than the paper's": not all(
            each.is_paper_world for each in variants
        ),
        "faults or pose_error": any(each.faults or any(each.pose_error) for each in variants),
        'frame="ego"': any(each.frame == "ego" for each in variants),
        "this many cells, agents, noise levels and methods": plane_cells > MAX_PLANE_CELLS,
        f"a window of over {MAX_WINDOW} frames": any(
            min(each.window, each.frames) > MAX_WINDOW for each in variants
        ),
    }
    return next((name for name, is_present in features.items() if is_present), None)


def select_backend(plan: SweepPlan, backend: str, seed_count: int, workers: int | None) -> str:
    """Resolve `backend`, "cuda" or "auto", to the one that computes `plan`."""
    feature = find_unbatched_feature(plan)
    if backend == "cuda":
        if feature:
            message = f'backend="cuda" does not support {feature}, so this sweep runs on the CPU'
            warnings.warn(message, stacklevel=3)
        return "cpu" if feature else "cuda"
    frame_count = seed_count * sum(settings.frames for settings in plan.variants)
    frame_count *= len(plan.methods) * len(plan.agent_sets) * len(plan.noise)
    process_count = get_worker_count(min(seed_count * len(plan.variants), workers or 2**31))
    cpu_time = frame_count / (CPU_FRAME_RATE * process_count)
    is_faster = GPU_START_TIME + frame_count / GPU_FRAME_RATE < cpu_time
    return "cuda" if is_faster and not feature and has_gpu() else "cpu"


def score_batched_run(plan: SweepPlan, run: RunKey) -> RunTotals:
    """Return the same totals as `run.score_run`."""
    ((_, totals),) = score_batched_runs(plan, [run])
    return totals


def score_batched_runs(plan: SweepPlan, runs: list[RunKey]) -> Iterator[tuple[RunKey, RunTotals]]:
    """Yield each of `runs` with its totals. A batch may span several seeds of one variant."""
    for variant, group in groupby(runs, key=lambda run: run[0]):
        builder, seeds = BatchBuilder(plan, variant), [seed for _, seed in group]
        if plan.backend == "cuda":
            results = _score_on_gpu(builder, seeds)
        else:
            batches = builder.iterate_batches(seeds, cpu.MIN_BATCH_FRAMES)
            results = ((batch, *cpu.score_batch(batch)) for batch in batches)
        for seed, parts in groupby(_sum_by_seed(results), key=lambda part: part[0]):
            counts = np.sum([part for _, part in parts], axis=0)
            links: list[dict[str, float]] = [{} for _ in plan.agent_sets for _ in plan.noise]
            yield (variant, seed), RunTotals(np.moveaxis(counts, 2, 0), links)


def _score_on_gpu(builder: BatchBuilder, seeds: list[int]) -> Iterator[BatchResult]:
    """Build each batch on the host while the GPU computes the previous one."""
    from cpcore.study.batch import cuda

    batches = builder.iterate_batches(seeds, cuda.MIN_BATCH_FRAMES)
    following = next(batches, None)
    while (batch := following) is not None:
        wait_for_result = cuda.start_batch(batch)
        following = next(batches, None)
        yield batch, *wait_for_result()
        del wait_for_result  # Frees the device memory.


def _sum_by_seed(results: Iterable[BatchResult]) -> Iterator[tuple[int, FloatArray]]:
    """Yield the (agent sets, noise levels, methods, COUNTS) sums of each seed in each batch."""
    for batch, cell_counts, poses in results:
        experiment, (frame_count, observer_count, _) = batch.experiment, batch.true_poses.shape
        shape = frame_count, len(experiment.set_sizes), len(batch.paths.noise), -1
        counts = np.zeros((*shape[:3], len(experiment.models), len(COUNTS)))
        counts[..., :CELLS] = cell_counts.reshape(*shape, CELLS)
        counts[..., CELLS], counts[..., FRAMES] = experiment.cells**2, 1

        errors = (
            poses.reshape(frame_count, observer_count, shape[2], 3) - batch.true_poses[:, :, None]
        )
        is_vehicle = batch.frames.observers[:, experiment.header_rows[:-1], OWN_INDEX_COLUMN] >= 0
        is_scored = is_vehicle[:, None] & (
            np.arange(observer_count) < experiment.set_sizes[:, None]
        )
        counts[..., POSE_SQUARES] = (is_scored @ (errors[..., :2] ** 2).sum(axis=-1))[..., None]
        counts[..., POSES] = is_scored.sum(axis=-1)[..., None, None]

        start = 0
        for seed, frames in groupby(batch.seeds):
            stop = start + len(list(frames))
            yield seed, counts[start:stop].sum(axis=0)
            start = stop
