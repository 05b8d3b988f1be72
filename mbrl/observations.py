"""The one conversion from an environment's observations to those that models receive.

Tasks, logs and `MPC.act` all use it, so they agree on the order and the encoding of features.
"""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import optree

from mbrl.errors import InputError
from mbrl.spaces import (
    PIXELS_KEY,
    VECTOR_KEY,
    Array,
    Categories,
    Observation,
    Shape,
    assemble_observation,
    concatenate_values,
    find_nested_value,
    is_image,
    list_nested_values,
    require_images,
)


class ObservationSpec(Protocol):
    """The members of `Spec` that the conversion reads."""

    @property
    def observation_names(self) -> tuple[str, ...]: ...
    @property
    def hidden(self) -> tuple[str, ...] | None: ...
    @property
    def categoricals(self) -> tuple[tuple[str, Categories], ...]: ...
    @property
    def shapes(self) -> tuple[tuple[str, Shape], ...]: ...
    @property
    def groups(self) -> dict[str, list[int]]: ...
    @property
    def full_group_sizes(self) -> Counter[str]: ...
    @property
    def image_shapes(self) -> dict[str, Shape]: ...
    @property
    def has_vector(self) -> bool: ...
    @property
    def is_named(self) -> bool: ...


def convert_observation(observation: Any, spec: ObservationSpec | None) -> Observation:
    """Convert one observation or a batch, in NumPy, to the form that models receive.

    Args:
        observation: an array, or nested dicts and tuples of arrays. One that has already been
            converted is returned with the same values.
        spec: the system. Without one, uint8 arrays [height, width, channels] are images, and all
            other values are concatenated in Gymnasium's order.

    Returns:
        A vector [S] or [E, S], images, or a dict of both. The vector's shape is not validated.
    """
    if spec is None:
        return _convert_without_spec(observation)
    if not spec.image_shapes:
        return _convert_vector(observation, spec)
    if len(spec.image_shapes) == 1 and not spec.has_vector:
        return require_images(_find_only_image(observation), spec.image_shapes[PIXELS_KEY])
    if not isinstance(observation, Mapping):
        observation = {"observation": observation}
    images = {
        name: require_images(_get_value(observation, name, spec), shape, f"The image {name!r}")
        for name, shape in spec.image_shapes.items()
    }
    if not spec.has_vector:
        return images
    is_converted = observation.keys() == {*images, VECTOR_KEY}
    vector = observation[VECTOR_KEY] if is_converted else flatten_observation(observation, spec)
    return assemble_observation(images, vector)


def flatten_observation(observation: Mapping[str, Any], spec: ObservationSpec) -> Array:
    """Select the features of `spec` from a dict, as a float64 vector [S] or a batch [E, S]."""
    values = {key: _read_group(observation, key, spec) for key in spec.groups}
    batch_shape = _find_batch_shape(values, spec)
    flat = np.empty((*batch_shape, len(spec.observation_names)))
    for key, indices in spec.groups.items():
        value, size = values[key], spec.full_group_sizes[key]
        if value.size != flat[..., 0].size * size:
            raise InputError(
                f"The observation's {key!r} has shape {list(value.shape)}, "
                f"but the model expects {size} values for each environment."
            )
        value = value.reshape(*batch_shape, -1)
        if size > len(indices):
            value = value[..., [int(spec.observation_names[i][len(key) + 1 : -1]) for i in indices]]
        flat[..., indices] = value
    return flat


def is_full_observation(values: Mapping[str, Any], spec: ObservationSpec) -> bool:
    """Return whether `values` is the environment's own dict, with the features that are hidden."""
    return bool(spec.hidden) and all(
        key in values and np.shape(values[key])[-1:] in ((size,), () if size == 1 else None)
        for key, size in spec.full_group_sizes.items()
    )


