"""Numba decorators for allocation-free kernels, and a notice when compilation starts."""

import sys
from collections.abc import Callable
from typing import Any

from numba import njit
from numba.core import event

JIT_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "_nrt": False, "error_model": "numpy"}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` without Numba's per-call reference counting. It must not allocate."""
    return njit(**JIT_OPTIONS)(function)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline `function` into each calling kernel, to avoid the cost of passing its arrays."""
    return njit(**JIT_OPTIONS, inline="always")(function)


def primitive_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` once, and make LLVM inline it: for a few instructions that many loops call."""
    return njit(**JIT_OPTIONS, forceinline=True)(function)


class _CompilationListener(event.Listener):
    """Prints one notice that explains the compilation delay of a first run."""

    has_notified = False

    def on_start(self, _: event.Event) -> None:
        if not self.has_notified:
            self.has_notified = True
            print("Compiling for this machine. This happens once and takes some seconds.", file=sys.stderr)

    def on_end(self, _: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationListener())
