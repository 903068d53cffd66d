"""Compile ASN.1 types to Python functions for the unaligned packed encoding rules (X.691).

asn1tools parses the schema. Its own codec interprets the type tree field by field; the inline code
generated here is several times faster, and also checks ranges and padding when it decodes. Values
have the same form as in asn1tools, which is the oracle in the tests.

Only the constructs of schema.asn are supported. Decoders read a string of "0" and "1" characters,
so that the cost of a field does not depend on the length of the message.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

Type = dict[str, Any]  # a type definition as returned by asn1tools.parse_string

FRAGMENT_SIZE = 16384  # bytes; longer octet strings are split into multiples of this
MAX_TABLE_BITS = 12  # Narrower integers are looked up, which is faster than parsing them.
VALUE_TABLES: list[dict[str, int]] = []


class TrailingBytesError(ValueError):
    """The encoding is valid, but more bytes follow it. The argument is their count."""


def compile_decoder(types: dict[str, Type], name: str) -> Callable[[bytes], Any]:
    """Return a decoder of type `name`, which raises `ValueError` for an invalid encoding.

    Unknown extensions of a SEQUENCE are skipped and set its key "extended". An unknown alternative
    of a CHOICE is returned as `(None, None)`.
    """
    body = [
        "bits, offset = format_bits(argument), 0",
        "try:",
        *_indent_lines(_generate_decoder(types, {"type": name}, "result", 0)),
        "except KeyError: raise ValueError('a value is truncated or out of range') from None",
        "check_padding(bits, offset)",
        "return result",
    ]
    return _compile_function(f"decode_{name}", body)


def compile_encoder(types: dict[str, Type], name: str) -> Callable[[Any], bytes]:
    """Return an encoder of type `name`. The caller must keep every integer within its range."""
    # `word` accumulates bits below a leading 1. Flushing it to `chunks` keeps the time linear.
    body = [
        "chunks, word = [], 1",
        *_generate_encoder(types, {"type": name}, "argument", 0),
        "flush_bytes(chunks, word << (1 - word.bit_length()) % 8)",
        "return b''.join(chunks)",
    ]
    return _compile_function(f"encode_{name}", body)


def _generate_decoder(types: dict[str, Type], spec: Type, target: str, depth: int) -> Iterator[str]:
    """Yield statements that decode `spec` from `bits` at `offset` and assign it to `target`."""
    spec = _resolve_type(types, spec)
    members = [member for member in spec.get("members", ()) if member]
    is_extensible = _is_extensible(spec)
    value, flags = f"value{depth}", f"flags{depth}"
    match spec["type"]:
        case "INTEGER":
            yield from _generate_integer_decoder(target, *spec["restricted-to"][0])
        case "BOOLEAN":
            yield f"{target} = {_format_read(1)} == '1'"
        case "OCTET STRING":
            yield f"{target}, offset = read_octets(bits, offset)"
        case "BIT STRING":
            yield from _generate_size_decoder(spec, is_extensible)
            yield f"{target} = pack_bits({_format_read('size')}), size"
        case "SEQUENCE OF":
            yield from _generate_size_decoder(spec, is_extensible)
            yield f"{target} = {value} = []"
            yield "for _ in range(size):"
            element = f"element{depth}"
            yield from _indent_lines(_generate_decoder(types, spec["element"], element, depth + 1))
            yield f"    {value}.append({element})"
        case "SEQUENCE":
            optional = [member for member in members if member.get("optional")]
            if flag_count := is_extensible + len(optional):
                yield from _generate_integer_decoder(flags, 0, 2**flag_count - 1)
            yield f"{target} = {value} = {{}}"
            for member in members:
                lines = _generate_decoder(types, member, f"{value}[{member['name']!r}]", depth + 1)
                if member in optional:
                    yield f"if {flags} & {1 << optional[::-1].index(member)}:"
                    lines = _indent_lines(lines)
                yield from lines
            if is_extensible:
                yield f"if {flags} >> {len(optional)}:"
                yield f"    {value}['extended'], offset = True, skip_extensions(bits, offset)"
        case "CHOICE":
            if is_extensible:  # An extension has a 7-bit index and an open type.
                yield f"if {_format_read(1)} == '1':"
                yield f"    {flags}, offset = None, read_octets(bits, offset + 7)[1]"
                yield f"    {target} = None, None"
                yield "else:"
            lines = _generate_integer_decoder(flags, 0, len(members) - 1)
            yield from _indent_lines(lines) if is_extensible else lines
            for index, member in enumerate(members):
                yield f"if {flags} == {index}:"
                yield from _indent_lines(_generate_decoder(types, member, value, depth + 1))
                yield f"    {target} = {member['name']!r}, {value}"


def _generate_integer_decoder(target: str, low: int, high: int) -> Iterator[str]:
    bit_count = (high - low).bit_length()
    if bit_count <= MAX_TABLE_BITS:
        table_index = _create_value_table(low, high)
        yield f"{target} = VALUE_TABLES[{table_index}][{_format_read(bit_count)}]"
    else:
        yield f"{target} = number = int({_format_read(bit_count)}, 2) + {low}"
        yield f"if number > {high}: raise KeyError(number)"


@cache
def _create_value_table(low: int, high: int) -> int:
    """Return the index in `VALUE_TABLES` of a mapping from valid bit strings to their values."""
    leading_one = 1 << (high - low).bit_length()
    VALUE_TABLES.append({bin(leading_one + n)[3:]: low + n for n in range(high - low + 1)})
    return len(VALUE_TABLES) - 1


def _generate_size_decoder(spec: Type, is_extensible: bool) -> Iterator[str]:
    lines = _generate_integer_decoder("size", *_get_size_range(spec))
    if is_extensible:
        yield f"if {_format_read(1)} == '1': size, offset = read_length(bits, offset)"
        yield "else:"
        lines = _indent_lines(lines)
    yield from lines


def _generate_encoder(types: dict[str, Type], spec: Type, source: str, depth: int) -> Iterator[str]:
    """Yield statements that append the encoding of the expression `source` to `word`."""
    spec = _resolve_type(types, spec)
    members = [member for member in spec.get("members", ()) if member]
    extension_bits = int(_is_extensible(spec))
    value = f"value{depth}"
    match spec["type"]:
        case "INTEGER":
            low, high = spec["restricted-to"][0]
            yield _format_write((high - low).bit_length(), f"{source} - {low}" if low else source)
        case "BOOLEAN":
            yield _format_write(1, source)
        case "OCTET STRING":
            yield f"word = write_octets(word, {source})"
        case "BIT STRING":
            size, _ = _get_size_range(spec)
            yield _format_write(extension_bits + size, f"int(format_bits({source}[0])[:{size}], 2)")
        case "SEQUENCE OF":
            low, high = _get_size_range(spec)
            bit_count = extension_bits + (high - low).bit_length()
            yield f"if {low} <= (size := len({source})) <= {high}:"
            yield "    " + _format_write(bit_count, f"size - {low}")
            if extension_bits:
                yield "else: word = write_length(word << 1 | 1, size)"
            else:
                yield f"else: raise ValueError(f'expected {low} to {high} elements, got {{size}}')"
            yield f"for {value} in {source}:"
            yield from _indent_lines(_generate_encoder(types, spec["element"], value, depth + 1))
            yield "    if word.bit_length() > 512: word = flush_bytes(chunks, word)"
        case "SEQUENCE":
            optional = [member["name"] for member in members if member.get("optional")]
            flags = [
                f"({1 << bit} if {name!r} in {value} else 0)"
                for bit, name in enumerate(reversed(optional))
            ]
            yield f"{value} = {source}"
            if flag_count := extension_bits + len(optional):
                yield _format_write(flag_count, " + ".join(flags) or "0")
            for member in members:
                lines = _generate_encoder(types, member, f"{value}[{member['name']!r}]", depth + 1)
                if member["name"] in optional:
                    yield f"if {member['name']!r} in {value}:"
                    lines = _indent_lines(lines)
                yield from lines
        case "CHOICE":
            bit_count = extension_bits + (len(members) - 1).bit_length()
            yield f"name{depth}, {value} = {source}"
            for index, member in enumerate(members):
                yield f"{'elif' if index else 'if'} name{depth} == {member['name']!r}:"
                yield "    " + _format_write(bit_count, index)
                yield from _indent_lines(_generate_encoder(types, member, value, depth + 1))
            yield f"else: raise ValueError(f'unknown alternative {{name{depth}!r}}')"


def _format_read(bit_count: int | str) -> str:
    return f"bits[offset:(offset := offset + {bit_count})]"


def _format_write(bit_count: int, expression: int | str) -> str:
    return f"word = word << {bit_count} | {expression}"


def _resolve_type(types: dict[str, Type], spec: Type) -> Type:
    return _resolve_type(types, types[spec["type"]]) if spec["type"] in types else spec


def _is_extensible(spec: Type) -> bool:
    return None in (*spec.get("members", ()), *spec.get("size", ()))


def _get_size_range(spec: Type) -> tuple[int, int]:
    size = spec["size"][0]
    return (size, size) if isinstance(size, int) else size


def _indent_lines(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def _compile_function(name: str, body: list[str]) -> Callable[[Any], Any]:
    source = "\n".join([f"def {name}(argument):", *_indent_lines(body)])
    namespace = dict(globals())  # The generated code calls the functions below.
    exec(compile(source, f"<uper {name}>", "exec"), namespace)
    return namespace[name]


def format_bits(data: bytes) -> str:
    return bin(int.from_bytes(b"\x01" + data))[3:]


def pack_bits(bits: str) -> bytes:
    """Return `bits` as bytes, padded with zeros."""
    return (int(bits or "0", 2) << (-len(bits) % 8)).to_bytes((len(bits) + 7) // 8)


def flush_bytes(chunks: list[bytes], word: int) -> int:
    """Move the whole bytes of `word` to `chunks`, and return the word of the remaining bits."""
    byte_count, bit_count = divmod(word.bit_length() - 1, 8)
    chunks.append((word >> bit_count).to_bytes(byte_count + 1)[1:])
    return word % (1 << bit_count) + (1 << bit_count)


def write_length(word: int, length: int) -> int:
    """Append to `word` the length determinant of a `length` below `FRAGMENT_SIZE`."""
    return word << 8 | length if length < 128 else word << 16 | 0x8000 | length


def read_length(bits: str, offset: int) -> tuple[int, int]:
    """Return the length determinant at `offset`, and the offset after it."""
    length = int(bits[offset : offset + 8], 2)
    if length < 128:
        return length, offset + 8
    if length < 192:
        return int(bits[offset + 2 : offset + 16], 2), offset + 16
    return (length - 192) * FRAGMENT_SIZE, offset + 8


def write_octets(word: int, data: bytes) -> int:
    """Append an OCTET STRING or an open type to `word`."""
    while fragment_count := min(len(data) // FRAGMENT_SIZE, 4):
        length = fragment_count * FRAGMENT_SIZE
        word = (word << 8 | 192 + fragment_count) << 8 * length | int.from_bytes(data[:length])
        data = data[length:]
    return write_length(word, len(data)) << 8 * len(data) | int.from_bytes(data)


def read_octets(bits: str, offset: int) -> tuple[bytes, int]:
    """Return the OCTET STRING or open type at `offset`, and the offset after it."""
    data, length = b"", FRAGMENT_SIZE
    while length >= FRAGMENT_SIZE:
        length, offset = read_length(bits, offset)
        data += pack_bits(bits[offset : (offset := offset + 8 * length)])
    return data, offset


def skip_extensions(bits: str, offset: int) -> int:
    """Return the offset after the extension additions of a SEQUENCE."""
    addition_count = int(bits[offset : (offset := offset + 7)], 2) + 1
    present_count = bits[offset : (offset := offset + addition_count)].count("1")
    if addition_count > 64 or not present_count:
        raise ValueError("invalid extension bitmap")
    for _ in range(present_count):
        data, offset = read_octets(bits, offset)
        if not data:
            raise ValueError("empty extension")
    return offset


def check_padding(bits: str, offset: int) -> None:
    """Raise `ValueError` unless `bits` end at `offset`, apart from zeros up to a whole byte."""
    if offset > len(bits) or "1" in bits[offset : offset + (-offset % 8)]:
        raise ValueError("the data is truncated or has invalid padding")
    if byte_count := (len(bits) - offset) // 8:
        raise TrailingBytesError(byte_count)
