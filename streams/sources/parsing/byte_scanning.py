"""Kernel primitives that read many bytes of a uint8 array at once, and never pass its end.

Indices are unsigned, so that Numba omits its check for negative ones.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from models.kernels import kernel, primitive_kernel

VECTOR_BYTES, WORD_BYTES = np.uint64(32), np.uint64(8)
_BYTE_VECTOR = ir.VectorType(ir.IntType(8), int(VECTOR_BYTES))
_ONE, _SPACE = np.uint64(1), np.uint8(ord(" "))


def _emit_load(context: Any, builder: Any, signature: Any, arguments: Any, value_type: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    pointer = builder.bitcast(builder.gep(data, [arguments[1]]), value_type.as_pointer())
    return builder.load(pointer, align=1, typ=value_type)


def _define_load_word(_typing: Any, data: Any, _index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_load(context, builder, signature, arguments, ir.IntType(64))

    return types.uint64(data, types.uint64), emit


def _build_vector_comparison(operator: str) -> Callable[..., Any]:
    """Return the definition of an intrinsic that compares signed bytes by `operator`, and packs the bits."""

    def define(_typing: Any, data: Any, _index: Any, _byte: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first_lane = builder.insert_element(_BYTE_VECTOR(None), arguments[2], ir.IntType(32)(0))
            zero_indices = ir.VectorType(ir.IntType(32), _BYTE_VECTOR.count)(None)
            pattern = builder.shuffle_vector(first_lane, first_lane, zero_indices)
            vector = _emit_load(context, builder, signature, arguments, _BYTE_VECTOR)
            lanes = builder.icmp_signed(operator, vector, pattern)
            return builder.zext(builder.bitcast(lanes, ir.IntType(_BYTE_VECTOR.count)), ir.IntType(64))

        return types.uint64(data, types.uint64, types.uint8), emit

    return define


_load_word: Any = intrinsic(_define_load_word)
_match_vector: Any = intrinsic(_build_vector_comparison("=="))
_match_below: Any = intrinsic(_build_vector_comparison("<"))
count_trailing_zeros: Any = trailing_zeros  # 64 for zero


@primitive_kernel
def load_word(data: np.ndarray, index: np.uint64) -> np.uint64:
    """Return the eight bytes of `data` from `index` as a little-endian integer, padded with zeros."""
    if index + WORD_BYTES <= np.uint64(len(data)):
        return _load_word(data, index)
    word = np.uint64(0)
    for offset in range(len(data) - np.int64(index)):
        word |= np.uint64(data[np.int64(index) + offset]) << np.uint64(8 * offset)
    return word


@primitive_kernel
def match_byte(data: np.ndarray, index: np.uint64, byte: np.uint8) -> np.uint64:
    """Return a bit for each of the `VECTOR_BYTES` bytes of `data` from `index`: whether it equals `byte`."""
    if index + VECTOR_BYTES <= np.uint64(len(data)):
        return _match_vector(data, index, byte)
    mask = np.uint64(0)
    for offset in range(len(data) - np.int64(index)):
        mask |= np.uint64(data[np.int64(index) + offset] == byte) << np.uint64(offset)
    return mask


@primitive_kernel
def find_byte(data: np.ndarray, cursor: np.uint64, end: np.uint64, byte: np.uint8) -> np.uint64:
    """Return the index of the first `byte` in `data[cursor:end]`, or else `end`."""
    while cursor < end:
        mask = match_byte(data, cursor, byte)
        if mask:
            return min(cursor + count_trailing_zeros(mask), end)
        cursor += VECTOR_BYTES
    return end


@primitive_kernel
def skip_printable_bytes(data: np.ndarray, cursor: np.uint64, first: np.uint8, second: np.uint8) -> np.uint64:
    """Return the index of the next control or non-ASCII byte, `first` or `second`. `data` must have one."""
    while cursor + VECTOR_BYTES <= np.uint64(len(data)):
        mask = _match_vector(data, cursor, first) | _match_vector(data, cursor, second)
        mask |= _match_below(data, cursor, _SPACE)
        if mask:
            return cursor + count_trailing_zeros(mask)
        cursor += VECTOR_BYTES
    while np.int8(data[cursor]) >= _SPACE and data[cursor] != first and data[cursor] != second:
        cursor += _ONE
    return cursor


def find_all_bytes(data: np.ndarray, byte: int) -> np.ndarray:
    """Return the indices (int64) at which the read-only `data` holds `byte`.

    >>> find_all_bytes(np.frombuffer(b"a,b,", np.uint8), ord(",")).tolist()
    [1, 3]
    """
    indices = np.empty(len(data) // 16, np.int64)
    if (count := _find_all_bytes(data, np.uint8(byte), indices)) > len(indices):
        _find_all_bytes(data, np.uint8(byte), indices := np.empty(count, np.int64))
    return indices[:count]


@kernel
def _find_all_bytes(data: np.ndarray, byte: np.uint8, indices: np.ndarray) -> int:
    """Return the count of matches, and store as many as fit in `indices`."""
    count = 0
    for start in range(0, len(data), np.int64(VECTOR_BYTES)):
        mask = match_byte(data, np.uint64(start), byte)
        while mask:
            if count < len(indices):
                indices[count] = start + np.int64(count_trailing_zeros(mask))
            count, mask = count + 1, mask & (mask - _ONE)
    return count
