"""The explorer's maps, captions, labels and legend as one image."""

from PIL import Image, ImageDraw

from cpcore.plot.canvas import BACKGROUND_COLOR, FOREGROUND_COLOR, OBSTACLE_COLOR, render_text
from cpcore.plot.explorer import captions, rendering
from cpcore.plot.explorer.player import Player
from cpcore.plot.explorer.rendering import Label, LegendEntry
from cpcore.plot.explorer.view import Point, View

# Pixels, before the image is halved.
MAP_SIZE, CAPTION_HEIGHT, PANEL_GAP, LEGEND_ROW_HEIGHT, FONT_SIZE = 960, 76, 24, 34, 22


def compose_panels(player: Player, view: View, zoom_center: Point | None) -> Image.Image:
    """Return the maps of `view` side by side, with captions above and the legend below."""
    outcomes = player.compute_outcomes(view)
    window = rendering.compute_window(outcomes[0].fused.grid, view.zoom, zoom_center, MAP_SIZE)
    width = len(outcomes) * (MAP_SIZE + PANEL_GAP) - PANEL_GAP
    legend = _render_legend(rendering.list_legend_entries(player, view, outcomes[0]), width)
    image = Image.new("RGB", (width, CAPTION_HEIGHT + MAP_SIZE + legend.height), BACKGROUND_COLOR)
    image.paste(legend, (0, CAPTION_HEIGHT + MAP_SIZE))
    for index, outcome in enumerate(outcomes):
        panel = Image.new("RGB", (MAP_SIZE, CAPTION_HEIGHT + MAP_SIZE), BACKGROUND_COLOR)
        panel.paste(rendering.render_map(player, view, outcome, window), (0, CAPTION_HEIGHT))
        draw, title = ImageDraw.Draw(panel), render_text(outcome.fusion[:30], 32)
        experiment = render_text(captions.describe_experiment(player, view), FONT_SIZE)
        scores = " · ".join(map(" ".join, captions.format_scores(player, outcome).items()))
        draw.bitmap((2, 2), title, FOREGROUND_COLOR)
        draw.bitmap((title.width + 22, 10), experiment, "#555555")
        draw.bitmap((2, 44), render_text(scores, FONT_SIZE), FOREGROUND_COLOR)
        for label in rendering.list_labels(player, view, outcome, window):
            _draw_label(draw, label)
        image.paste(panel, (index * (MAP_SIZE + PANEL_GAP), 0))
    return image.reduce(2)


def _draw_label(draw: ImageDraw.ImageDraw, label: Label) -> None:
    is_name = label.kind == "name"
    text = render_text(label.text, 20 if is_name else 17)
    left = round(label.x * MAP_SIZE - label.alignment * (text.width + 8)) + 4
    top = CAPTION_HEIGHT + round(label.y * MAP_SIZE) + (-text.height - 6 if is_name else 4)
    bounds = left - 3, top, left + text.width + 3, top + text.height
    draw.rectangle(bounds, BACKGROUND_COLOR, label.color if is_name else None)
    draw.bitmap((left, top), text, label.color)


def _render_legend(entries: list[LegendEntry], width: int) -> Image.Image:
    image = Image.new("RGB", (width, 10 + len(entries) * LEGEND_ROW_HEIGHT), BACKGROUND_COLOR)
    draw, left, top = ImageDraw.Draw(image), 2, 10
    for text, color, style in entries:
        mask, symbol_width = render_text(text, FONT_SIZE), 0 if style == "text" else 34
        if left + symbol_width + mask.width > width:
            left, top = 2, top + LEGEND_ROW_HEIGHT
        if style == "fill":
            draw.rectangle((left, top + 3, left + 26, top + 23), color, OBSTACLE_COLOR)
        elif style == "outline":
            draw.rectangle((left, top + 5, left + 26, top + 21), None, color, 3)
        elif style == "line":
            draw.line((left, top + 13, left + 26, top + 13), color, 3)
        draw.bitmap(
            (left + symbol_width, top), mask, color if style == "text" else FOREGROUND_COLOR
        )
        left += symbol_width + mask.width + 22
    return image.crop((0, 0, width, top + LEGEND_ROW_HEIGHT))