def _convert_without_spec(observation: Any) -> Observation:
    if not isinstance(observation, Mapping):
        return observation
    values = list_nested_values(observation)
    images = {path: value for path, value in values.items() if is_image(value)}
    others = OrderedDict((path, value) for path, value in values.items() if path not in images)
    if not images:
        return concatenate_values(others)
    if not others:
        return assemble_observation(images, None)
    image = next(iter(images.values()))
    if image.ndim == 4:
        return assemble_observation(images, concatenate_values(others, len(image)))
    return assemble_observation(images, np.hstack([np.ravel(value) for value in others.values()]))


def _convert_vector(observation: Any, spec: ObservationSpec) -> Any:
    if isinstance(observation, Mapping):
        if spec.is_named or spec.categoricals or spec.shapes:
            return flatten_observation(observation, spec)
        # The default name of an unnamed vector is also a common key of an environment's dict.
        if np.shape(observation.get("observation", 0))[-1:] == (len(spec.observation_names),):
            return flatten_observation(observation, spec)
        return concatenate_values(observation)
    if isinstance(observation, tuple) and next(iter(spec.groups)).startswith("observation/"):
        return flatten_observation({"observation": observation}, spec)
    if not (spec.categoricals or spec.shapes) or spec.hidden or [*spec.groups] != ["observation"]:
        return observation
    if spec.categoricals:
        return flatten_observation({"observation": observation}, spec)
    shape, actual_shape = spec.shapes[0][1], np.shape(observation)
    batch_shape = actual_shape[: len(actual_shape) - len(shape)]
    is_converted = not shape and actual_shape[-1:] == (1,)
    if actual_shape == batch_shape + shape and not is_converted:
        return np.reshape(observation, (*batch_shape, -1))
    return observation


def _find_only_image(observation: Any) -> Any:
    if not isinstance(observation, Mapping | tuple):
        return observation
    if isinstance(observation, Mapping) and is_image(observation.get(PIXELS_KEY)):
        return observation[PIXELS_KEY]
    nest: Any = observation
    images: list[Any] = [*filter(is_image, optree.tree_leaves(nest))]
    if len(images) == 1:
        return images[0]
    if isinstance(observation, tuple):
        return observation
    if PIXELS_KEY in observation:
        return observation[PIXELS_KEY]  # The caller reports why it is not an image.
    raise InputError(
        f"The model observes one image, but the dict has {len(images)} among "
        f"{', '.join(list_nested_values(observation))}. Pass it under the key {PIXELS_KEY!r}."
    )


def _get_value(observation: Mapping[str, Any], path: str, spec: ObservationSpec) -> Any:
    if (value := find_nested_value(observation, path)) is None:
        required = [*spec.image_shapes, *(spec.groups if spec.has_vector else ())]
        available = ", ".join(list_nested_values(observation))
        raise InputError(
            f"The observation has no {path!r}. It has {available}, "
            f"and the model needs {', '.join(required)}."
        )
    return value


def _read_group(observation: Mapping[str, Any], key: str, spec: ObservationSpec) -> Array:
    value = _get_value(observation, key, spec)
    try:
        array = np.asarray(
            concatenate_values(value) if isinstance(value, Mapping) else value, float
        )
    except TypeError, ValueError:
        raise InputError(f"The observation's {key!r} must be numbers, not {value!r}.") from None
    categories = dict(spec.categoricals).get(key)
    # The integers [0, 1, 0] are a batch of three values, so only floats can be already encoded.
    if categories is None or (np.asarray(value).dtype.kind == "f" and categories.is_one_hot(array)):
        return array
    return categories.encode(array, f"observation's {key!r}")


def _find_batch_shape(values: Mapping[str, Array], spec: ObservationSpec) -> Shape:
    """Return `(E,)` if the groups in `values` have a leading environment axis, and else `()`."""
    key, first = next(iter(values.items()))
    if first.size != spec.full_group_sizes[key]:
        return first.shape[:1]
    shapes = dict(spec.shapes)
    is_batch_of_one = all(value.shape[:1] == (1,) for value in values.values()) and any(
        value.ndim > len(shapes.get(key, (0,))) for key, value in values.items()
    )
    return (1,) if is_batch_of_one else ()
