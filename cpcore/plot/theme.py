"""The theme of every figure, and reproducible figure files."""

import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from PIL import Image

from cpcore.datatypes.method import NAMED_METHODS
from cpcore.perception.reliability import AGREEMENT_CLASSES
from cpcore.plot import canvas
from cpcore.utils.files import write_atomically

# Okabe and Ito's palette, which is safe for the common kinds of colour blindness.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PURPLE, SKY, BLACK, GREY = "#CC79A7", "#56B4E9", "#000000", "#8C8C8C"
PALETTE = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, BLACK)
LINE_STYLES = ("-", "--", "-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)))
OCCUPANCY_COLORMAP = LinearSegmentedColormap.from_list("occupancy", canvas.OCCUPANCY_COLORS, 255)
AGREEMENT_COLORS = dict(
    zip(
        AGREEMENT_CLASSES,
        (canvas.UNKNOWN_COLOR, canvas.OBSERVED_COLOR, SKY, canvas.CONFLICT_COLOR),
        strict=True,
    )
)

COLUMN_WIDTH, PAGE_WIDTH = 3.5, 7.16  # inches: one column of a journal page, and both
DPI = 150

THEME: dict[Any, Any] = {
    "font.family": "DejaVu Sans",  # Ships with matplotlib, so figures look the same everywhere.
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.labelsize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.title_fontsize": 7,
    "legend.frameon": False,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "figure.figsize": (COLUMN_WIDTH, 2.6),
    "figure.dpi": DPI,
    "figure.constrained_layout.use": True,
}

BUILT_IN_METHODS = tuple(NAMED_METHODS)


def use_theme() -> None:
    """Apply the theme to all later figures. Nothing else in cpcore changes matplotlib's styles."""
    mpl.rcParams.update(THEME)


def get_line_styles(methods: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return a colour and line style per method. Those of built-in methods are fixed."""
    indices = {name: BUILT_IN_METHODS.index(name) for name in methods if name in BUILT_IN_METHODS}
    for name in sorted(set(methods) - indices.keys()):
        index = 2 + zlib.crc32(name.encode()) % (len(PALETTE) - 2)
        while index in indices.values():
            index += 1
        indices[name] = index
    return {name: get_line_style(indices[name]) for name in methods}


def get_line_style(index: int) -> dict[str, Any]:
    """Return the colour and line style of the `index`th line, as keywords of `ax.plot`."""
    return {
        "color": PALETTE[index % len(PALETTE)],
        "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
    }


def escape_label(text: object) -> str:
    """Escape a user's label, so that matplotlib neither parses it as maths nor hides it."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


@contextmanager
def get_axes(ax: Axes | None, height: float = 2.6) -> Iterator[Axes]:
    """Yield `ax` in the caller's style, or else the axes of a new figure in the theme."""
    if ax is not None:
        yield ax
        return
    # Created outside the context, which would undo what a notebook's backend sets on first use.
    figure = plt.figure(figsize=(COLUMN_WIDTH, height), dpi=DPI, layout="constrained")
    with mpl.rc_context(THEME):
        ax = figure.add_subplot()
        ax.tick_params(labelsize=THEME["xtick.labelsize"])
        yield ax


def save(figure: Figure | Axes, path: str | Path) -> None:
    """Write `path`.png and `path`.pdf, or only the one that `path` ends in.

    Fonts are embedded as TrueType and no date is stored, so a redrawn file has the same bytes.
    """
    figure, path = _get_root_figure(figure), Path(path)
    has_format_suffix = path.suffix[1:].lower() in figure.canvas.get_supported_filetypes()
    for target in [path] if has_format_suffix else [Path(f"{path}.png"), Path(f"{path}.pdf")]:
        file_format = target.suffix[1:].lower()
        with (
            write_atomically(target) as temporary_path,
            mpl.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}),
        ):
            if file_format == "png":
                temporary_path.write_bytes(_encode_palette_png(figure))
            else:
                options: dict = {"metadata": {"CreationDate": None}} if file_format == "pdf" else {}
                figure.savefig(temporary_path, format=file_format, dpi=2 * DPI, **options)


def show_figure(figure: Figure | Axes, path: str | Path) -> None:
    """In a notebook: save the figure as `path`.png and `path`.pdf, show it once and close it."""
    from IPython import display

    figure = _get_root_figure(figure)
    save(figure, path)
    plt.close(figure)
    png = Path(f"{path}.png").expanduser().read_bytes()
    display.display(display.Image(png, width=round(120 * figure.get_figwidth())))


def _get_root_figure(figure: Any) -> Figure:
    return figure.get_figure().figure


def _encode_palette_png(figure: Figure) -> bytes:
    """Return a PNG of 256 colours, which has a third of the size of an RGB one."""
    rgb_buffer, palette_buffer = io.BytesIO(), io.BytesIO()
    figure.savefig(rgb_buffer, format="png", dpi=DPI, pil_kwargs={"compress_level": 0})
    image = Image.open(rgb_buffer).convert("RGB")
    indexed = image.quantize(256, Image.Quantize.MAXCOVERAGE)
    # Pillow's palette has an extreme colour of each cluster; the mean preserves flat areas.
    index, pixels = np.asarray(indexed).ravel(), np.asarray(image).reshape(-1, 3)
    sums = np.column_stack([np.bincount(index, channel) for channel in pixels.T])
    indexed.putpalette((sums / np.bincount(index).clip(1)[:, None]).round().astype("u1").tobytes())
    indexed.save(palette_buffer, "png")
    return palette_buffer.getvalue()
