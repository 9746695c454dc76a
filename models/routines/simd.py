"""Eight float32 values in one SIMD register, as a type for Numba kernels.

A Gibbs step is a few products over the topics and one draw. Numba does not vectorise loops that short,
so the sampler and the fold-in keep a topic in each lane.
LLVM lowers the vectors to whatever the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

SIMD_WIDTH = 8
_LLVM_VECTOR_TYPE = ir.VectorType(ir.FloatType(), SIMD_WIDTH)
_ZERO = ir.Constant(_LLVM_VECTOR_TYPE, [0.0] * SIMD_WIDTH)
_ONE = ir.Constant(_LLVM_VECTOR_TYPE, [1.0] * SIMD_WIDTH)


class _SimdVectorType(types.Type):
    """The Numba type of the vector."""


_simd_vector = _SimdVectorType("SimdVector")
register_model(_SimdVectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _LLVM_VECTOR_TYPE)
)


def _emit_shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    """Permute the lanes of `vector` by `order`, where the index `SIMD_WIDTH` selects zero."""
    return builder.shuffle_vector(
        vector, _ZERO, ir.Constant(ir.VectorType(ir.IntType(32), SIMD_WIDTH), order)
    )


def _emit_broadcast(builder: Any, value: Any) -> Any:
    return _emit_shuffle(builder, builder.insert_element(_ZERO, value, ir.IntType(32)(0)), [0] * SIMD_WIDTH)


def _emit_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _LLVM_VECTOR_TYPE.as_pointer()), [arguments[1]])


@intrinsic
def load_vector(_: Any, table: Any, row: Any) -> Any:
    """Load `row` of a C-ordered float32 `table` with `SIMD_WIDTH` columns."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            _emit_row_pointer(context, builder, signature, arguments), align=4, typ=_LLVM_VECTOR_TYPE
        )

    return _simd_vector(table, types.int64), emit


@intrinsic
def store_vector(_: Any, table: Any, row: Any, values: Any) -> Any:
    """Store `values` in `row` of a C-ordered float32 `table` with `SIMD_WIDTH` columns."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_row_pointer(context, builder, signature, arguments), align=4)

    return types.void(table, types.int64, _simd_vector), emit


@intrinsic
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(builder, context.cast(builder, arguments[0], signature.args[0], types.float32))

    return _simd_vector(types.unliteral(value)), emit


@intrinsic
def sum_lanes(_: Any, values: Any) -> Any:
    """Return a vector with the sum of `values` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = arguments[0]
        for distance in (1, 2, 4):
            order = [lane ^ distance for lane in range(SIMD_WIDTH)]
            total = builder.fadd(total, _emit_shuffle(builder, total, order))
        return total

    return _simd_vector(_simd_vector), emit


@intrinsic
def sample_categorical(_: Any, weights: Any, uniform: Any) -> Any:
    """Sample a lane by `weights`, given `uniform` in [0, 1). Return its index and its one-hot vector."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cumulative = arguments[0]
        # In this order of additions, the rounded prefix sum never decreases, so exactly one lane is selected.
        for order in ([8, 0, 8, 2, 8, 4, 8, 6], [8, 8, 1, 1, 8, 8, 5, 5], [8, 8, 8, 8, 3, 3, 3, 3]):
            cumulative = builder.fadd(cumulative, _emit_shuffle(builder, cumulative, order))
        target = builder.fmul(
            _emit_broadcast(builder, arguments[1]),
            _emit_shuffle(builder, cumulative, [SIMD_WIDTH - 1] * SIMD_WIDTH),
        )
        reached = builder.fcmp_ordered(">", cumulative, target)
        reached_before = builder.fcmp_ordered(">", _emit_shuffle(builder, cumulative, [8, *range(7)]), target)
        one_hot = builder.select(builder.xor(reached, reached_before), _ONE, _ZERO)
        lane = builder.ctpop(builder.bitcast(builder.not_(reached), ir.IntType(SIMD_WIDTH)))
        return context.make_tuple(builder, signature.return_type, [lane, one_hot])

    return types.Tuple([types.uint8, _simd_vector])(_simd_vector, types.float32), emit


def _define_operator(operation: Callable, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _simd_vector(_simd_vector, _simd_vector), lambda _c, builder, _s, pair: getattr(
            builder, instruction
        )(*pair)

    @overload(operation)
    def overload_for_vectors(left, right):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
        return (lambda left, right: apply(left, right)) if left == right == _simd_vector else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
