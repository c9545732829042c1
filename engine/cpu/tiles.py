"""SIMD operations for the Numba kernels. A tile is a fixed number of float32 vectors, which stay in registers.

Numba vectorizes a sum only if it may reorder it, and then orders it differently in each loop. With explicit vectors the
order is ours, so a row's result does not depend on the rows beside it. LLVM maps the vectors to AVX2, AVX-512 or NEON.

Arrays must be contiguous, and are indexed as if flat, without bounds checks. numpy has no bfloat16, so uint16 stands
for it. A pair is two neighbouring bfloat16 or int16, which are loaded and stored as if they were one float32.

Numba's cache notices changes to a kernel's own file only: after editing this one, delete `__pycache__`.
"""

import math
import operator
from collections.abc import Callable

from llvmlite import binding, ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Numba compiles for this processor, unless its settings name other features.
FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in FEATURES else 8
IS_ZEN_WITH_AVX512 = "+sse4a" in FEATURES and LANES == 16  # Only AMD has SSE4a.
HAS_PAIR_INSTRUCTIONS = "+avx512bf16" in FEATURES and LANES == 16
CACHE_LINE = 64
# LLVM's 3 fetches into the first cache, and 2 into the second. Zen 5 reads weights 5 to 10% faster with the first.
PREFETCH_LOCALITY = 3 if IS_ZEN_WITH_AVX512 else 2
# Adding this to a float32 rounds it to an integer, and leaves that in the lowest bits.
ROUNDING_SHIFT = 1.5 * 2**23
FLOAT, INT = ir.FloatType(), ir.IntType(32)
VECTOR, PAIRS = ir.VectorType(FLOAT, LANES), ir.VectorType(ir.IntType(16), 2 * LANES)

# For functions that only other kernels call, for those that Python calls, and for those with a `prange`.
helper = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
kernel = njit(error_model="numpy", no_cfunc_wrapper=True, nogil=True, cache=True)
parallel_kernel = njit(error_model="numpy", no_cfunc_wrapper=True, nogil=True, cache=True, parallel=True)


class Tile(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Tile({count})")


@register_model(Tile)
class TileModel(models.PrimitiveModel):
    def __init__(self, manager: object, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(VECTOR, tile.count))


# These functions emit LLVM instructions. Most take a scalar or a vector.


def _shaped(element: ir.Type, like: ir.Value) -> ir.Type:
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def vectors_of(builder: ir.IRBuilder, tile: ir.Value) -> list[ir.Value]:
    return [builder.extract_value(tile, index) for index in range(tile.type.count)]


def _lanes(builder: ir.IRBuilder, vector: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(INT, len(lanes)), lanes))


def _splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _lanes(builder, builder.insert_element(VECTOR(ir.Undefined), value, INT(0)), [0] * LANES)


