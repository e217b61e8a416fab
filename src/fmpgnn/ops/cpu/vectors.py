"""Vector instructions on raw addresses, for Numba.

The kernel passes a ``zero`` around, whose type says the precision and the number of lanes. So one source
serves every kind of vector, and Numba can still keep the compiled code on disk.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_I8, _I32, _I64 = map(ir.IntType, (8, 32, 64))
_CACHE_LINE = 64


class Vector(types.Type):
    """``lanes`` floats of ``size`` bytes. A ``masked`` one moves only as many as a row has left."""

    def __init__(self, size, lanes, masked):
        self.size, self.lanes, self.masked = size, lanes, masked
        self.element = ir.FloatType() if size == 4 else ir.DoubleType()
        self.ir = ir.VectorType(self.element, lanes)
        self.suffix = f"v{lanes}f{8 * size}"
        super().__init__(self.suffix + "masked" * masked)


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager, vector):
        super().__init__(manager, vector, vector.ir)


def _call(builder, name, result, *args):
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _spread(builder, value, lanes):
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, lanes)(None))


def _mask(builder, count, lanes):
    places = ir.VectorType(_I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", places, _spread(builder, builder.trunc(count, _I32), lanes))


@intrinsic(prefer_literal=True)
def zeros(_, size, lanes, masked):
    vector = Vector(size.literal_value, lanes.literal_value, masked.literal_value)
    return vector(size, lanes, masked), lambda *_: vector.ir(None)


@intrinsic
def size_and_lanes(_, zero):
    pair = types.UniTuple(types.int64, 2)
    return pair(zero), lambda context, builder, *_: context.make_tuple(
        builder, pair, [_I64(zero.size), _I64(zero.lanes)]
    )


@intrinsic
def load(_, zero, address, count):
    def emit(context, builder, signature, args):
        pointer = builder.inttoptr(args[1], zero.ir.as_pointer())
        if not zero.masked:
            return builder.load(pointer, align=zero.size, typ=zero.ir)
        name, mask = f"llvm.masked.load.{zero.suffix}.p0", _mask(builder, args[2], zero.lanes)
        return _call(builder, name, zero.ir, pointer, _I32(zero.size), mask, args[0])

    return zero(zero, types.int64, types.int64), emit


@intrinsic
def store(_, value, address, count):
    def emit(context, builder, signature, args):
        pointer = builder.inttoptr(args[1], value.ir.as_pointer())
        if value.masked:
            name, mask = f"llvm.masked.store.{value.suffix}.p0", _mask(builder, args[2], value.lanes)
            _call(builder, name, ir.VoidType(), args[0], pointer, _I32(value.size), mask)
        else:
            builder.store(args[0], pointer, align=value.size)

    return types.void(value, types.int64, types.int64), emit


@intrinsic
def store_sum(_, value, address):
    """Store the sum of the lanes as one float."""

    def emit(context, builder, signature, args):
        total, lanes = args[0], value.lanes
        while lanes > 1:
            lanes //= 2
            halves = (ir.VectorType(_I32, lanes)(list(range(first, first + lanes))) for first in (0, lanes))
            total = builder.fadd(*(builder.shuffle_vector(total, total, half) for half in halves))
        builder.store(
            builder.extract_element(total, _I32(0)), builder.inttoptr(args[1], value.element.as_pointer())
        )

    return types.void(value, types.int64), emit


@intrinsic
def spread(_, zero, address, index):
    """Entry ``index`` of an array of floats, in every lane."""

    def emit(context, builder, signature, args):
        pointer = builder.gep(builder.inttoptr(args[1], zero.element.as_pointer()), [args[2]])
        return _spread(builder, builder.load(pointer, typ=zero.element), zero.lanes)

    return zero(zero, types.int64, types.int64), emit


@intrinsic
def integer(_, address, index):
    """Entry ``index`` of an array of int32."""

    def emit(context, builder, signature, args):
        pointer = builder.gep(builder.inttoptr(args[0], _I32.as_pointer()), [args[1]])
        return builder.sext(builder.load(pointer, typ=_I32), _I64)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def fma(_, a, b, c):
    """``a · b + c``."""
    name = f"llvm.fmuladd.{a.suffix}"
    return a(a, b, c), lambda context, builder, signature, args: _call(builder, name, a.ir, *args)


@intrinsic
def add(_, a, b):
    return a(a, b), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def subtract(_, a, b):
    return a(a, b), lambda context, builder, signature, args: builder.fsub(*args)


@intrinsic
def prefetch(_, zero, address):
    def emit(context, builder, signature, args):
        for offset in range(0, zero.size * zero.lanes, _CACHE_LINE):
            pointer = builder.inttoptr(builder.add(args[1], _I64(offset)), _I8.as_pointer())
            # For reading, into every level of the cache, as data.
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    return types.void(zero, types.int64), emit


@intrinsic
def call(_, address):
    """What the C function at ``address`` returns, given no arguments."""

    def emit(context, builder, signature, args):
        function = builder.inttoptr(args[0], ir.FunctionType(_I32, []).as_pointer())
        return builder.sext(builder.call(function, []), _I64)

    return types.int64(types.int64), emit
