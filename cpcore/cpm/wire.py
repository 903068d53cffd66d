"""Convert between bytes and the fields of schema.asn, in each form and dictionary version."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

from cpcore.cpm import uper
from cpcore.utils.extras import import_optional

Fields = dict[str, Any]

PROTOCOL_VERSION, MESSAGE_ID = 2, 14
FORMS = ("plain", "extbit")
DICTIONARIES = ("2.4.1", "2.1.1")  # versions of ETSI TS 102 894-2; only "Objects" differs
CONTAINER_NAMES = {1: "Vehicle", 2: "Roadside", 3: "Sensors", 4: "Regions", 5: "Objects"}
OTHER_MESSAGE_NAMES = {1: "DENM", 2: "CAM", 4: "SPATEM", 5: "MAPEM", 6: "IVIM", 16: "VAM"}
MAX_MESSAGE_SIZE = 65535  # bytes; the largest payload that a GeoNetworking header can declare
VEHICLE_SUBCLASSES = frozenset((0, *range(5, 12), 14))


class MessageError(ValueError):
    """The bytes cannot be decoded to a report; the error text gives the cause."""


@cache
def _parse_schema() -> dict[str, uper.Type]:
    text = files("cpcore.cpm").joinpath("schema.asn").read_text(encoding="utf-8")
    return import_optional("asn1tools", "cpm").parse_string(text)["CPM"]["types"]


def _get_types(dictionary: str) -> dict[str, uper.Type]:
    """Return the types of the schema, with each `Name` replaced by `Name-211` for v2.1.1."""
    types, suffix = _parse_schema(), "-" + dictionary.replace(".", "")
    return {name: types.get(name + suffix, spec) for name, spec in types.items()}


@cache
def get_encoder(name: str, dictionary: str = DICTIONARIES[0]) -> Callable[[Any], bytes]:
    return uper.compile_encoder(_get_types(dictionary), name)


@cache
def get_decoder(name: str, dictionary: str = DICTIONARIES[0]) -> Callable[[bytes], Any]:
    return uper.compile_decoder(_get_types(dictionary), name)


def pack_message(
    station_id: int,
    management: Fields,
    containers: Fields,
    form: str,
    dictionary: str = DICTIONARIES[0],
) -> bytes:
    """Encode one message. `containers` maps values of `CONTAINER_NAMES` to their fields."""
    wrapped = [
        {"id": container_id, "data": get_encoder(name, dictionary)(containers[name])}
        for container_id, name in CONTAINER_NAMES.items()
        if name in containers
    ]
    header = {"version": PROTOCOL_VERSION, "type": MESSAGE_ID, "station": station_id}
    payload = {"management": management, "containers": wrapped}
    return get_encoder(form.title())(header | {"payload": payload})


def unpack_message(
    data: bytes, get_dictionary: Callable[[int], str | None] = lambda station_id: None
) -> tuple[int, Fields, Fields]:
    """Return the station id, the management container and the other containers by name.

    `get_dictionary` gives a station's dictionary version, if known, for ambiguous messages. The
    object container has the key "dictionary" if the message identifies the version.
    """
    data = _check_header(data)
    decodings, hint = [], ""
    for form in FORMS:
        try:
            message = get_decoder(form.title())(data)
        except uper.TrailingBytesError as error:
            hint = f", or {error} bytes follow its end"
            continue
        except ValueError:
            continue
        payload = message["payload"]
        with suppress(ValueError):
            decodings.append((message, *_decode_containers(payload["containers"])))
            # A skipped extension has no structure to check, so it may hide the wrong form.
            if "extended" not in payload and "extended" not in payload["management"]:
                break
    if len(decodings) != 1:
        raise MessageError(f"the CPM of {len(data)} bytes is truncated or damaged{hint}")
    [(message, containers, candidates)] = decodings
    if candidates:
        containers["Objects"] = _select_candidate(candidates, get_dictionary(message["station"]))
    return message["station"], message["payload"]["management"], containers


def get_most_confident_class(entry: Fields) -> tuple[str | None, Any]:
    """Return the class of an object without its subprofile, or `(None, None)` if it has none."""
    if not (classes := entry.get("classes")):
        return None, None
    best = classes[0] if len(classes) == 1 else max(classes, key=lambda c: c["confidence"] % 101)
    group, value = best["class"]
    return group, value[0] if group == "vulnerable" else value


def _check_header(data: bytes) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        hint = "; bytes.fromhex reads hexadecimal text" * isinstance(data, str)
        raise ValueError(f"data must be the bytes of one message, got {type(data).__name__}{hint}")
    data = bytes(data)
    if len(data) > MAX_MESSAGE_SIZE:
        raise MessageError(f"a message has at most {MAX_MESSAGE_SIZE} bytes, got {len(data)}")
    if len(data) > 1 and data[1] != MESSAGE_ID:
        name = OTHER_MESSAGE_NAMES.get(data[1], "unknown; cpm.read_capture removes lower layers")
        raise MessageError(f"not a CPM: expected message id {MESSAGE_ID}, got {data[1]} ({name})")
    if len(data) > 1 and data[0] != PROTOCOL_VERSION:
        name = " (the older TR 103 562 format)" * (data[0] == 1)
        raise MessageError(
            f"this CPM has protocol version {data[0]}{name}; "
            f"cpcore reads version {PROTOCOL_VERSION} (TS 103 324 v2.1.1)"
        )
    if len(data) < 7:
        raise MessageError(f"the message is truncated: it has only {len(data)} bytes")
    return data


def _decode_containers(wrapped: list[Fields]) -> tuple[Fields, dict[str, Fields]]:
    """Return the containers except "Objects", and the valid decodings of that one by version."""
    known = [each for each in wrapped if each["id"] in CONTAINER_NAMES]
    encoded = {CONTAINER_NAMES[each["id"]]: each["data"] for each in known}
    if not 0 < len(encoded) == len(known) or {"Vehicle", "Roadside"} <= encoded.keys():
        raise ValueError("invalid combination of containers")
    candidates = _decode_objects(encoded.pop("Objects")) if "Objects" in encoded else {}
    return {name: get_decoder(name)(data) for name, data in encoded.items()}, candidates


def _decode_objects(data: bytes) -> dict[str, Fields]:
    candidates = {}
    for dictionary in DICTIONARIES:
        with suppress(ValueError):
            candidates[dictionary] = container = get_decoder("Objects", dictionary)(data)
            if not any(map(_depends_on_dictionary, container["objects"])):
                return dict.fromkeys(DICTIONARIES, container)
    if not candidates:
        raise ValueError("the object container is invalid in every dictionary version")
    return candidates


def _depends_on_dictionary(entry: Fields) -> bool:
    for each in entry.get("classes", ()):
        if each["class"][0] == "vulnerable":
            return True
    return "correlations" in entry


def _select_candidate(candidates: dict[str, Fields], known_dictionary: str | None) -> Fields:
    """Return the one correct decoding of an object container, or raise `MessageError`.

    The wrong version shifts all later bits. That usually breaks a range or the padding, and
    otherwise a rule that UPER does not enforce.
    """
    containers = list(candidates.values())
    if len(containers) > 1 and containers[0] is containers[1]:
        return containers[0]
    if len(containers) > 1:
        if _summarize_objects(containers[0]) == _summarize_objects(containers[1]):
            return containers[0]
        candidates = {k: v for k, v in candidates.items() if _is_conformant(v)} or candidates
    if len(candidates) == 1:
        [(dictionary, container)] = candidates.items()
        return container | {"dictionary": dictionary}
    if known_dictionary is None:
        raise MessageError(
            "the objects of this CPM have different values in versions 2.1.1 and 2.4.1 of the data "
            "dictionary; pass the sender's version as dictionary='2.1.1' or '2.4.1'"
        )
    return candidates[known_dictionary]


def _summarize_objects(container: Fields) -> list[Fields]:
    """Return the objects without the class details that a `Report` does not keep."""
    return [entry | {"classes": get_most_confident_class(entry)} for entry in container["objects"]]


def _is_conformant(container: Fields) -> bool:
    """Return whether an object container meets the constraints that UPER does not encode."""
    for entry in container["objects"]:
        if "id" not in entry or "extended" in entry:
            return False
        for group, value in (each["class"] for each in entry.get("classes", ())):
            if group is None or (group == "vehicle" and value not in VEHICLE_SUBCLASSES):
                return False
        for matrix in entry.get("correlations", ()):
            component_count = int.from_bytes(matrix["components"][0]).bit_count()
            if list(map(len, matrix["columns"])) != list(range(component_count - 1, 0, -1)):
                return False
    return "extended" not in container
