"""Import optional dependencies where they are used."""

import re
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an `ImportError` with the command that installs `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this feature requires {module} from cpcore's [{extra}] extra ({error}). "
            f"Install it with:\n    {format_install_command(extra)}"
        ) from error


def format_install_command(extra: str) -> str:
    """Return a pip command for `extra`. It lists the packages, because cpcore is not on PyPI."""
    requirements = [
        line.partition(";")[0]
        for distribution in metadata.distributions(name="cpcore")
        for line in distribution.requires or ()
        if re.search(f"== .{extra}.$", line)
    ]
    if not requirements:  # cpcore was imported from a source tree that is not installed.
        requirements = [f"{Path(__file__).parents[2]}[{extra}]"]
    return "pip install " + " ".join(f'"{name}"' for name in dict.fromkeys(requirements))
