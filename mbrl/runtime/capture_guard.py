"""Detection of changes that make a captured CUDA graph stale.

A graph holds the numbers and tensor addresses that Python passed to its kernels, so a reward that
reads a global `target` would keep the old value. Three kinds of code are treated differently:

- Built-in parts read only their arguments and attributes, so their attributes are compared.
- A `UserFunction` is traced once by `torch.compile`, whose guards then detect any change.
- Any other user's code, such as a subclass of `Model`, cannot be guarded.
"""

import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from mbrl.runtime.compilation import clone_function
from mbrl.runtime.pytree import list_leaves
from mbrl.runtime.torch_internals import disable_recompilation
from mbrl.runtime.user_function import RecordedCalls, UserFunction


class CaptureGuard:
    """Records what a call read from Python, to tell whether a graph of that call is still valid.

    Args:
        parts: the objects that the call reads, built-in or a user's, in any nest of containers.
        calls: the calls of users' functions that it made.
        device: the device of the graph.
        force: whether to assume that users' code does not change, in place of guarding it.

    Attributes:
        allows_capture: whether all code is guarded, or assumed not to change. A user's class
            declares the latter with the attribute `capturable = True`.
    """

    def __init__(
        self, parts: Any, calls: RecordedCalls, device: torch.device, *, force: bool = False
    ) -> None:
        self._containers: list[Iterable[Any]] = []
        self._tensors: list[Tensor] = []
        self._probe: _FunctionProbe | None = None
        has_unguarded_code = self._register_parts((parts, *calls))
        self.allows_capture = force or not has_unguarded_code
        user_calls = {key: value for key, value in calls.items() if not _is_built_in(key.fn)}
        if user_calls and self.allows_capture and not force:
            self._probe = _FunctionProbe(user_calls, device)
            uses_numpy = any(function.numpy for function in user_calls)
            self.allows_capture = not uses_numpy and self._probe.trace_calls()
        self._values, self._addresses = self._take_snapshot()

    def is_current(self) -> bool:
        """Return whether the call would still read the same values and tensor addresses."""
        values, addresses = self._take_snapshot()
        return (
            addresses == self._addresses
            and len(values) == len(self._values)
            and all(map(operator.is_, values, self._values, strict=True))
            and (self._probe is None or self._probe.is_current())
        )

    def _take_snapshot(self) -> tuple[list[Any], list[int]]:
        values = list(itertools.chain.from_iterable(self._containers))
        return values, list(map(Tensor.data_ptr, self._tensors))

    def _register_parts(self, parts: Any) -> bool:
        """Register the containers and tensors in `parts`; return whether any code is unguarded."""
        pending, visited, user_code, probed_ids = [parts], {}, [], set()
        while pending:
            if id(value := pending.pop()) in visited:
                continue
            visited[id(value)] = value  # The reference keeps its id from being reused.
            if isinstance(value, UserFunction) and not _is_built_in(value.fn):
                # Built-in code calls other methods of a built-in class than the probed one.
                if not _has_built_in_base(owner := _get_owner(value.fn)):
                    probed_ids.add(id(owner))
            elif isinstance(value, Tensor):
                self._tensors.append(value)
            elif _is_user_code(value):
                user_code.append(value)
            else:
                pending += self._register_members(value)
        return any(
            id(owner) not in probed_ids and not getattr(owner, "capturable", False)
            for owner in map(_get_owner, user_code)
        )

    def _register_members(self, value: Any) -> Iterable[Any]:
        """Return the objects that `value` holds, and register them if they can be replaced."""
        members: Iterable[Any]
        match value:
            case tuple():
                return value
            case types.MethodType():
                return value.__self__, value.__func__
            case functools.partial():
                return value.func, value.args, value.keywords
            case types.FunctionType():
                return _iterate_closure(value)
            case list():
                members = value
            case dict():
                members = value.values()
            case _ if isinstance(value, nn.Module) or _get_package(type(value)) == "mbrl":
                members = getattr(value, "__dict__", {}).values()
            case _:
                return ()
        self._containers.append(members)
        return members