def _multiply_add(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, added: ir.Value) -> ir.Value:
    kind = ir.FunctionType(VECTOR, [VECTOR] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(function, [first, second, added])


def _maximum(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _widened(builder: ir.IRBuilder, stored: ir.Value, dtype: types.Number) -> ir.Value:
    if dtype == types.uint16:
        bits = _shaped(INT, stored)
        return builder.bitcast(builder.shl(builder.zext(stored, bits), bits(16)), _shaped(FLOAT, stored))
    return builder.sitofp(stored, _shaped(FLOAT, stored)) if dtype == types.int8 else stored


def _narrowed(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The bits of the nearest bfloat16, with ties to even."""
    kind = _shaped(INT, value)
    bits = builder.bitcast(value, kind)
    half = builder.add(builder.and_(builder.lshr(bits, kind(16)), kind(1)), kind(0x7FFF))
    return builder.trunc(builder.lshr(builder.add(bits, half), kind(16)), _shaped(ir.IntType(16), value))


def _nearest_integers(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Only the lowest 16 bits of each lane are meant to be used."""
    return builder.bitcast(builder.fadd(vector, VECTOR(ROUNDING_SHIFT)), _shaped(INT, vector))


def _stored(builder: ir.IRBuilder, vector: ir.Value, dtype: types.Number) -> ir.Value:
    if dtype in (types.int8, types.int16):
        return builder.trunc(_nearest_integers(builder, vector), _shaped(ir.IntType(dtype.bitwidth), vector))
    return _narrowed(builder, vector) if dtype == types.uint16 else vector


def _rounded(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _widened(builder, _narrowed(builder, value), types.uint16)


def _pair_instruction(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: list[ir.Value]) -> ir.Value:
    """llvmlite has no bfloat16 type. LLVM also takes these instructions with integers in its place."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx512bf16.{name}.512")
    return builder.call(function, arguments)


def _join_pairs(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Round two vectors to bfloat16, and put their lanes side by side."""
    order = ir.VectorType(INT, 2 * LANES)([lane + half * LANES for lane in range(LANES) for half in (0, 1)])
    if HAS_PAIR_INSTRUCTIONS:
        halves = [_pair_instruction(builder, "cvtne2ps2bf16", PAIRS, [second, first])] * 2
    else:
        halves = [_narrowed(builder, first), _narrowed(builder, second)]
    return builder.bitcast(builder.shuffle_vector(*halves, order), VECTOR)


def _multiply_add_pairs(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, added: ir.Value) -> ir.Value:
    """Add both products of each lane's pairs. The slow form lets any processor run the tests."""
    pairs = [builder.bitcast(vector, PAIRS) for vector in (first, second)]
    if HAS_PAIR_INSTRUCTIONS:
        words = [builder.bitcast(one, ir.VectorType(INT, LANES)) for one in pairs]
        return _pair_instruction(builder, "dpbf16ps", VECTOR, [added, *words])
    for half in (1, 0):
        lanes = [*range(half, 2 * LANES, 2)]
        factors = (_widened(builder, _lanes(builder, one, lanes), types.uint16) for one in pairs)
        added = _multiply_add(builder, next(factors), next(factors), added)
    return added


def _join_integers(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Round two vectors to int16, and put their lanes side by side."""
    bits = _shaped(INT, first)
    low, high = _nearest_integers(builder, first), _nearest_integers(builder, second)
    return builder.bitcast(builder.or_(builder.and_(low, bits(0xFFFF)), builder.shl(high, bits(16))), VECTOR)


def _multiply_add_integers(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, added: ir.Value) -> ir.Value:
    """Add both products of each lane's pairs of int16 to its int32. LLVM knows this pattern as one instruction."""
    wide = builder.mul(*(builder.sext(builder.bitcast(one, PAIRS), _shaped(INT, PAIRS(0))) for one in (first, second)))
    both = builder.add(*(_lanes(builder, wide, [*range(half, 2 * LANES, 2)]) for half in (0, 1)))
    return builder.bitcast(builder.add(builder.bitcast(added, both.type), both), VECTOR)


def _from_integers(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    return builder.sitofp(builder.bitcast(sums, _shaped(INT, sums)), VECTOR)


def _exp(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """exp(x) = 2**n * exp(x - n * log(2)), by a Taylor series. Zero below -80, since subnormal numbers are slow."""
    value = builder.select(builder.fcmp_ordered(">", value, VECTOR(88.0)), VECTOR(88.0), value)
    shift, bits = VECTOR(ROUNDING_SHIFT), ir.VectorType(INT, LANES)
    shifted = _multiply_add(builder, value, VECTOR(1 / math.log(2)), shift)
    whole, rest, series = builder.fsub(shifted, shift), value, VECTOR(1 / math.factorial(7))
    for part in (355 / 512, math.log(2) - 355 / 512):  # The first part of log(2) multiplies without rounding.
        rest = _multiply_add(builder, whole, VECTOR(-part), rest)
    for power in reversed(range(7)):
        series = _multiply_add(builder, series, rest, VECTOR(1 / math.factorial(power)))
    scale = builder.shl(builder.add(builder.bitcast(shifted, bits), bits(127)), bits(23))
    result = builder.fmul(series, builder.bitcast(scale, VECTOR))
    return builder.select(builder.fcmp_ordered("<", value, VECTOR(-80.0)), VECTOR(0.0), result)


def _pointers(context, builder: ir.IRBuilder, array_type: types.Array, arguments, count: int) -> list[ir.Value]:
    array, index, stride = arguments[:3]
    first = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
    return [builder.gep(first, [builder.mul(stride, stride.type(step))]) for step in range(count)]


def _as_vector(builder: ir.IRBuilder, pointer: ir.Value, length: int = LANES) -> ir.Value:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, length).as_pointer())


# These are what kernels call. Each returns its signature and a function that emits it. A `count` must be a constant.
operation = intrinsic(prefer_literal=True)


@operation
def fill(typing, value, count):
    """A tile with `value` in every lane."""

    def emit(context, builder, signature, arguments):
        return cgutils.pack_array(builder, [_splat(builder, arguments[0])] * count.literal_value)

    return Tile(count.literal_value)(types.float32, count), emit


@operation
def load(typing, array, index, stride, count):
    """Vector i of the tile is the values from `index + i * stride` on, widened to float32."""

    def emit(context, builder, signature, arguments):
        pointers = _pointers(context, builder, array, arguments, count.literal_value)
        stored = [builder.load(_as_vector(builder, pointer), align=1) for pointer in pointers]
        return cgutils.pack_array(builder, [_widened(builder, vector, array.dtype) for vector in stored])

    return Tile(count.literal_value)(array, types.intp, types.intp, count), emit


@operation
def load_integers(typing, array, index, stride, count):
    """As `load`, but a vector takes twice as many int8 or int16, as pairs of int16."""

    def emit(context, builder, signature, arguments):
        pointers = _pointers(context, builder, array, arguments, count.literal_value)
        stored = [builder.load(_as_vector(builder, pointer, 2 * LANES), align=1) for pointer in pointers]
        return cgutils.pack_array(builder, [builder.bitcast(builder.sext(one, PAIRS), VECTOR) for one in stored])

    return Tile(count.literal_value)(array, types.intp, types.intp, count), emit


@operation
def broadcast(typing, array, index, stride, count):
    """Vector i of the tile has the float32 at `index + i * stride` in every lane."""

    def emit(context, builder, signature, arguments):
        pointers = _pointers(context, builder, array, arguments, count.literal_value)
        return cgutils.pack_array(builder, [_splat(builder, builder.load(pointer)) for pointer in pointers])

    return Tile(count.literal_value)(array, types.intp, types.intp, count), emit


@operation
def store(typing, array, index, stride, tile):
    """The reverse of `load`, into float32 or bfloat16, or to the nearest int8 or int16."""

    def emit(context, builder, signature, arguments):
        pointers = _pointers(context, builder, array, arguments, tile.count)
        for pointer, vector in zip(pointers, vectors_of(builder, arguments[3]), strict=True):
            builder.store(_stored(builder, vector, array.dtype), _as_vector(builder, pointer), align=1)

    return types.void(array, types.intp, types.intp, tile), emit


@operation
def prefetch(typing, array, index, count):
    """Start to bring `count` vectors into the cache. An index past the array's end does no harm."""

    def emit(context, builder, signature, arguments):
        per_line = CACHE_LINE * 8 // array.dtype.bitwidth
        lines, stride = math.ceil(count.literal_value * LANES / per_line), arguments[1].type(per_line)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT, INT, INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for pointer in _pointers(context, builder, array, [*arguments[:2], stride], lines):
            address = builder.bitcast(pointer, cgutils.voidptr_t)
            builder.call(function, [address, INT(0), INT(PREFETCH_LOCALITY), INT(1)])

    return types.void(array, types.intp, count), emit


def _outer(multiply_add: Callable[..., ir.Value]):
    """An operation that adds `first[i] * second[j]` to vector `i * len(second) + j` of `sums`, and returns them."""

    @operation
    def outer(typing, sums, first, second):
        def emit(context, builder, signature, arguments):
            totals, firsts, seconds = (vectors_of(builder, tile) for tile in arguments)
            pairs = [(one, other) for one in firsts for other in seconds]
            added = [multiply_add(builder, *pair, total) for pair, total in zip(pairs, totals, strict=True)]
            return cgutils.pack_array(builder, added)

        return sums(sums, first, second), emit

    return outer


def _reduction(combine: Callable[..., ir.Value]):
    """An operation that gives a tuple with one number for each vector of a tile."""

    def reduce(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        while half := vector.type.count // 2:
            vector = combine(builder, *(_lanes(builder, vector, [*range(at, at + half)]) for at in (0, half)))
        return builder.extract_element(vector, INT(0))

    @operation
    def reduction(typing, tile):
        def emit(context, builder, signature, arguments):
            return cgutils.pack_array(builder, [reduce(builder, one) for one in vectors_of(builder, arguments[0])])

        return types.UniTuple(types.float32, tile.count)(tile), emit

    return reduction


def _unary(apply: Callable[..., ir.Value]):
    """An elementwise operation on a tile or a float32."""

    @operation
    def unary(typing, value):
        def emit(context, builder, signature, arguments):
            if not isinstance(value, Tile):
                return apply(builder, arguments[0])
            return cgutils.pack_array(builder, [apply(builder, one) for one in vectors_of(builder, arguments[0])])

        kind = value if isinstance(value, Tile) else types.float32
        return kind(kind), emit

    return unary


def _binary(function: Callable[..., object], apply: Callable[..., ir.Value]) -> None:
    """Let one of Python's functions or operators work elementwise on two tiles of one size."""

    @type_callable(function)
    def result_type(typing):
        return lambda first, second: first if isinstance(first, Tile) and first == second else None

    @lower_builtin(function, Tile, Tile)
    def emit(context, builder, signature, arguments):
        pairs = zip(*(vectors_of(builder, tile) for tile in arguments), strict=True)
        return cgutils.pack_array(builder, [apply(builder, *pair) for pair in pairs])


@operation
def widened(typing, stored):
    """One stored bfloat16 as a float32."""
    return types.float32(stored), lambda context, builder, _, arguments: _widened(builder, arguments[0], stored)


@operation
def narrowed(typing, value):
    """One float32 as a stored bfloat16."""
    return types.uint16(types.float32), lambda context, builder, _, arguments: _narrowed(builder, arguments[0])


def maximum(first, second):
    """The larger of two tiles in each lane."""
    raise NotImplementedError("only kernels can call this")


def join_pairs(first, second):
    """Two tiles rounded to bfloat16, as one tile of pairs."""
    raise NotImplementedError("only kernels can call this")


def join_integers(first, second):
    """Two tiles rounded to int16, as one tile of pairs."""
    raise NotImplementedError("only kernels can call this")


add_outer_integers, from_integers = _outer(_multiply_add_integers), _unary(_from_integers)
add_outer, add_outer_pairs = _outer(_multiply_add), _outer(_multiply_add_pairs)
lane_sums, lane_maxima = _reduction(ir.IRBuilder.fadd), _reduction(_maximum)
rounded, exp = _unary(_rounded), _unary(_exp)
_binary(operator.add, ir.IRBuilder.fadd)
_binary(operator.sub, ir.IRBuilder.fsub)
_binary(operator.mul, ir.IRBuilder.fmul)
_binary(operator.truediv, ir.IRBuilder.fdiv)
_binary(maximum, _maximum)
_binary(join_pairs, _join_pairs)
_binary(join_integers, _join_integers)
