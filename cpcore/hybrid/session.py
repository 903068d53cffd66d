"""A hybrid run, from opening its sources to saving its recording."""

import json
import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import Any

import xarray as xr
from numpy.typing import ArrayLike
from tqdm import tqdm

from cpcore.hybrid.anchor import Anchor, resolve_anchor
from cpcore.hybrid.drive import Drive
from cpcore.hybrid.journal import Journal, read_journal
from cpcore.hybrid.logs import read_log
from cpcore.hybrid.measurement_buffer import TIME_TOLERANCE, MeasurementBuffer
from cpcore.hybrid.pacing import LEAD_IN_DISTANCE, STREAM_TIMEOUT, Pacer, wait_for_fixes
from cpcore.hybrid.recording import check_output_path, get_paths, save_recording
from cpcore.hybrid.reference import align_reference
from cpcore.hybrid.results import Step, TimedFault, build_datasets
from cpcore.hybrid.signals import SignalGuard
from cpcore.hybrid.step import HybridStepper, Setup, WatchCallback, warm_up_kernels
from cpcore.hybrid.streams import Stream
from cpcore.hybrid.vehicle import Source, Vehicle
from cpcore.study.arguments import FusionSpec
from cpcore.study.settings import Settings, resolve_settings
from cpcore.study.variants import reject_ignored_settings
from cpcore.utils import validation
from cpcore.utils.files import PathLike
from cpcore.world.simulators import Simulator, Site, make_simulator
from cpcore.world.simulators.base import STEP_LENGTH


