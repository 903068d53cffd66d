"""The explorer under a mouse and a keyboard. Each test leaves a screenshot in runs/screenshots."""

import io
import re

import numpy as np
import pytest
from browser.lab import close_page, execute_command
from PIL import Image
from playwright.sync_api import expect

# On a 40 m grid two cars face a parked truck between them, and a third car drives along the top.
STREET = """
import numpy as np
import cpcore as cp

def create_street(ego="west"):
    rows = {ego: (-12, 0, 0, "car"), "east": (12, 0, np.pi, "car"), "truck": (0, 5, 0, "truck")}
    table = [
        dict(time=t, actor=name, x=x, y=y, yaw=yaw, kind=kind)
        for t in range(31)
        for name, (x, y, yaw, kind) in (rows | {"mover": (t - 15, 15, 0, "car")}).items()
    ]
    return cp.make_scene({key: [row[key] for row in table] for key in table[0]})

settings = cp.Settings(sensor_range=40, sensor_fov=np.pi, miss_rate=0)
options = dict(grid=cp.Grid(40, 160), settings=settings, noise=0, agents=2, tracks=False)
"""
MARKUP = "<img src=x onerror=document.title='ran'>$x$"


def drag_slider(page, name, fraction):
    """Drag a slider's handle to a fraction of its track."""
    track = page.locator(f".cpcore-{name} .noUi-base").bounding_box()
    page.locator(f".cpcore-{name} .noUi-handle").hover()
    page.mouse.down()
    page.mouse.move(track["x"] + fraction * track["width"], track["y"], steps=4)
    page.mouse.up()


def click_map(page, x, y, west=-20, north=20, size=40, **options):
    """Click a point of the world on the first map."""
    image = page.locator(".cpcore-map").first
    scale = image.bounding_box()["width"] / size
    image.click(position={"x": (x - west) * scale, "y": (north - y) * scale}, **options)


def get_color(page, x, y):
    """Return the colour on the screen at a point of the first map, once it has loaded."""
    image = page.locator(".cpcore-map").first
    image.evaluate("image => image.decode()")
    pixels = np.array(Image.open(io.BytesIO(image.screenshot())).convert("RGB"), int)
    scale = pixels.shape[1] / 40
    return pixels[round((20 - y) * scale), round((x + 20) * scale)]


@pytest.fixture
def run_cells(lab, request, save_screenshot):
    """Return a function that runs cells in a new notebook."""
    pages = []

    def run_in_new_notebook(*cells):
        pages.append(lab.run_notebook(f"{request.node.name}.ipynb", *cells))
        expect(pages[0].locator(".jp-mod-error, [data-mime-type$='stderr']")).to_have_count(0)
        return pages[0]

    yield run_in_new_notebook
    save_screenshot(pages[0])
    close_page(pages[0])


def test_sliders_menus_and_clicks_change_the_maps(run_cells):
    page = run_cells(STREET, "cp.explore(create_street(), connected=['west', 'east'], **options)")
    explanation = page.locator(".cpcore-explanation").first
    expect(page.locator(".cpcore-title")).to_have_text(["paper", "robust"])
    expect(page.locator("img[class^='cpcore-snapshot']")).to_be_hidden()

    click_map(page, 0.1, 5.1)  # Two votes at 0.7 give 0.49 / (0.49 + 0.09).
    expect(explanation).to_contain_text("(0.12, 5.12) is classified as occupied: probability 0.845")
    expect(explanation).to_contain_text("Agent 2: east classifies it as occupied (weight 1.00)")
    red, _, blue = get_color(page, 2, 5)
    assert red > blue + 50
    red, _, blue = get_color(page, -16, -8)  # Behind the ego, where only the other car looks.
    assert blue > red + 30

    drag_slider(page, "agents", 0)
    expect(explanation).to_contain_text("probability 0.700")
    expect(explanation).not_to_contain_text("east")
    assert np.ptp(get_color(page, -16, -8)) < 5

    drag_slider(page, "agents", 0.1)
    page.locator(".cpcore-fault select").select_option("omits an object")
    expect(explanation).to_contain_text("Agent 2: east (faulty) classifies it as free")
    expect(explanation).to_contain_text("probability 0.500")
    before = page.locator(".cpcore-map").first.get_attribute("src")
    page.get_by_role("button", name="Conflicts").click()
    expect(page.locator(".cpcore-map").first).not_to_have_attribute("src", before)
    assert get_color(page, 2, 5).tolist() == pytest.approx([122, 31, 0], abs=3)

    click_map(page, 10.1, 10.1)
    expect(explanation).to_contain_text("(10.12, 10.12)")
    before = page.locator(".cpcore-map").first.get_attribute("src")
    page.locator(".cpcore-zoom .noUi-handle").press("ArrowRight")
    expect(page.locator(".cpcore-map").first).not_to_have_attribute("src", before)
    click_map(page, 3.1, 5.1, west=0, size=20)
    expect(explanation).to_contain_text("(3.12, 5.12)")

    page.locator(".cpcore-beside select").select_option("–")
    expect(page.locator(".cpcore-title")).to_have_text(["paper"])
    page.locator(".cpcore-method select").press("ArrowDown")  # Also a shortcut of JupyterLab's.
    expect(page.locator(".cpcore-title")).to_have_text(["robust"])