def _iterate_closure(fn: types.FunctionType) -> Iterator[Any]:
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents


def _get_owner(value: Any) -> Any:
    """Return the object of a bound method, or else `value` itself."""
    return value.__self__ if isinstance(value, types.MethodType) else value


def _get_package(value: Any) -> str:
    """Return the top-level package that defines a function, a class, or the class of `value`."""
    if isinstance(value, types.FunctionType):  # `functools.wraps` overwrites `__module__`.
        module = value.__globals__.get("__name__")
    elif isinstance(value, type | types.BuiltinFunctionType):
        module = value.__module__
    else:
        module = type(value).__module__
    return str(module).partition(".")[0]


def _is_built_in(fn: Callable[..., Any]) -> bool:
    """Return whether `fn` is a function or object of the toolkit, or such an object's method."""
    return _get_package(_get_owner(fn)) == "mbrl"


def _has_built_in_base(value: Any) -> bool:
    return any(_get_package(base) == "mbrl" for base in type(value).__mro__)


def _is_user_code(value: Any) -> bool:
    """Return whether `value` is a user's callable, or of a user's subclass of a built-in class."""
    if isinstance(value, functools.partial) or _get_package(_get_owner(value)) in ("mbrl", "torch"):
        return False
    return callable(value) or _has_built_in_base(value)


class _GraphReachedError(Exception):
    """Carries the addresses of a traced graph's inputs out of a probe, before anything runs."""


def _call_functions(calls: list[Any], marker: Tensor) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # A guard has failed.
        return None
    # The operation on `marker` ensures that there is a graph, even if no function computes.
    return [fn(*arguments, **keywords) for fn, arguments, keywords in calls], marker + 1


class _FunctionProbe:
    """Evaluates the guards that `torch.compile` builds for `calls`, without running them.

    The compiled graph only raises, so the functions' side effects are not applied either. All
    calls share one graph, since entering it costs more than the guards do.
    """

    def __init__(self, calls: RecordedCalls, device: torch.device) -> None:
        self._calls = [(function.fn, *arguments) for function, arguments in calls.items()]
        self._marker = torch.zeros((), device=device)
        self._entry_point = clone_function(_call_functions)
        self._run_existing = disable_recompilation(self._entry_point)
        self._addresses: list[int] | None = None

    def trace_calls(self) -> bool:
        """Trace the calls, and return whether they form one graph that uses no host tensor."""
        backend = functools.partial(_check_graph, device=self._marker.device)
        with contextlib.suppress(RuntimeError):  # Torch cannot compile on this version of Python.
            self._addresses = self._read_addresses(
                torch.compile(self._entry_point, backend=backend, fullgraph=True, dynamic=False)
            )
        return self._addresses is not None

    def is_current(self) -> bool:
        """Return whether all guards hold, and the graph's inputs have the same addresses."""
        return self._read_addresses(self._run_existing) == self._addresses

    def _read_addresses(self, call_functions: Callable[..., Any]) -> list[int] | None:
        try:
            call_functions(self._calls, self._marker)
        except _GraphReachedError as error:
            return list(error.args)
        except Exception:  # Tracing failed, which raises many types.
            return None
        return None  # A guard failed, or compilation is disabled.


def _check_graph(
    graph: fx.GraphModule, inputs: list[Any], *, device: torch.device
) -> Callable[..., Any]:
    """Serve as a `torch.compile` backend that accepts only graphs whose tensors are on `device`.

    Torch does not guard the values of host tensors, and it traces NumPy arrays and Python's random
    numbers as such. A CUDA graph would keep the values that they had at its capture.
    """
    values = list_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    tensors = [value for value in values if isinstance(value, Tensor)]
    if any(not isinstance(value, Tensor) or value.device != device for value in inputs + tensors):
        raise ValueError(f"The function uses values that are not tensors on {device}.")
    return _report_addresses


def _report_addresses(*inputs: Tensor) -> NoReturn:
    raise _GraphReachedError(*map(Tensor.data_ptr, inputs))
