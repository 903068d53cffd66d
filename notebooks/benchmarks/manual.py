"""Copy the stored tables into docs/performance.md.

The notebooks write each table as NAME.md. Run as a script, this copies them between the page's
markers `<!-- NAME.md -->` and `<!-- end -->`.
"""

import re
from pathlib import Path

from IPython.display import Markdown

from cpcore.study.tables import format_markdown
from cpcore.utils.files import write_atomically

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/performance.md"


def write_text(path, text):
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def store_table(rows, path, note=""):
    """Store a table for the manual, and return it for the notebook to show."""
    text = f"{format_markdown(rows)}\n\n{note}".strip()
    write_text(path, f"{text}\n")
    return Markdown(text)


def render_page():
    def insert_table(marker):
        table = (ROOT / "data/results/benchmarks" / marker[1]).read_text(encoding="utf-8")
        return f"<!-- {marker[1]} -->\n\n{table}\n<!-- end -->"

    return re.sub(
        r"(?s)<!-- (\w+\.md) -->.*?<!-- end -->", insert_table, PAGE.read_text(encoding="utf-8")
    )


if __name__ == "__main__":
    write_text(PAGE, render_page())
