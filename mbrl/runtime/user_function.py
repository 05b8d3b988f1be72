"""Calls of a user's function, with checks that turn a mistake in it into an `InputError`."""

import contextlib
import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mbrl.errors import InputError
from mbrl.resolution import require_float32_resolution
from mbrl.runtime.pytree import cast_floats, list_leaves, map_tensors
from mbrl.runtime.torch_internals import get_write_count

ContextValues = Mapping[str, Any]
"""The `context` of `MPC.act`: a dict, possibly nested, of tensors with a leading batch axis."""

RecordedCalls = dict["UserFunction", tuple[tuple[Any, ...], dict[str, Any]]]
"""The positional and keyword arguments of the first call of each function."""

_recorded_calls: ContextVar[RecordedCalls | None] = ContextVar("recorded_calls", default=None)
DTYPE_ERROR_PATTERN = re.compile("dtype|double|float", re.IGNORECASE)


class UserFunction:
    """A user's function whose inputs and result share a leading batch axis B.

    Args:
        role: what error messages call the function, such as "reward function".
        fn: the function or module. If it has a parameter named `context`, that receives a dict
            of tensors [B, ...].
        numpy: whether `fn` takes float64 arrays and returns an array, in place of tensors.
        require_floats: whether to reject a result [B] of booleans or integers, where it would be
            unclear which value is the good one.
        input_count: the number of leading parameters that are inputs even if one of them is
            named `context`.

    Attributes:
        name: the role and the name of `fn`, for error messages.
        reads_context: whether `fn` has a `context` parameter.
        requires_context: whether that parameter has no default.
        input_dtype: the dtype to which float inputs are converted, once `fn` has rejected the
            other of float32 and float64. Until then they follow a first input of float64.
    """

    def __init__(
        self,
        role: str,
        fn: Callable[..., Any],
        numpy: bool = False,
        *,
        require_floats: bool = False,
        input_count: int = 0,
    ) -> None:
        if not callable(fn):
            raise InputError(f"The {role} must be a function, not {type(fn).__name__}.")
        self.fn, self.numpy, self.require_floats = fn, numpy, require_floats
        self.name = f"the {role} `{getattr(fn, '__name__', type(fn).__name__)}`"
        self.input_dtype: torch.dtype | None = None
        parameter = _find_context_parameter(fn, input_count)
        self.reads_context = parameter is not None
        self.requires_context = parameter is not None and parameter.default is parameter.empty

    def __call__(
        self, shape: tuple[int, ...], *inputs: Tensor, context: ContextValues | None = None
    ) -> Tensor:
        """Call the function on `inputs` [B, ...] and `context` [B, ...], and validate its result.

        Returns:
            A tensor of `shape`, in the dtype of the first input.
        """
        return self.validate_result(self.call_unchecked(*inputs, context=context), shape, inputs[0])

    def apply_to_rows(self, *inputs: Tensor, context: ContextValues | None = None) -> Tensor:
        """Compute one number for each row of `inputs`.

        Args:
            inputs: tensors [..., X], whose leading axes broadcast to those of the first.
            context: tensors [E, ...]. With them, the first input must be [..., E, N, X].

        Returns:
            A tensor with the leading axes of the first input.
        """
        batch_shape = inputs[0].shape[:-1]
        rows = [tensor.expand(*batch_shape, -1).flatten(0, -2) for tensor in inputs]
        if self.reads_context and context:

            def align_rows(value: Tensor) -> Tensor:
                expanded = value[:, None].expand(*batch_shape, *value.shape[1:])
                return expanded.flatten(0, len(batch_shape) - 1)

            context = map_tensors(align_rows, context)
        return self(rows[0].shape[:1], *rows, context=context).view(batch_shape)

    def call_unchecked(self, *inputs: Any, context: ContextValues | None = None) -> Any:
        """Call the function on `inputs` [B, ...] and `context` [B, ...], and return its result."""
        keywords: dict[str, Any] = {}
        if self.reads_context and (context or self.requires_context):
            keywords["context"] = dict(context or {})
        if self.numpy:
            if any(tensor.requires_grad for tensor in inputs):
                raise InputError(
                    f"There are no gradients through {self.name}, which is written in NumPy. "
                    "Write it in torch, or use a sampling planner."
                )
            self._record_call(inputs, keywords)
            arrays = [np.array(tensor.cpu().numpy(), np.float64) for tensor in inputs]
            return self._call_function(
                arrays, keywords and map_tensors(_convert_to_array, keywords)
            )
        if self.input_dtype is not None:
            inputs, keywords = cast_floats((inputs, keywords), self.input_dtype)
        elif getattr(inputs[0], "dtype", None) is torch.float64:
            inputs, keywords = cast_floats((inputs, keywords), torch.float64)
        if torch.compiler.is_compiling():
            return self.fn(*inputs, **keywords)
        self._record_call(inputs, keywords)
        if torch.is_inference_mode_enabled():
            return self._call_function(inputs, keywords)
        tensors = [
            leaf
            for leaf in list_leaves((inputs, keywords))
            if isinstance(leaf, Tensor) and not leaf.is_inference()
        ]
        write_counts = [get_write_count(tensor) for tensor in tensors]
        result = self._call_function(inputs, keywords)
        if write_counts != [get_write_count(tensor) for tensor in tensors]:
            raise InputError(
                f"An input was changed in place by {self.name}. Write `x = x + y` for `x += y`, "
                "or change a `.clone()`."
            )
        return result

    def validate_result(self, result: Any, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """Return `result` as a tensor of `shape` in the dtype of `like`, or raise `InputError`."""
        if self.numpy and isinstance(result, np.ndarray):
            result = torch.from_numpy(result.copy()).to(like.device)
        if not isinstance(result, Tensor):
            expected = "an array" if self.numpy else "a tensor"
            message = f"Expected {expected} from {self.name}, but got {type(result).__name__}."
            if isinstance(result, np.ndarray):
                message += " Write it in torch or, for a model or an objective, pass numpy=True."
            raise InputError(message)
        if result.shape != shape:
            raise InputError(
                f"Expected shape {list(shape)} from {self.name}, but got {list(result.shape)}. "
                "It takes a batch along the first axis and returns one result for each row."
            )
        if result.dtype == like.dtype:
            return result
        if (self.require_floats or len(shape) > 1) and not result.is_floating_point():
            message = f"Expected floats from {self.name}, but got {result.dtype}."
            if self.require_floats:
                message += " Return the amount of the violation, as in `x - limit`."
            raise InputError(message)
        return result.to(like.dtype)

    def _record_call(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if (calls := _recorded_calls.get()) is not None and self not in calls:
            calls[self] = map_tensors(Tensor.detach, (inputs, keywords))

    def _call_function(self, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Call the function, and handle a wrong dtype or signature, or a missing context key."""
        try:
            if keywords:
                return self.fn(*inputs, context=_ContextDict(keywords["context"]))
            return self.fn(*inputs)
        except _MissingContextKeyError as error:
            path, available_keys = error.args
            subscripts = "".join(f"[{key!r}]" for key in path)
            fix = "goal=..." if path == ("goal",) else f"context={{{path[0]!r}: ...}}"
            raise InputError(
                f"context{subscripts} is read by {self.name}, but the available keys are "
                f"{available_keys}. Pass it with act(..., {fix}). For calls without a context, "
                "as in fit and check, give the function's `context` parameter a default."
            ) from error
        except (RuntimeError, ValueError) as error:
            is_retried = self.input_dtype is not None or not isinstance(inputs[0], Tensor)
            if is_retried or not DTYPE_ERROR_PATTERN.search(str(error)):
                raise
            return self._call_in_other_dtype(inputs, keywords, error)
        except TypeError:
            signature = _get_signature(self.fn)
            if signature is None or _is_bindable(signature, inputs, keywords):
                raise
            passed = f"{len(inputs)} arguments{' and context' if keywords else ''}"
            raise InputError(
                f"{passed} are passed to {self.name}, which takes {signature}."
            ) from None

    def _call_in_other_dtype(
        self, inputs: Sequence[Any], keywords: dict[str, Any], dtype_error: Exception
    ) -> Any:
        """Repeat a call with float32 and float64 swapped, and keep that dtype if it succeeds."""
        is_float64 = inputs[0].dtype == torch.float64
        self.input_dtype = torch.float32 if is_float64 else torch.float64
        try:
            cast_inputs, keywords = cast_floats((inputs, keywords), self.input_dtype)
            try:
                result = self._call_function(cast_inputs, keywords)
            except RuntimeError, ValueError:
                raise dtype_error from None
            if is_float64:
                states = inputs[0].numpy(force=True)
                require_float32_resolution(self.name, states, ignore_constants=True)
        except BaseException:
            self.input_dtype = None
            raise
        if calls := _recorded_calls.get():
            del calls[self]
            self._record_call(cast_inputs, keywords)
        return result


class _MissingContextKeyError(KeyError):
    """Tells a key that the context lacks from any other `KeyError` in a user's function."""


class _ContextDict(dict[str, Any]):
    """A copy of the context, or of the dict at `path` in it, that reports its missing keys."""

    def __init__(self, values: ContextValues, path: tuple[str, ...] = ()) -> None:
        self.path = path
        for key, value in values.items():
            self[key] = _ContextDict(value, (*path, key)) if isinstance(value, dict) else value

    def __missing__(self, key: str) -> Any:
        raise _MissingContextKeyError((*self.path, key), [*self])


def _get_signature(fn: Callable[..., Any]) -> inspect.Signature | None:
    """Return the signature of `fn` or of a module's `forward`; None for native code without one."""
    function = fn.forward if isinstance(fn, nn.Module) else fn
    try:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    except TypeError, ValueError:
        return None


def _find_context_parameter(fn: Callable[..., Any], input_count: int) -> inspect.Parameter | None:
    signature = _get_signature(fn)
    if signature is None or (parameter := signature.parameters.get("context")) is None:
        return None
    if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
        return None if "context" in [*signature.parameters][:input_count] else parameter
    return parameter if parameter.kind is parameter.KEYWORD_ONLY else None


def _is_bindable(
    signature: inspect.Signature, inputs: Sequence[Any], keywords: dict[str, Any]
) -> bool:
    try:
        signature.bind(*inputs, **keywords)
    except TypeError:
        return False
    return True


def _convert_to_array(tensor: Tensor) -> np.ndarray:
    """Copy `tensor` to an array: of float64 for floats, and otherwise of its own dtype."""
    return np.array(tensor.numpy(force=True), np.float64 if tensor.is_floating_point() else None)


@contextlib.contextmanager
def record_calls() -> Iterator[RecordedCalls]:
    """Record the arguments of the first uncompiled call of each `UserFunction` in the block."""
    calls: RecordedCalls = {}
    token = _recorded_calls.set(calls)
    try:
        yield calls
    finally:
        _recorded_calls.reset(token)


def is_recording_calls() -> bool:
    """Return whether the caller is within `record_calls`."""
    return _recorded_calls.get() is not None


def find_gradient_leaves(output: Tensor) -> Iterator[Tensor]:
    """Yield the leaf tensors that a gradient from `output` would reach."""
    pending_nodes, visited_nodes = [output.grad_fn], set()
    while pending_nodes:
        if (node := pending_nodes.pop()) is not None and node not in visited_nodes:
            visited_nodes.add(node)
            pending_nodes += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
