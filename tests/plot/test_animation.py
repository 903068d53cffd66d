import numpy as np
import pytest
from PIL import Image, ImageSequence

import cpcore as cp

# One car drives east at 10 m/s for 2 s, through the middle of a 48 m grid.
DRIVE = cp.make_scene({"time": [0, 2], "actor": ["car"] * 2, "x": [-10, 10], "y": [0, 0]})
OPTIONS = {"fusion": "paper", "grid": cp.Grid(48, 192), "noise": 0, "names": False}


def read_frames(path):
    with Image.open(path) as animation:
        return [
            (np.array(frame.convert("RGB"), int), frame.info["duration"])
            for frame in ImageSequence.Iterator(animation)
        ]


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".PNG"])
def test_the_car_moves_at_its_own_speed(tmp_path, suffix):
    frames = read_frames(
        cp.animate(DRIVE, tmp_path / f"new/drive{suffix}", time=1, duration=0.4, **OPTIONS)
    )
    assert [duration for _, duration in frames] == [100] * 4
    maps = [pixels[40:500] for pixels, _ in frames]
    agent_columns = [np.nonzero(abs(each - (255, 176, 0)).sum(axis=2) < 60)[1] for each in maps]
    # A map is 480 pixels wide, so 1 m a frame is 10 of them.
    assert [(x.min() + x.max()) / 2 for x in agent_columns] == pytest.approx(
        [240, 250, 260, 270], abs=2
    )


def test_unknown_cells_differ_from_the_page(tmp_path):
    _, (pixels, _) = read_frames(cp.animate(DRIVE, tmp_path / "drive.gif", duration=0.2, **OPTIONS))
    assert pixels[280, 20].tolist() == pytest.approx([242] * 3, abs=4)  # Behind the car.
    assert pixels[-1, -1].min() > 250


def test_an_animation_stops_with_the_scene(tmp_path):
    assert len(read_frames(cp.animate(DRIVE, tmp_path / "end.gif", time=1.8, **OPTIONS))) == 3


def test_saving_does_not_advance_the_explorer(tmp_path):
    explorer = cp.explore(DRIVE, **OPTIONS)
    (before,) = explorer.outcomes
    assert len(read_frames(explorer.animate(tmp_path / "next.gif", 0.3))) == 3
    assert explorer.outcomes[0] is before


def test_a_failure_keeps_the_earlier_file(tmp_path):
    def failing_method(grid, reports, *, time, **_):
        return np.full(grid.shape, 0.5 if time < 1.15 else np.nan)

    path = tmp_path / "drive.gif"
    path.write_text("earlier")
    with pytest.raises(ValueError, match="failing_method"):
        cp.animate(DRIVE, path, **OPTIONS | {"fusion": failing_method, "time": 1})
    with pytest.raises(ValueError, match=r"\.webp"):
        cp.animate(DRIVE, tmp_path / "drive.mp4")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]