def run(
    vehicle: Vehicle | Source,
    simulator: Simulator | xr.Dataset | PathLike | None = "replay",
    out: PathLike | None = None,
    *,
    reference: Source | None = None,
    anchor: Anchor | ArrayLike | None = None,
    noise: float = 0.0,
    agents: int | Iterable[int] = (1, 6),
    fusion: FusionSpec = "paper",
    seed: int = 0,
    settings: Settings | None = None,
    metrics: str | Iterable[str] = (),
    realtime: bool | None = None,
    duration: float | None = None,
    delay: float | None = None,
    timeout: float | None = None,
    overwrite: bool = False,
    watch: WatchCallback | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Drive a real vehicle, as the ego, through virtual traffic. Record the run; return its result.

    vehicle: an NMEA or CSV log, a stream's URL, or a `Vehicle`.
    simulator: "replay", "sumo", "carla://HOST:PORT", a scene, a .sumocfg file or a `Simulator`.
    out: a directory for scene.nc and result.nc, by default a new one under runs/.
    reference: a better track, such as RTK, for the twin to follow instead of the vehicle's fixes.
    anchor: an `Anchor`, or the (latitude, longitude) of the site's centre. Fitted by default.
    noise: metres per axis added to the real vehicle's fixes, and the virtual agents' GNSS σ.
    metrics: "objects" adds AP, HOTA, MOTA and GOSPA; "kinds" adds awareness by kind of road user.
    realtime: pace the steps. By default a stream is paced and a log is not.
    duration: seconds after which to stop. Ctrl-C stops too, and keeps what was recorded.
    delay: seconds by which a paced stream is buffered; by default just over one fix interval.
    timeout: seconds without a fix that end a stream: 20, or none if it is paced and has a duration.
    watch: called with each `Outcome` of each step.
    """
    vehicle = vehicle if isinstance(vehicle, Vehicle) else Vehicle(vehicle)
    settings = resolve_settings(settings)
    setup = Setup(vehicle, fusion, agents, noise, seed, settings, metrics)
    reject_ignored_settings([settings])
    if realtime is not None:
        validation.check_instance("realtime", realtime, bool)
    if not (anchor is None or isinstance(anchor, Anchor)):
        anchor = validation.check_array("anchor", anchor, (2,))
    if duration is not None:
        duration = validation.check_number("duration", duration, STEP_LENGTH)
    if timeout is not None:
        timeout = validation.check_number("timeout", timeout, 0, strict=True)
    if delay is not None:
        delay = validation.check_number("delay", delay, 0, 60)
    simulator, output_path = make_simulator(simulator), check_output_path(out, overwrite)
    stream_path = get_paths(output_path).stream
    keeps_stream_copy = stream_path.exists()  # It holds an earlier run that could not start.

    with SignalGuard() as guard, ExitStack() as stack:
        buffers = [_open_source(stack, vehicle.source, vehicle, stream_path)]
        if reference is not None:
            buffers.append(_open_source(stack, reference, vehicle, None))
        site = stack.enter_context(simulator.open(setup.seed))
        warm_up_kernels(setup, setup.create_grid(site.center), site.obstacles)
        bar_options: dict[str, Any] = {} if progress else {"disable": True}
        bar = stack.enter_context(tqdm(desc="hybrid", unit="step", **bar_options))
        was_interrupted = _wait_for_streams(buffers, anchor is None, duration, timeout, bar)
        session = Session(setup, buffers, simulator, site, anchor)
        is_paced = any(buffer.is_live for buffer in buffers) if realtime is None else realtime
        is_paced &= not was_interrupted
        pacer = Pacer(buffers, session.drive.start_time, is_paced, duration, delay, timeout)
        bar.reset(None if math.isinf(pacer.end_time) else int(pacer.end_time / STEP_LENGTH + 1.01))
        journal = Journal(get_paths(output_path).journal, session.describe(pacer.delay))
        stack.enter_context(journal.file)
        ended = "error"
        try:
            with pacer:
                for time, due_time in pacer.iterate_steps(catch_up=not simulator.own_clock):
                    guard.is_deferring = False
                    session.step(journal, time, due_time, watch)
                    bar.update()
                guard.is_deferring = True
            ended = "interrupted" if was_interrupted else pacer.end_reason
        except (KeyboardInterrupt, SystemExit) as interruption:
            ended = "interrupted"
            if isinstance(interruption, SystemExit) or not journal.step_count:
                raise
        finally:
            guard.is_deferring = True
            if journal.step_count:  # Also after an error, which then propagates.
                scene, result = session.build_datasets(journal, ended)
                save_recording(output_path, scene, result, overwrite)
            journal.file.close()
            journal.path.unlink(missing_ok=True)
    if not keeps_stream_copy:
        stream_path.unlink(missing_ok=True)
    return result


def _open_source(
    stack: ExitStack, source: Source, vehicle: Vehicle, copy_path: Path | None
) -> MeasurementBuffer:
    if isinstance(source, str) and "://" in source:
        return stack.enter_context(Stream(source, copy_path))
    return read_log(source, vehicle.steering_ratio)


def _wait_for_streams(
    buffers: list[MeasurementBuffer],
    needs_anchor: bool,
    duration: float | None,
    timeout: float | None,
    bar: tqdm,
) -> bool:
    """Wait until the run can start. Return True after Ctrl-C, which turns the streams into logs."""
    streams = [buffer for buffer in buffers if isinstance(buffer, Stream)]
    try:
        for stream in streams:
            distance = LEAD_IN_DISTANCE if needs_anchor and stream is buffers[-1] else 0.0
            status = f"drive {distance:g} m to fit the anchor" if distance else "listening"
            bar.set_postfix_str(status)
            wait_for_fixes(stream, distance, duration, timeout or STREAM_TIMEOUT)
    except KeyboardInterrupt:
        if not all(buffer.fixes for buffer in buffers):
            raise
        for stream in streams:
            stream.is_live = False
        return True
    bar.set_postfix_str("", refresh=False)
    return False


class Session:
    """The steps of one run. `buffers` holds the vehicle's, then the reference's if there is one."""

    def __init__(
        self,
        setup: Setup,
        buffers: list[MeasurementBuffer],
        simulator: Simulator,
        site: Site,
        anchor: Any,
    ) -> None:
        self._buffers, self._simulator, self._site = buffers, simulator, site
        buffer, truth = buffers[0], buffers[-1]
        has_reference = truth is not buffer
        offset = align_reference(truth, buffer, setup.vehicle.gnss_sigma) if has_reference else 0.0
        anchor, anchor_description = resolve_anchor(anchor, truth, site)
        grid = setup.create_grid(site.center)
        self._stepper = HybridStepper(setup, grid, site.obstacles, anchor.scale)
        self.drive = Drive(setup.vehicle, buffer, truth, anchor)
        self._attributes = {
            "vehicle": buffer.name,
            "vehicle_simulated": int(buffer.is_simulated),
            "truth": "reference" if has_reference else "fixes",
            "reference": truth.name if has_reference else "",
            "reference_offset": offset,
            "simulator": simulator.name,
            "anchor": json.dumps(asdict(anchor)),
            "anchored": anchor_description,
            "start": self.drive.start_time,
        }
        self._journaled_fault_counts = [0] * len(buffers)
        self._write_duration = 0.0  # s that the last step took to write to the journal

    def describe(self, delay: float) -> dict[str, Any]:
        """Return the journal's header."""
        header, site = self._stepper.describe(), self._site
        header["attributes"] |= self._attributes | {"delay": delay}
        header["site"] = site.center, site.radii, site.clockwise
        header["fix_interval"] = self._buffers[0].compute_interval()
        return header | {"obstacles": site.obstacles, "lanes": site.lanes}

    def step(
        self, journal: Journal, time: float, due_time: float | None, watch: WatchCallback | None
    ) -> None:
        """Compute and record one step. It misses its deadline if it ends after the next is due."""
        start = monotonic()
        twin, is_in_gap = self.drive.get_twin(time)
        frame, inputs = self._simulator.step(twin), self.drive.take_inputs(time)
        values, end = self._stepper.step(frame, inputs, watch), monotonic()
        values |= {
            "guessed": is_in_gap,
            "latency": end - start + self._write_duration,
            "paced": due_time is not None,
            "missed": end > (start if due_time is None else due_time) + STEP_LENGTH,
        }
        journal.append(Step(frame, inputs, values), self._get_faults(self._journaled_fault_counts))
        self._journaled_fault_counts = [len(buffer.faults) for buffer in self._buffers]
        self._write_duration = monotonic() - end

    def build_datasets(self, journal: Journal, ended: str) -> tuple[xr.Dataset, xr.Dataset]:
        """Return the scene and the result of the steps in `journal`."""
        journal.file.seek(0)
        with open(journal.file.fileno(), "rb", closefd=False) as buffered_file:
            header, steps, _ = read_journal(buffered_file)
        if ended == "silence":  # The wait for the timeout is not part of the drive.
            end_time = max(each.fixes[-1].time for each in self._buffers) - self.drive.start_time
            steps = [
                step for step in steps if step.frame.time <= end_time + TIME_TOLERANCE
            ] or steps
        header["fix_interval"] = self._buffers[0].compute_interval()
        scene, result = build_datasets(header, steps, self._get_faults([0, 0]), ended)
        return scene, result.assign(self._stepper.score_objects(result.scored.values))

    def _get_faults(self, start_indices: list[int]) -> list[TimedFault]:
        """Return each buffer's faults from its entry of `start_indices` on, on the run's clock."""
        return [
            (time - self.drive.start_time, kind)
            for buffer, start in zip(self._buffers, start_indices, strict=False)
            for time, kind in buffer.faults[start:]
        ]
