import dataclasses
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import cpcore as cp

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
EXAMPLE = re.compile(r"^(<!-- not run.*\n)?```python\n((?s:.*?))^```", re.MULTILINE)


def find_examples(page):
    return [code for skip_marker, code in EXAMPLE.findall(PAGES[page]) if not skip_marker]


def read_table_rows(page):
    lines = [line for line in PAGES[page].splitlines() if line.startswith("|")]
    return [[cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in lines]


@pytest.mark.parametrize("page", [page for page in PAGES if find_examples(page)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code in find_examples(page):
        exec(compile(code, page, "exec"), names)
    plt.close("all")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    directory = ROOT if page == "README.md" else ROOT / "docs"
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", PAGES[page]):
        target = directory / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"docs/{page}" not in PAGES["README.md"]] == ["README.md"]


def test_every_public_name_is_in_the_reference():
    missing = [name for name in cp.__all__ if f"`{name}" not in PAGES["api.md"]]
    assert missing == ["__version__"]


def test_the_manual_gives_each_setting_as_it_is_declared():
    listed = {name: rest for name, *rest in read_table_rows("settings.md") if len(rest) == 4}
    for field in dataclasses.fields(cp.Settings):
        default, *metadata = listed[field.name]
        assert metadata == [field.metadata[key] for key in ("unit", "status", "meaning")]
        if isinstance(field.default, int | float):
            assert float(default) == pytest.approx(field.default, rel=1e-3)


def test_the_readmes_verdict_is_the_stored_one():
    stored = pd.read_csv(ROOT / "data/results/verdict.csv", dtype=str)
    for row in stored.to_numpy().tolist():
        assert [cell.removeprefix("'") for cell in row] in read_table_rows("README.md")
