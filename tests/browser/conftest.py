from pathlib import Path

import pytest
from browser.lab import start_jupyterlab

SCREENSHOT_DIRECTORY = Path(__file__).parents[2] / "runs/screenshots"


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with start_jupyterlab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def save_screenshot(request):
    """Save what a page looks like, under the test's name."""
    return lambda page: page.screenshot(path=SCREENSHOT_DIRECTORY / f"{request.node.name}.png")
