"""Explore a scene or a recording in a notebook. Only `widget` and `controls` need an extra."""

from typing import TYPE_CHECKING, Any

from cpcore.plot.explorer.factory import Source, create_player
from cpcore.study.arguments import FusionSpec
from cpcore.utils.extras import import_optional

if TYPE_CHECKING:
    from cpcore.plot.explorer.widget import Explorer


def explore(scene: Source, fusion: FusionSpec = ("paper", "robust"), **options: Any) -> "Explorer":
    """Play a scene or a list of reports, change the experiment, and click a cell to explain it.

    `fusion` takes methods as `sweep` does, custom ones included. The first two open side by side,
    and the menus list these and the built-in ones.

    `seed`, `settings` and `grid` are those of `sweep`, as are `ego` and `connected` for a scene.
    Reports take `labels`, a scene with their ground truth. Any other option sets a control: `time`
    (s), `agents`, `noise` (m), `latency` (s), `loss`, `realistic`, `fault`, `faulty`, `layer`,
    `viewer`, `truth`, `objects`, `tracks`, `ellipses`, `names`, `zoom` and `cell` (x, y).
    """
    import_optional("anywidget", "explore")
    from cpcore.plot.explorer.widget import Explorer

    return Explorer(create_player(scene, fusion, **options))
