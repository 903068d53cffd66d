"""Figures. Each function takes an `ax`, returns it, and does not change matplotlib's styles."""

from cpcore.plot.curves import metric
from cpcore.plot.maps import boxes, ellipse, grid, lanes, numbers, reliability_map, scene, view
from cpcore.plot.theme import (
    COLUMN_WIDTH,
    PAGE_WIDTH,
    get_line_style,
    get_line_styles,
    save,
    show_figure,
    use_theme,
)
from cpcore.study.tables import format_agent_count

__all__ = [
    "COLUMN_WIDTH",
    "PAGE_WIDTH",
    "boxes",
    "ellipse",
    "format_agent_count",
    "get_line_style",
    "get_line_styles",
    "grid",
    "lanes",
    "metric",
    "numbers",
    "reliability_map",
    "save",
    "scene",
    "show_figure",
    "use_theme",
    "view",
]
