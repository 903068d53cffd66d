"""Convert NAME=value arguments to each notebook's parameters, and name the output directory."""

import ast
import difflib
import hashlib
import re
from pathlib import Path
from typing import Any

import nbformat

ROOT = Path(__file__).resolve().parent.parent
# Each section's subdirectory of notebooks/, data/results/ and figures/.
SECTIONS = {"paper": ""} | {name: name for name in ("beyond", "v2v4real", "benchmarks", "fit")}
# A value of each type that a parameter's annotation may name.
TYPE_EXAMPLES = {"list[str]": [""], "list[int]": [0], "list": [0.0], "tuple": (0.0,), "str": ""}
TYPE_EXAMPLES |= {"bool": False, "float": 0.0, "int": 0}

RunPlan = dict[Path, dict[str, Any]]  # Each notebook's parameters that differ from its defaults.


class RunError(Exception):
    """A failure that the message explains without a traceback."""


def read_cells(path: Path) -> list[nbformat.NotebookNode]:
    return nbformat.read(ROOT / path, as_version=4).cells


def read_parameters(path: Path) -> dict[str, tuple[Any, Any]]:
    """Return each name in the cell tagged `parameters`, with its default and a value of its type.

    An empty default takes its type from the annotation, and is a string without one.
    """
    parameters = {}
    for cell in read_cells(path):
        if "parameters" in cell.metadata.get("tags", ()):
            for statement in ast.parse(cell.source).body:
                is_annotated = isinstance(statement, ast.AnnAssign)
                name = (statement.target if is_annotated else statement.targets[0]).id
                default = example = ast.literal_eval(statement.value)
                if default in (None, [], ()):
                    annotation = ast.unparse(statement.annotation) if is_annotated else ""
                    example = next((v for k, v in TYPE_EXAMPLES.items() if k in annotation), "")
                parameters[name] = default, example
    return parameters


def read_dependencies(path: Path) -> list[Path]:
    """Return the notebooks that cell tags such as `requires:06_results` name."""
    tags = [tag.partition(":") for c in read_cells(path) for tag in c.metadata.get("tags", ())]
    return [path.with_stem(stem) for prefix, _, stem in tags if prefix == "requires"]


def parse_value(name: str, text: str, example: Any) -> Any:
    """Convert `text` from the command line to the type of `example`."""
    if isinstance(example, list | tuple):
        element = 0.0 if any(isinstance(value, float) for value in example) else example[0]
        tokens = text.strip("[]()").replace(",", " ").split()
        return type(example)(parse_value(name, token, element) for token in tokens)
    try:
        if isinstance(example, bool):
            return bool(("0", "1", "false", "true", "no", "yes").index(text.lower()) % 2)
        return type(example)(text)
    except ValueError:
        expected = {bool: "true or false", int: "an integer"}.get(type(example), "a number")
        raise RunError(f"{name.upper()} must be {expected}, got {text!r}") from None


def find_notebooks(sections: list[str], patterns: list[str]) -> list[list[Path]]:
    """Return each section's numbered notebooks, filtered by the substrings in `patterns`."""
    directories = [ROOT / "notebooks" / SECTIONS[section] for section in sections]
    groups = [[p.relative_to(ROOT) for p in sorted(d.glob("[0-9]*.ipynb"))] for d in directories]
    stems = [path.stem for group in groups for path in group]
    for pattern in patterns:
        if not any(pattern in stem for stem in stems):
            raise RunError(f"ONLY={pattern} matches none of the notebooks {', '.join(stems)}")
    patterns = patterns or [""]
    return [[path for path in group if any(p in path.stem for p in patterns)] for group in groups]


def plan_runs(sections: list[str], arguments: dict[str, str]) -> list[RunPlan]:
    """Select each section's notebooks and their parameters. An unknown name is an error."""
    arguments = dict(arguments)
    groups = find_notebooks(sections, arguments.pop("only", "").replace(",", " ").split())
    if arguments.get("scene"):  # A notebook without this parameter would report on another scene.
        filtered = [[path for path in g if "scene" in read_parameters(path)] for g in groups]
        groups = filtered if any(filtered) else groups
    declared = {path: read_parameters(path) for group in groups for path in group}
    valid_names = sorted({name.upper() for names in declared.values() for name in names} | {"ONLY"})
    for name in map(str.upper, arguments):
        if name not in valid_names:
            matches = difflib.get_close_matches(name, [*valid_names, "UPDATE"], 1)
            suggestion = f" Did you mean {matches[0]}?" if matches else ""
            raise RunError(
                f"no selected notebook has the parameter {name}.{suggestion} "
                f"Valid names are {', '.join(valid_names)}."
            )

    def get_overrides(path: Path) -> dict[str, Any]:
        return {
            name: value
            for name, (default, example) in declared[path].items()
            if (text := arguments.get(name))
            and (value := parse_value(name, text, example)) != default
        }

    return [{path: get_overrides(path) for path in group} for group in groups]


def merge_overrides(plan: RunPlan) -> dict[str, Any]:
    return dict(sorted({k: v for values in plan.values() for k, v in values.items()}.items()))


def get_output_directory(overrides: dict[str, Any]) -> Path:
    """Return the repository root, or else a directory under runs/ that is unique to `overrides`."""
    if not overrides:
        return ROOT
    label = " ".join(f"{name} {Path(str(value)).name}" for name, value in overrides.items())
    digest = hashlib.sha256(repr(overrides).encode()).hexdigest()[:8]
    return ROOT / "runs" / f"{'-'.join(re.findall('[A-Za-z0-9_.]+', label))[:60]}-{digest}"
