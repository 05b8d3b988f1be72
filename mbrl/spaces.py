"""The parts of observation and action spaces: categories, images and nested dicts."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mbrl.errors import InputError
from mbrl.validation import MAX_ELEMENT_COUNT, require_count, require_size

Array = NDArray[Any]
Shape = tuple[int, ...]

Observation = Any
"""An observation as models receive it, with any leading axes, in NumPy or torch.

It is a vector [..., S], an image [..., height, width, channels] of uint8 or, for a system with
several of these, a dict with each image under its name and the vector under `"vector"`.
"""

VECTOR_KEY = "vector"
PIXELS_KEY = "pixels"
DEFAULT_IMAGE_SIZE = 64
MAX_CHANNEL_COUNT = 16


class Categories(NamedTuple):
    """The values of one or more discrete variables, which models receive as one-hot vectors."""

    counts: tuple[int, ...]
    """The number of values of each variable."""
    offsets: tuple[int, ...]
    """The lowest value of each variable."""
    shape: Shape
    """The shape of one sample: `()` for a single variable."""

    @classmethod
    def from_counts(cls, counts: Any, offsets: Any = 0) -> Self:
        """Describe one variable with `counts` values, or an array of such variables."""
        if isinstance(counts, cls):
            return counts
        flat_counts = np.ravel(np.array(counts, object)).tolist()
        if not flat_counts:
            raise InputError(f"action_categories needs at least one count, not {counts!r}.")
        for count in flat_counts:
            require_count(action_categories=count)
        require_size("A one-hot vector", MAX_ELEMENT_COUNT >> 12, categories=sum(flat_counts))
        flat_offsets = np.broadcast_to(offsets, np.shape(counts)).ravel().tolist()
        return cls(tuple(map(int, flat_counts)), tuple(flat_offsets), np.shape(counts))

    @classmethod
    def from_space(cls, space: Any) -> Self | None:
        """Describe a Gymnasium `Discrete` or `MultiDiscrete` space; return None for any other."""
        from gymnasium import spaces

        if isinstance(space, spaces.Discrete):
            return cls.from_counts(int(space.n), space.start)
        if isinstance(space, spaces.MultiDiscrete):
            return cls.from_counts(space.nvec.tolist(), space.start)
        return None

    @property
    def size(self) -> int:
        """The length of the concatenated one-hot vectors."""
        return sum(self.counts)

    def encode(self, values: Any, name: str = "action") -> Array:
        """Convert integers [..., *shape] to concatenated one-hot vectors [..., size].

        Raises:
            InputError: if a value of the variable called `name` is not one of its categories.
        """
        array = np.asarray(values)
        batch_shape = array.shape[: array.ndim - len(self.shape)]
        if array.dtype.kind not in "biuf" or array.shape != batch_shape + self.shape:
            raise InputError(
                f"The {name} must be integers of shape {list(self.shape)}, not {values!r}."
            )
        rows = array.reshape(*batch_shape, len(self.counts))
        indices = rows - np.array(self.offsets)
        is_valid = (indices == np.round(indices)) & (indices >= 0) & (indices < self.counts)
        if not is_valid.all():
            position = tuple(np.argwhere(~is_valid)[0])
            low, count = self.offsets[position[-1]], self.counts[position[-1]]
            raise InputError(
                f"The {name} must be an integer from {low} to {low + count - 1}, "
                f"not {rows[position]}."
            )
        one_hot = np.zeros((*batch_shape, self.size), np.float32)
        first_columns = np.cumsum(self.counts) - self.counts
        np.put_along_axis(one_hot, indices.astype(np.int64) + first_columns, 1, axis=-1)
        return one_hot

    def decode(self, vectors: Any) -> Array:
        """Convert vectors [..., size] to integers [..., *shape], by each variable's maximum."""
        parts = np.split(np.asarray(vectors), np.cumsum(self.counts)[:-1], axis=-1)
        values = np.stack([part.argmax(-1) for part in parts], axis=-1) + self.offsets
        return values.reshape(values.shape[:-1] + self.shape)

    def is_one_hot(self, values: Array) -> bool:
        """Return whether `values` [..., size] are already encoded."""
        return (
            values.shape[-1:] == (self.size,)
            and values.dtype.kind in "biuf"
            and np.array_equal(self.encode(self.decode(values)), values)
        )


