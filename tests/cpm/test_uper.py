"""The generated codec against asn1tools, on random values of every type in the schema."""

import random
from functools import cache
from importlib.resources import files

import asn1tools
import pytest

from cpcore.cpm import uper, wire

SCHEMA = files("cpcore.cpm").joinpath("schema.asn").read_text()
TYPE_NAMES = "Plain", "Extbit", *wire.CONTAINER_NAMES.values()


@cache
def compile_oracle(dictionary):
    """Return the parsed types and the asn1tools codec of one dictionary version."""
    specification = asn1tools.parse_string(SCHEMA)
    types = specification["CPM"]["types"]
    if dictionary == "2.1.1":
        types |= {name[:-4]: types[name] for name in types if name.endswith("-211")}
    return types, asn1tools.compile_dict(specification, "uper")


def sample_value(rng, types, spec):
    if spec["type"] in types:
        return sample_value(rng, types, types[spec["type"]])
    members = [member for member in spec.get("members", ()) if member]
    match spec["type"]:
        case "INTEGER":
            low, high = spec["restricted-to"][0]
            return rng.choice([low, high, rng.randint(low, high)])
        case "BOOLEAN":
            return rng.random() < 0.5
        case "OCTET STRING":
            return rng.randbytes(rng.choice([0, 1, 127, 128, 300]))
        case "BIT STRING":
            size = spec["size"][0]
            return (rng.getrandbits(size) << -size % 8).to_bytes((size + 7) // 8), size
        case "SEQUENCE OF":
            low, high = spec["size"][0]
            exceeds_root = None in spec["size"] and high <= 16 and rng.random() < 0.1
            size = high + 1 if exceeds_root else rng.randint(low, low + 2)
            return [sample_value(rng, types, spec["element"]) for _ in range(size)]
        case "SEQUENCE":
            present = [each for each in members if not each.get("optional") or rng.random() < 0.5]
            return {member["name"]: sample_value(rng, types, member) for member in present}
        case "CHOICE":
            member = rng.choice(members)
            return member["name"], sample_value(rng, types, member)


@pytest.mark.parametrize("dictionary", wire.DICTIONARIES)
@pytest.mark.parametrize("name", TYPE_NAMES)
def test_encoding_and_decoding_match_asn1tools(name, dictionary):
    (types, oracle), rng = compile_oracle(dictionary), random.Random(0)
    for _ in range(100):
        value = sample_value(rng, types, types[name])
        data = oracle.encode(name, value)
        assert wire.get_encoder(name, dictionary)(value) == data
        assert wire.get_decoder(name, dictionary)(data) == value


@pytest.mark.parametrize("size", [16383, 16384, 16385, 40_000, 65536, 70_000])
def test_long_octet_string_is_fragmented(size):
    value = {"id": 5, "data": random.Random(size).randbytes(size)}
    data = compile_oracle("2.4.1")[1].encode("Wrapped", value)
    assert wire.get_encoder("Wrapped")(value) == data
    assert wire.get_decoder("Wrapped")(data) == value


def test_unknown_extensions_are_skipped():
    template = """M DEFINITIONS AUTOMATIC TAGS ::= BEGIN
        T ::= SEQUENCE { a SEQUENCE { x B, ... %s }, b CHOICE { x B, y B, ... %s }, c B }
        B ::= INTEGER (0..200) END"""
    later = asn1tools.compile_string(template % (", y B OPTIONAL, z B", ", z B"), "uper")
    decode = uper.compile_decoder(asn1tools.parse_string(template % ("", ""))["M"]["types"], "T")
    data = later.encode("T", {"a": {"x": 1, "z": 2}, "b": ("z", 3), "c": 4})
    assert decode(data) == {"a": {"x": 1, "extended": True}, "b": (None, None), "c": 4}


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\xff\x00", "out of range"), (b"\x00\x01", "padding"), (b"\x00", "trunc")],
)
def test_invalid_encoding_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        wire.get_decoder("Angle")(data)
