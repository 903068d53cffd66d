"""The HTML representations of a grid, a report and a fused result."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import cpcore as cp

MARKUP = '"><script>alert(1)</script> $x$ & <b>'


class CardParser(HTMLParser):
    def __init__(self, value):
        super().__init__()
        self.tags, self.text, self.image = set(), "", None
        self.feed(value._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.text += "|" * (tag == "td")
        if tag == "img":
            data = base64.b64decode(dict(attributes)["src"].partition(",")[2])
            self.image = np.array(Image.open(io.BytesIO(data)).convert("RGB"), int)

    def handle_data(self, text):
        self.text += text


def create_report(agent="ego", x=0.0, **changes):
    """Return the report of a car that faces east, with another to the north-east."""
    values = {"sensors": [cp.Sensor(20, np.pi)], "objects": [(x + 10, 10, 0, 4, 4)], "size": (4, 2)}
    return cp.Report(agent, 0.0, (x, 0, 0), **values | changes)


def test_grid_shows_its_extent_in_full():
    text = CardParser(cp.Grid(50, 200, (500_000.5, 5_700_000))).text
    assert "200 × 200 of 0.25 m" in text
    assert "499975.5 to 500025.5 m" in text


@pytest.mark.parametrize("x", [0.0, 500_000.0])
def test_a_fused_map_has_north_up_and_east_right(x):
    card = CardParser(cp.fuse(cp.Grid(40, 160, (x, 0)), [create_report(x=x)]))
    red_minus_blue = card.image[..., 0] - card.image[..., 2]
    assert red_minus_blue[160, 480] > 30  # The object.
    assert red_minus_blue[480, 480] < -30  # Free road.
    assert red_minus_blue[160, 160] == 0  # Behind the sensor.


def test_cell_fractions_match_the_geometry():
    # Of 1,600 m² the agent takes 16. The west half is unknown, but for the agent's 8.
    wide = create_report(sensors=[cp.Sensor(99, np.pi)], objects=[], size=(4, 4))
    text = CardParser(cp.fuse(cp.Grid(40, 160), [wide], cp.Method(dilation=0))).text
    assert "occupied (red)|1.0% of cells" in text
    assert "unknown|49.5%" in text


def test_only_a_complete_report_shows_free_space():
    pixels = [
        CardParser(create_report(complete=complete)).image[400, 450] for complete in (True, False)
    ]
    assert [blue > red for red, _, blue in pixels] == [True, False]


def test_a_report_counts_its_objects_by_kind():
    objects = [(10, y, 0, 1, 1) for y in (-5, 0, 5)]
    mixed = create_report(objects=objects, object_kinds=["car", "pedestrian", "pedestrian"])
    assert "objects|3 (pedestrian: 2, car: 1)" in CardParser(mixed).text


def test_names_stay_text():
    report = create_report(MARKUP, covariance=np.diag([25.0, 25.0, 0.1]))
    for value in report, cp.fuse(cp.Grid(40, 160), [report]):
        card = CardParser(value)
        assert MARKUP in card.text
        assert "script" not in card.tags


def test_minimal_distant_and_many_reports_are_displayed():
    assert "a roadside unit" in CardParser(cp.Report(1, 0.0, (0, 0, 0))).text
    assert "agents (amber)|none" in CardParser(cp.fuse(cp.Grid(40, 160), [], time=0.0)).text
    far = [create_report(agent, x=1e6 * agent) for agent in range(20)]
    assert "7, and 12 more" in CardParser(cp.fuse(cp.Grid(40, 160), far)).text
