"""The notebook representation of library objects, without a static import of `cpcore.plot`."""

from importlib import import_module


def render_html(function_name: str, value: object) -> str:
    """Return `cpcore.plot.html.<function_name>(value)`, importing that module on first use."""
    return getattr(import_module("cpcore.plot.html"), function_name)(value)