def list_nested_values(nest: Any, prefix: str = "") -> dict[str, Any]:
    """List the values of a nested dict by path, such as `arm/position`, in Gymnasium's order.

    As in `gymnasium.spaces.Dict`, an `OrderedDict` keeps its order and other keys are sorted.
    """
    values: dict[str, Any] = {}
    for key in nest if isinstance(nest, OrderedDict) else sorted(nest, key=str):
        path, value = f"{prefix}{key}", nest[key]
        values |= (
            list_nested_values(value, f"{path}/") if isinstance(value, Mapping) else {path: value}
        )
    return values


def list_nested_spaces(space: Any, path: str = "") -> dict[str, Any]:
    """List the leaves of a Gymnasium space by path, in the order of `gymnasium.spaces.flatten`."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        children = {f"{path}/{key}" if path else str(key): child for key, child in space.items()}
    elif isinstance(space, spaces.Tuple):
        children = {f"{path or 'observation'}/{i}": child for i, child in enumerate(space)}
    else:
        return {path or "observation": space}
    leaves: dict[str, Any] = {}
    for child_path, child in children.items():
        leaves |= list_nested_spaces(child, child_path)
    return leaves


def find_nested_value(nest: Any, path: str) -> Any:
    """Return the value at `path` in nested dicts and tuples, or None if there is none."""
    if isinstance(nest, tuple | list):
        nest = dict(enumerate(nest))
    if not isinstance(nest, Mapping):
        return None
    if path in nest:
        return nest[path]
    for key, value in nest.items():
        if path == str(key):
            return value
        if path.startswith(f"{key}/"):
            return find_nested_value(value, path.removeprefix(f"{key}/"))
    return None


def is_image_shape(shape: Shape, dtype: Any) -> bool:
    """Return whether an array of `shape` and `dtype` is one image with its channels last."""
    return dtype == np.uint8 and len(shape) == 3 and 0 < shape[2] <= MAX_CHANNEL_COUNT


def is_image(value: Any) -> bool:
    """Return whether `value` is an array of one image or of a batch of images."""
    return (
        isinstance(value, np.ndarray)
        and value.ndim <= 4
        and is_image_shape(value.shape[-3:], value.dtype)
    )


def require_image_shape(shape: Shape) -> None:
    """Raise `InputError` unless `shape` is (height, width, channels)."""
    if not is_image_shape(shape, np.uint8) or min(shape) < 1:
        raise InputError(
            "An image must have the shape [height, width, channels] with at most "
            f"{MAX_CHANNEL_COUNT} channels, not {list(shape)}."
        )
    require_size("An image", MAX_ELEMENT_COUNT >> 2, pixels=math.prod(shape[:2]), channels=shape[2])


def require_images(images: Any, shape: Shape | None = None, name: str = "An image") -> Array:
    """Return `images` [height, width, channels] or [B, ...] as an array, of `shape` if given.

    Only uint8 is accepted, because the range of any other type is unknown.
    """
    expected = (
        f"{name} must be uint8 of shape {list(shape) if shape else '[height, width, channels]'}"
    )
    try:
        array = np.asarray(images)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{expected}, but it is not an array: {error}") from None
    if not is_image(array) or not array.size or shape not in (None, array.shape[-3:]):
        raise InputError(f"{expected}, not {array.dtype} of shape {list(array.shape)}.")
    return array


def concatenate_values(values: Mapping[str, Any], batch_size: int | None = None) -> Array:
    """Concatenate the leaves of a nested dict that no `Spec` describes, to [S] or [E, S].

    Without a `batch_size`, matrices with the same number of rows are taken to be a batch.
    """
    arrays = [np.asarray(value) for value in list_nested_values(values).values()]
    if not arrays:
        raise InputError("The observation is an empty dict.")
    if batch_size is None and all(x.ndim == 2 and len(x) == len(arrays[0]) for x in arrays):
        batch_size = len(arrays[0])
    if batch_size is None:
        return np.hstack([array.ravel() for array in arrays])
    if any(array.shape[:1] != (batch_size,) for array in arrays):
        shapes = [list(array.shape) for array in arrays]
        raise InputError(f"The observation's values need {batch_size} rows, but have {shapes}.")
    return np.hstack([array.reshape(batch_size, -1) for array in arrays])


def assemble_observation(images: Mapping[str, Any], vector: Any) -> Observation:
    """Combine `images` by name and a `vector`, which may be None, into an `Observation`."""
    parts = {**images} if vector is None else {**images, VECTOR_KEY: vector}
    return next(iter(parts.values())) if len(parts) == 1 else parts
