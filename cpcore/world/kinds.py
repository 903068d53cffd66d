"""Classification of road users by label, size or CARLA blueprint."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np

from cpcore.datatypes.report import DEFAULT_HEIGHTS, KINDS
from cpcore.utils.validation import FloatArray

VEHICLE_KINDS = ("car", "truck", "bus", "motorcycle")  # The kinds that can be agents.

# The first kind with a matching word is used: "truck_bus" is a truck, "motor bike" a motorcycle.
SYNONYMS = {
    "pedestrian": "pedestrian ped pedtype person people walker human child adult",
    "motorcycle": "motorcycle motorcyclist motorbike moped scooter moto",
    "bicycle": "bicycle bicyclist bike biketype cycle cyclist ebike tricycle",
    "truck": "truck lorry trailer hgv semitrailer tractor heavy",
    "bus": "bus coach minibus tram",
    "car": "car passenger vehicle veh vehtype van delivery taxi taxitype suv sedan pickup auto "
    "automobile minivan evehicle emergency ego",
}
CARLA_MODELS = {  # Makes and models, for CARLA versions whose blueprints have no base_type.
    "bicycle": "bh diamondback gazelle",
    "motorcycle": "harley-davidson kawasaki vespa yamaha",
    "truck": "carlamotors carlacola firetruck sixwheeltruck",
    "bus": "fusorosa fuso",
}


def classify_label(label: str) -> str:
    """Return the kind for a recording's class label, such as "car" for "Passenger Car"."""
    if re.fullmatch(r"vehicle\.[\w-]+\.[\w-]+", label):
        return classify_blueprint(label, {})
    label = unicodedata.normalize("NFKC", label)
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", label).lower())
    return _match_kind({*words, "".join(words), *(w.removesuffix("s") for w in words)}, SYNONYMS)


def classify_size(length: FloatArray, width: FloatArray) -> np.ndarray:
    """Return the index in KINDS for each box size (m). An unknown size gives a car."""
    length = np.where(length > 0, length, np.nan)
    conditions = {
        "pedestrian": length < 1.2,
        "bicycle": (length < 2.6) & ~(width > 1.1),
        "truck": length > 7,
    }
    return np.select(list(conditions.values()), list(map(KINDS.index, conditions)))


def classify_blueprint(blueprint: str, attributes: Mapping[str, str]) -> str:
    """Return the kind of a CARLA actor from its blueprint's id and attributes."""
    if blueprint.startswith("walker."):
        return "pedestrian"
    if (kind := classify_label(attributes.get("base_type", ""))) != "unknown":
        return kind
    if (kind := _match_kind(set(blueprint.split(".")), CARLA_MODELS)) != "unknown":
        return kind
    return "motorcycle" if attributes.get("number_of_wheels") == "2" else "car"


def get_default_heights(kinds: Iterable[str]) -> FloatArray:
    """Return the default height (m) of each kind."""
    return np.array([DEFAULT_HEIGHTS.get(kind, DEFAULT_HEIGHTS["unknown"]) for kind in kinds])


def _match_kind(words: set[str], keywords: Mapping[str, str]) -> str:
    return next((kind for kind, names in keywords.items() if words & set(names.split())), "unknown")
