"""`fuse`: the path from reports to a fused grid.

The paper's steps, and where each one runs:

1. Localization (`localization/`) runs in each agent, and gives its report's pose and covariance.
2. The field of view (`field_of_view/`, `raster/`) classifies each cell for each report as occupied,
   free or unobserved.
3. Fusion (`fusion/`) selects one report per agent, and sums their log odds per cell. That is Bayes'
   rule from a prior of 0.5: an agent multiplies the odds by p / (1 - p), with p = `p_occupied` for
   a cell that it classifies as occupied, and p = `p_free` for a free one.
4. Tracking (`tracking/`) carries objects from frame to frame. `robust/` uses it before step 3.

Steps 2 and 3 run when `Fused.probability` is first read. For the paper's method the calls are:

    fuse
      select_latest_reports      fusion/report_selection.py   one fresh report per agent
    Fused.probability            result.py
      combine_evidence           fusion/rules.py              selects the rule
        rasterize_reports        fusion/evidence.py
          Report.packed          datatypes/layouts.py         the report as rows of numbers
          _build_report_table    fusion/evidence.py           one table for all reports
            add_report           raster/layers.py             occupied and free shapes, and log odds
          sum_layers             raster/scanline.py           sums the log odds per cell
            _convert_total       raster/scanline.py           p = 1 / (1 + exp(-sum))

The rest of `raster/` only finds the cells of a shape quickly. `raster/shape_table.py` defines its
terms: shape, layer and head.
"""

from collections.abc import Iterable

from numpy.typing import ArrayLike

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import NAMED_METHODS, CustomMethod, Method, resolve_method
from cpcore.datatypes.report import Report
from cpcore.perception.custom_method import call_custom_method
from cpcore.perception.fusion.object_history import ObjectHistory
from cpcore.perception.fusion.report_selection import select_latest_reports
from cpcore.perception.result import Fused
from cpcore.perception.robust.grid_fusion import fuse_robust
from cpcore.utils import validation


def fuse(
    grid: Grid,
    reports: Iterable[Report],
    method: str | Method | CustomMethod = "paper",
    previous: Fused | None = None,
    obstacles: ArrayLike = (),
    time: float | None = None,
) -> Fused:
    """Fuse reports into an occupancy grid and a list of objects.

    `method` is "paper", "robust", "late_fusion", "overwrite", "dempster_shafer", a `Method`, or a
    function `f(grid, reports, *, obstacles, time, previous)`. `previous` is the last result, which
    carries tracks and ids. `obstacles` are the map's boxes, (m, 5) or (m, 6) with heights.
    `time` defaults to that of the latest report; reports older than `max_age` or later than `time`
    are dropped and counted.
    """
    validation.check_instance("grid", grid, Grid)
    if previous is not None:
        validation.check_instance("previous", previous, Fused)
    method = resolve_method(method)
    obstacles = validation.check_obstacles("obstacles", obstacles)
    # A custom method takes `max_age`, and the outputs that it omits, from the paper's method.
    built_in = method if isinstance(method, Method) else NAMED_METHODS["paper"]
    previous_time = None if previous is None else previous.time

    reports, time, dropped = select_latest_reports(reports, time, built_in.max_age, previous_time)
    if built_in.is_extended:  # It has `align`, `soft`, `track` or `trust`.
        return fuse_robust(grid, reports, obstacles, time, built_in, previous, dropped)
    # The history gives ids to `Fused.objects`, and has no effect on the grid.
    history = ObjectHistory(time, reports, built_in, None if previous is None else previous.history)
    fused = Fused(grid, time, None, reports, obstacles, built_in, dropped, history=history)
    return fused if isinstance(method, Method) else call_custom_method(method, fused, previous)