def test_the_default_scene_plays_and_scrubs(run_cells):
    page = run_cells("import cpcore as cp\ncp.explore(cp.roundabout(), time=40, cell=(0, 20))")
    clock, play = page.locator(".cpcore-timeline > .widget-label"), page.locator(".widget-play")
    expect(clock).to_have_text("40.0 s")
    scores = page.locator(".cpcore-caption").first.inner_text()
    play.locator("button").first.click()
    expect(clock).to_have_text(re.compile(r"^(4[2-9]|[5-9]\d)\.\d s$"))
    play.locator("button").first.click()
    assert page.locator(".cpcore-caption").first.inner_text() != scores
    drag_slider(page, "time", 0.5)
    expect(clock).to_have_text(re.compile(r"^1(49|50)\.\d s$"))
    expect(page.locator(".cpcore-error")).to_be_hidden()


def test_errors_show_on_the_page_and_names_stay_text(run_cells):
    page = run_cells(
        STREET,
        f"""
name = {MARKUP!r}

def failing_method(grid, reports, **_):
    if len(reports) < 2:
        raise RuntimeError(name)
    return np.full(grid.shape, 0.25)

methods = {{name: failing_method}}
cp.explore(create_street(ego=name), methods, connected=[name, "east"], cell=(0, 5), **options)
""",
        "reports = cp.observe(create_street(ego=name), 1.0, 2, ego=name)\nreports[0]",
        "cp.fuse(cp.Grid(40, 160), reports)",
    )
    expect(page.locator(".cpcore-title")).to_have_text([MARKUP])
    expect(page.locator(".cpcore-explanation")).to_contain_text(
        f"Agent 1: {MARKUP[:7]}…{MARKUP[-8:]} (ego) classifies it as occupied"
    )
    drag_slider(page, "agents", 0)
    expect(page.locator(".cpcore-error summary")).to_have_text(f"RuntimeError: {MARKUP}")
    drag_slider(page, "agents", 0.1)
    expect(page.locator(".cpcore-error")).to_be_hidden()
    page.get_by_text("cp.fuse(cp.Grid").scroll_into_view_if_needed()
    expect(page.locator(".jp-RenderedHTML b").first).to_have_text(f"Report of agent {MARKUP}")
    expect(page.locator("img[src='x'], mjx-container")).to_have_count(0)
    assert page.title() != "ran"


def test_saved_notebook_shows_a_snapshot_without_a_kernel(lab, save_screenshot):
    page = lab.run_notebook("saved.ipynb", "import cpcore as cp\ncp.explore(cp.roundabout())")
    expect(page.locator(".cpcore-map")).to_have_count(2)
    execute_command(page, "docmanager:save")
    close_page(page)
    page = lab.open("saved.ipynb")
    image = page.locator("img[alt^='Explorer']")
    expect(image).to_be_visible()
    assert image.evaluate("image => image.naturalWidth") > 900
    expect(page.locator(".cpcore-map")).to_have_count(0)
    save_screenshot(page)


DEFAULT_EXPLORER = "import cpcore as cp\nexplorer = cp.explore(cp.roundabout(), {})\nexplorer"


def get_bounds(page, selector):
    """Return the bounding boxes of all matching elements, once the layout has been updated."""
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve, 300)))")
    return [element.bounding_box() for element in page.locator(selector).all()]


def test_tracks_realistic_world_coverage_and_cell_classes(run_cells):
    page = run_cells(DEFAULT_EXPLORER.format("time=1, noise=0"))
    expect(page.locator(".cpcore-track-label").last).to_have_text(re.compile(r"^#\d+ [01]\.\d\d$"))
    for text in "obstacle", "lane", "unknown", "track":
        expect(page.locator(".cpcore-legend")).to_contain_text(text)
    explanation = page.locator(".cpcore-explanation").last
    click_map(page, -1, 0.6)  # The obstacle on the central island, in units of a 40 m map.
    expect(explanation).to_contain_text("static obstacle")
    expect(explanation).to_contain_text(re.compile(r"Agent 1: \w+ \(ego\) .*\(weight 1\.00\)"))
    page.locator(".cpcore-legend").click()
    expect(explanation).to_have_count(0)

    coverage = page.locator(".cpcore-score", has_text="coverage").first
    joint_coverage = coverage.inner_text()
    drag_slider(page, "agents", 0)
    expect(page.locator(".cpcore-name-label")).to_have_count(2)
    ego_coverage = coverage.inner_text()
    drag_slider(page, "agents", 5 / 11)
    expect(coverage).to_have_text(joint_coverage)
    drag_slider(page, "loss", 1)
    expect(page.locator(".cpcore-notice")).to_contain_text("no current report")
    expect(coverage).to_have_text(ego_coverage)
    click_map(page, 12, -12)  # Behind the ego.
    expect(explanation).to_contain_text("is unknown")

    drag_slider(page, "loss", 0)
    expect(coverage).to_have_text(joint_coverage)
    precision = page.locator(".cpcore-score", has_text="precision").first
    paper_world_precision = precision.inner_text()
    page.locator(".cpcore-realistic input").check()
    expect(precision).not_to_have_text(paper_world_precision)


