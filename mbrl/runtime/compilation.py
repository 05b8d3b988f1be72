"""`torch.compile` with an eager fallback, and the limits within which compiling is amortized."""

import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Self

import torch

from mbrl.runtime.torch_internals import disable_recompilation, make_dynamic_int
from mbrl.runtime.user_function import is_recording_calls

BREAK_EVEN_DECISIONS = 25_000
"""The number of decisions after which compiling is amortized.

Compiling takes about a second for each model step in an iteration, and saves tens of microseconds
a step. Both grow with the plan, so the break-even point is a number of decisions. A count, unlike
a measured time, also keeps seeded runs reproducible."""
MAX_COMPILED_MODEL_STEPS = 2**20
"""The most model steps in a compiled iteration. A larger one may run in chunks, each traced."""
_MAX_COMPILATIONS = 256
"""The limit for one variant. Each warmup after a change adds a few, and torch's default is 8."""


def clone_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Copy `fn`, which must have no closure or defaults, with a code object of its own.

    Torch caches compilations by code object, and keeps only a few for each.
    """
    return types.FunctionType(fn.__code__.replace(), fn.__globals__)


def _call_if_compiled(fn: Callable[..., Any], *arguments: Any) -> Any:
    """Return `fn(*arguments)` in compiled code, and None if no compilation was used."""
    return fn(*arguments) if torch.compiler.is_dynamo_compiling() else None


class _CompiledVariants(dict[Hashable, tuple[Callable[..., Any], Callable[..., Any]]]):
    """For each variant, an entry point that may compile and one that may not.

    Guards make compiled code valid for any caller, so deep copies share it. Pickles omit it.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class CompilableFunction:
    """Runs `fn` compiled where a compilation matches the call, and otherwise eagerly.

    Integer arguments stay variables, so that iterations of the same size share one compilation.

    Attributes:
        fn: the eager function, which must be pure and must not return None.
        compiled: whether `compile` has been called, and compiling has not failed.
        may_compile: whether a call that no compilation matches creates one, which takes seconds.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.compiled = self.may_compile = False
        self._is_checked = self._should_warn = self._is_on_cpu = False
        self._variants = _CompiledVariants()

    @property
    def lacks_code(self) -> bool:
        """Whether it should run compiled but has no compilation, as after unpickling."""
        return self.compiled and not self._variants

    def compile(self, device: torch.device, *, warn: bool) -> None:
        """Enable compilation for `device`. With `warn`, a failure to compile is reported."""
        self.compiled, self._should_warn, self._is_on_cpu = True, warn, device.type == "cpu"

    def __call__(self, variant: Hashable, *arguments: Any) -> Any:
        """Return `fn(*arguments)`. Calls with different sizes must differ in `variant`."""
        if self.compiled and (self.may_compile or variant in self._variants):
            # Calls of users' functions are checked and recorded only in eager mode, whose
            # tracebacks are also short.
            if not self._is_checked or is_recording_calls():
                self.fn(*arguments)
                self._is_checked = True
            try:
                if (result := self._run_compiled(variant, arguments)) is not None:
                    return result
            except Exception as error:  # Torch raises many types. A real error recurs eagerly.
                result = self.fn(*arguments)
                self.compiled = False
                if self._should_warn:
                    cause = str(error).strip().partition("\n")[0]
                    warnings.warn(f"Planning runs uncompiled: {cause}", stacklevel=2)
                return result
        return self.fn(*arguments)

    def _run_compiled(self, variant: Hashable, arguments: tuple[Any, ...]) -> Any:
        """Return the result of compiled code, or None if there is none for these arguments."""
        if variant not in self._variants:
            # The C++ wrapper removes Python from between the kernels, as a graph does on a GPU.
            options: dict[str, Any] = {"cpp_wrapper": self._is_on_cpu}
            entry_point = clone_function(_call_if_compiled)
            self._variants[variant] = (
                torch.compile(entry_point, fullgraph=True, dynamic=False, options=options),
                disable_recompilation(entry_point),
            )
        compile_and_run, run_existing = self._variants[variant]
        values = [make_dynamic_int(value) if type(value) is int else value for value in arguments]
        if not self.may_compile:
            return run_existing(self.fn, *values)
        with torch.compiler.config.patch(recompile_limit=_MAX_COMPILATIONS):  # type: ignore[attr-defined]
            return compile_and_run(self.fn, *values)
