"""Instructions on 64-bit words that numba does not expose. LLVM lowers them for any CPU."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

WORD = ir.IntType(64)


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, args: Any) -> Any:
    """Return a pointer to 64 items of the array `args[0]` from index `args[1]`, and its type."""
    data = context.make_array(array_type)(context, builder, args[0]).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), 64)
    return builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer()), vector


@intrinsic
def _count_bits_on_cpu(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


def count_bits(word: int) -> int:
    """Return the number of set bits in an int64. `raster.cuda` has the GPU's overload."""
    return (int(word) % 2**64).bit_count()


overload(count_bits, strict=False, target="cpu")(lambda _: lambda word: _count_bits_on_cpu(word))


@intrinsic
def find_lowest_bit(_: Any, word: Any) -> Any:
    """Return the index of the lowest set bit."""
    is_zero_undefined = ir.IntType(1)(0)
    signature = types.int64(types.int64)
    return signature, lambda _, builder, __, args: builder.cttz(args[0], is_zero_undefined)


@intrinsic
def unpack_bits(_: Any, output: Any, index: Any, word: Any) -> Any:
    """Write the bits of `word` to the booleans `output[index : index + 64]`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, vector = _get_vector_pointer(context, builder, output, args)
        flags = builder.bitcast(args[2], ir.VectorType(ir.IntType(1), 64))
        builder.store(builder.zext(flags, vector), pointer, align=1)

    return types.void(output, types.int64, types.int64), generate_code


@intrinsic
def fill_vector(_: Any, output: Any, index: Any, value: Any) -> Any:
    """Set `output[index : index + 64]` to `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, vector = _get_vector_pointer(context, builder, output, args)
        first = builder.insert_element(vector(ir.Undefined), args[2], WORD(0))
        broadcast_mask = ir.VectorType(ir.IntType(32), 64)(None)
        builder.store(builder.shuffle_vector(first, first, broadcast_mask), pointer, align=1)

    return types.void(output, types.int64, output.dtype), generate_code


@intrinsic
def compare_with_half(_: Any, values: Any, index: Any) -> Any:
    """Return two words that mark which of `values[index : index + 64]` are > 0.5 and == 0.5."""
    pair = types.UniTuple(types.int64, 2)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, vector = _get_vector_pointer(context, builder, values, args)
        loaded, half = builder.load(pointer, align=1, typ=vector), vector([0.5] * 64)
        masks = [builder.fcmp_ordered(relation, loaded, half) for relation in (">", "==")]
        return context.make_tuple(builder, pair, [builder.bitcast(mask, WORD) for mask in masks])

    return pair(values, types.int64), generate_code
