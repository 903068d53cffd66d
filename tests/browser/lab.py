"""A private JupyterLab on the loopback interface, and Chromium to drive it."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

BROWSER_NAMES = "chromium", "chromium-browser", "google-chrome"
BROWSER_FLAGS = "--disable-gpu", "--disable-quic", "--disable-background-networking"
TIMEOUT = 120  # s for any one step, on a busy machine
SERVER_OPTIONS = (
    "--no-browser",
    "--allow-root",
    "--expose-app-in-browser",
    "--ServerApp.ip=127.0.0.1",
    "--ServerApp.port=0",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
)


class Lab:
    def __init__(self, directory, address, token, browser):
        self.directory, self._address, self._token, self._browser = (
            directory,
            address,
            token,
            browser,
        )

    def open(self, name):
        """Return a page that shows one notebook of the directory, once its kernel is ready."""
        page = self._browser.new_page(viewport={"width": 1400, "height": 1250})
        page.set_default_timeout(TIMEOUT * 1000)
        page.goto(f"{self._address}doc/tree/{name}?reset&token={self._token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )
        return page

    def run_notebook(self, name, *cells):
        """Write a notebook, open it, and run all its cells."""
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.directory / name)
        page = self.open(name)
        execute_command(page, "notebook:run-all-cells")
        return page


def execute_command(page, name):
    page.evaluate("name => window.jupyterapp.commands.execute(name).then(() => null)", name)


def close_page(page):
    """Close a page and stop its kernel."""
    page.evaluate("window.jupyterapp.serviceManager.sessions.shutdownAll()")
    page.close()


@contextmanager
def start_jupyterlab(directory: Path):
    """Serve `directory`, isolated from the user's own Jupyter settings."""
    chromium = os.environ.get("CHROMIUM") or next(
        filter(None, map(shutil.which, BROWSER_NAMES)), None
    )
    if chromium is None:
        raise RuntimeError("no chromium on PATH: install it, or set CHROMIUM to a browser's path")
    token, config_directory, log = (
        secrets.token_hex(16),
        directory / ".jupyter",
        directory / "server.log",
    )
    names = "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"
    environment = (
        os.environ | dict.fromkeys(names, str(config_directory)) | {"JUPYTER_TOKEN": token}
    )
    settings = config_directory / "lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    arguments = [sys.executable, "-m", "jupyterlab", *SERVER_OPTIONS]
    expect.set_options(timeout=TIMEOUT * 1000)
    with (
        log.open("w") as file,
        subprocess.Popen(arguments, cwd=directory, env=environment, stderr=file) as server,
    ):
        try:
            deadline = time.monotonic() + TIMEOUT
            while not list(
                config_directory.glob("jpserver-*-open.html")
            ):  # Written once it listens.
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
                time.sleep(0.1)
            address = json.loads(next(config_directory.glob("jpserver-*.json")).read_text())["url"]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
                yield Lab(directory, address, token, browser)
        finally:
            server.terminate()