def test_faults_are_flagged_or_explained_under_the_labels_of_the_map(run_cells):
    page = run_cells(
        "import numpy as np\nimport cpcore as cp\nscene = cp.roundabout()\n"
        "scene.actor.values[:] = np.unique(scene.actor, return_inverse=True)[1].astype(str)\n"
        "cp.explore(scene, time=1, faulty=3)"
    )
    flags = page.locator(".cpcore-flags", has_text="Flags: robust")
    for fault in "invents a car", "omits an object", "position jumps", "sensor freezes":
        previous_image = page.locator(".cpcore-map").last.get_attribute("src")
        page.locator(".cpcore-fault select").select_option(fault)
        expect(page.locator(".cpcore-map").last).not_to_have_attribute("src", previous_image)
        label = page.locator(".cpcore-name-label", has_text="faulty").last.inner_text()
        assert re.fullmatch(r"3: id \d+ \(faulty\)", label)
        expect(flags).to_contain_text(f"Agent {label}")
    page.locator(".cpcore-faulty select").select_option("2")
    expect(flags).to_contain_text("Agent 2: ")
    for tick in range(11, 41):
        page.locator(".cpcore-time .noUi-handle").press("ArrowRight")
        expect(page.locator(".cpcore-timeline > .widget-label")).to_have_text(f"{tick / 10} s")
    expect(flags.locator("li")).not_to_have_count(0)
    expect(flags.locator("li", has_not_text="(faulty)")).to_have_count(0)


def test_layout_fits_a_low_screen_and_stacks_on_a_narrow_one(run_cells):
    page = run_cells(DEFAULT_EXPLORER.format("time=1, cell=(0, 20), fault='jump'"))
    expect(page.locator(".cpcore-explanation")).to_have_count(2)
    page.set_viewport_size({"width": 690, "height": 900})
    first, second = get_bounds(page, ".cpcore-map")
    assert second["y"] >= first["y"] + first["height"]
    font_sizes = page.locator(".cpcore-layout span").evaluate_all(
        "elements => elements.map((each) => parseFloat(getComputedStyle(each).fontSize))"
    )
    assert min(font_sizes) >= 10

    page.set_viewport_size({"width": 1366, "height": 680})
    execute_command(page, "application:toggle-left-area")  # Open the file browser.
    first, second = get_bounds(page, ".cpcore-map")
    assert first["y"] == second["y"]
    page.locator(".cpcore-explorer").evaluate("element => element.scrollIntoView()")
    for selector in ".cpcore-timeline", ".cpcore-legend", ".cpcore-flags", ".cpcore-explanation b":
        expect(page.locator(selector).first).to_be_in_viewport(ratio=0.95)


def test_rerunning_the_cell_stops_the_old_explorer(run_cells):
    page = run_cells(
        "import time\nimport cpcore as cp\nexplorers = []",
        "explorers.append(cp.explore(cp.roundabout(), 'paper', time=1))\nexplorers[-1]",
    )
    clock = page.locator(".cpcore-timeline > .widget-label")
    page.locator(".widget-play button").first.click()
    expect(clock).to_have_text(re.compile(r"^([2-9]|\d\d)\.\d s$"))
    page.evaluate("window.jupyterapp.shell.currentWidget.content.activeCellIndex = 1")
    execute_command(page, "notebook:run-cell")
    expect(clock).to_have_text("1.0 s")
    times = []
    for _ in range(2):
        page.wait_for_timeout(1500)  # Playback would advance by 15 frames.
        times.append(evaluate_in_kernel(page, "explorers[0].view.time"))
    assert times[0] == times[1]


def evaluate_in_kernel(page, expression):
    return page.evaluate(
        """async (value) => {
          const { kernel } = window.jupyterapp.shell.currentWidget.sessionContext.session;
          const reply = await kernel.requestExecute({ code: "", user_expressions: { value } }).done;
          return reply.content.user_expressions.value.data["text/plain"];
        }""",
        expression,
    )


def test_recording_of_reports_plays(run_cells):
    page = run_cells(
        """
import cpcore as cp

rows = [f"{t / 10},{agent},{t / 2 - 20},3,0,4.5,1.8,0.8" for t in range(80) for agent in "ab"]
with open("detections.csv", "w") as file:
    print("time,agent,x,y,yaw,length,width,score", *rows, sep="\\n", file=file)
cp.explore(cp.read_reports("detections.csv"), ("late_fusion", "robust"))
"""
    )
    track = page.locator(".cpcore-track-label").last
    expect(page.locator(".cpcore-track-label")).to_have_count(2)
    track_id, start = track.inner_text().split()[0], track.bounding_box()["x"]
    expect(page.locator(".cpcore-fault select")).to_be_disabled()
    page.locator(".widget-play button").first.click()
    expect(page.locator(".cpcore-timeline > .widget-label")).to_have_text("7.9 s")
    expect(track).to_contain_text(f"{track_id} ")
    assert track.bounding_box()["x"] > start + 100
