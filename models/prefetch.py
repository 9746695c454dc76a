"""A prefetch intrinsic for Numba kernels, which hides the memory latency of random access to a table."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# A loop prefetches this many iterations ahead, and twice as many for an index that locates the data.
PREFETCH_DISTANCE = 8


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    int32 = cgutils.int32_t
    function_type = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
    hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], function_type)
    read, high_locality, data_cache = int32(0), int32(3), int32(1)
    builder.call(hint, [pointer, read, high_locality, data_cache])


def _define_prefetch(_typing: Any, array: Any, row: Any) -> Any:
    """Start loading `array[row]` into the cache. An out-of-range `row` is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        view = context.make_array(array)(context, builder, arguments[0])
        index = context.cast(builder, arguments[1], row, types.intp)
        offset = builder.mul(index, builder.extract_value(view.strides, 0))
        _emit_prefetch(builder, cgutils.pointer_add(builder, view.data, offset, cgutils.voidptr_t))

    return types.void(array, row), emit


def _define_prefetch_address(_typing: Any, _address: Any) -> Any:
    """Start loading the memory at an integer address into the cache. An invalid address is harmless."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        _emit_prefetch(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t))

    return types.void(types.int64), emit


prefetch: Any = intrinsic(_define_prefetch)
prefetch_address: Any = intrinsic(_define_prefetch_address)
