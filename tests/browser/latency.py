"""Time the explorer from a key press to the painted maps: python tests/browser/latency.py

It needs Chromium, and the packages that `make test-browser` installs.
"""

import tempfile
from pathlib import Path

import numpy as np
from lab import close_page, start_jupyterlab

REPEAT_COUNT = 20
CASES = {
    "paper": "fusion='paper'",
    "robust": "fusion='robust'",
    "side by side": "",
    "side by side, 12 agents, fault": "agents=12, fault='invent', latency=0.3",
}
# Each control, and the two keys that move it back and forth.
SLIDER_KEYS, MENU_KEYS = ("ArrowRight", "ArrowLeft"), ("ArrowDown", "ArrowUp")
CONTROLS = {
    "next frame": (".cpcore-time .noUi-handle", ("ArrowRight", "ArrowRight")),
    "scrub": (".cpcore-time .noUi-handle", ("PageUp", "PageDown")),
    "agents": (".cpcore-agents .noUi-handle", SLIDER_KEYS[::-1]),
    "noise": (".cpcore-noise .noUi-handle", SLIDER_KEYS),
    "latency": (".cpcore-latency .noUi-handle", SLIDER_KEYS),
    "fault": (".cpcore-fault select", MENU_KEYS),
    "method": (".cpcore-method select", MENU_KEYS),
    "overlay": (".cpcore-truth input", ("Space", "Space")),
}
TIMER_SCRIPT = """() => {
  window.latency = new Promise((resolve, reject) => {
    setTimeout(() => reject(new Error("the maps did not change")), 60000);
    addEventListener("keydown", (key) => {
      const maps = [...document.querySelectorAll(".cpcore-map")];
      const loads = maps.map((map) => new Promise((loaded) => (map.onload = loaded)));
      const decoded = () => Promise.all(maps.map((map) => map.decode()));
      const painted = () => setTimeout(() => resolve(performance.now() - key.timeStamp));
      Promise.all(loads).then(decoded).then(() => requestAnimationFrame(painted));
    }, { once: true, capture: true });
  });
}"""


def measure_latency(page, selector, keys):
    latencies = []
    page.locator(selector).focus()
    for repeat in range(REPEAT_COUNT):
        page.evaluate(TIMER_SCRIPT)
        page.keyboard.press(keys[repeat % 2])
        latencies.append(page.evaluate("window.latency"))
        page.wait_for_timeout(100)
    return "{:.0f} ({:.0f})".format(*np.percentile(latencies, [50, 95]))


if __name__ == "__main__":
    print("Milliseconds: the median, and in brackets the 95th percentile.")
    print("| | " + " | ".join(CONTROLS) + " |\n|---" + "|---:" * len(CONTROLS) + "|")
    with tempfile.TemporaryDirectory() as directory, start_jupyterlab(Path(directory)) as lab:
        for i, (case, options) in enumerate(CASES.items()):
            cell = f"import cpcore as cp\ncp.explore(cp.roundabout(), cell=(0, 20), {options})"
            page = lab.run_notebook(f"{i}.ipynb", cell)
            page.locator(".cpcore-map").first.wait_for()
            cells = [measure_latency(page, *control) for control in CONTROLS.values()]
            print(f"| {case} | " + " | ".join(cells) + " |", flush=True)
            close_page(page)
