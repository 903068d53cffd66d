"""SUMO's vehicle types (vType), which give the sizes that FCD lacks."""

import re
from pathlib import Path

from cpcore.world.actor_geometry import SUMO_CLASSES, Body
from cpcore.world.kinds import classify_label
from cpcore.world.readers.source import parse_xml

BUILT_IN_TYPES = {
    "DEFAULT_VEHTYPE": "passenger",
    "DEFAULT_TAXITYPE": "taxi",
    "DEFAULT_PEDTYPE": "pedestrian",
    "DEFAULT_BIKETYPE": "bicycle",
    "DEFAULT_RAILTYPE": "rail",
    "DEFAULT_CONTAINERTYPE": "container",
}
TYPE_FILE_PATTERN = re.compile(r"(?i).*(\.rou|\.add|\.trips|vtypes?|routes)\.xml(\.gz)?")
SIZE_ATTRIBUTES = ("length", "width", "height")


class VehicleTypes:
    """The vType definitions in `files`, or else in `header_files`, or else beside `fcd_path`."""

    def __init__(self, fcd_path: Path, files: list[Path] | None, header_files: str = "") -> None:
        self._definitions: dict[str, list[dict]] = {}
        for file in _find_type_files(fcd_path, header_files) if files is None else files:
            parse_xml(file, self._add_definition)

    def _add_definition(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "vType" and "id" in attributes:
            definition: dict = {k: attributes[k] for k in ("vClass", "refId") if k in attributes}
            definition |= {k: float(attributes[k]) for k in SIZE_ATTRIBUTES if k in attributes}
            if definition not in (known := self._definitions.setdefault(attributes["id"], [])):
                known.append(definition)

    def resolve_type(self, name: str, visited: tuple[str, ...] = ()) -> tuple[str, Body] | None:
        """Return the vClass and body of type `name`, or None if it is undefined."""
        if name not in self._definitions or name in visited:
            vehicle_class = BUILT_IN_TYPES.get(name)
            return (vehicle_class, SUMO_CLASSES[vehicle_class]) if vehicle_class else None
        results = set()
        for definition in self._definitions[name]:
            base = None
            if "refId" in definition and not (
                base := self.resolve_type(definition["refId"], (*visited, name))
            ):
                return None
            vehicle_class = definition.get("vClass", base[0] if base else "passenger")
            default = SUMO_CLASSES.get(vehicle_class, SUMO_CLASSES["passenger"])
            sizes = (
                definition.get(k, getattr(base[1] if base else default, k)) for k in SIZE_ATTRIBUTES
            )
            results.add((vehicle_class, Body(default.kind, *sizes)))
        if len(results) > 1:
            raise ValueError(
                f"the vehicle type {name!r} has {len(results)} different definitions: "
                "select one file with read_scene(path, vtypes=file)"
            )
        return results.pop()


def infer_body(type_name: str) -> Body:
    """Return SUMO's default body for the class that the name of an undefined type suggests."""
    words = [word for word in re.findall("[a-z]+", type_name.lower()) if word in SUMO_CLASSES]
    candidates = [classify_label(type_name), "passenger"]
    specific_words = [word for word in words if SUMO_CLASSES[word] != SUMO_CLASSES["passenger"]]
    return next(SUMO_CLASSES[name] for name in specific_words + candidates if name in SUMO_CLASSES)


def _find_type_files(fcd_path: Path, header_files: str) -> list[Path]:
    directory, files = fcd_path.parent, []
    for name in filter(None, map(str.strip, header_files.split(","))):
        # The header's paths are relative to SUMO's working directory, which may have moved.
        candidates = directory / name, directory / re.split(r"[/\\]", name)[-1], Path(name)
        files += list(filter(Path.is_file, candidates))[:1]
    return files or sorted(f for f in directory.iterdir() if TYPE_FILE_PATTERN.fullmatch(f.name))
