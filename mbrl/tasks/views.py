"""Views: the features and images of an environment that a task lets a model observe."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces

from mbrl.errors import InputError
from mbrl.spaces import (
    DEFAULT_IMAGE_SIZE,
    PIXELS_KEY,
    Array,
    Shape,
    is_image_shape,
    list_nested_spaces,
)
from mbrl.spec import Spec, make_feature_names

FeatureNames = Sequence[str | int] | None

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 2, 2048
_RENDERED_CHANNEL_COUNT = 3


@dataclass(frozen=True)
class View:
    """A selection from an environment's observation.

    Attributes:
        spec: the system as it is observed.
        feature_indices: the indices of the observed features in the state, or None for all.
        image_sources: for each observed image, the name of the environment's image that it shows,
            or None if it is rendered.
        flattens_images: whether `feature_indices` refer to the state followed by the pixels of
            the environment's images.
    """

    spec: Spec
    feature_indices: list[int] | None = None
    image_sources: Mapping[str, str | None] = field(default_factory=dict)
    flattens_images: bool = False


def remove_images(spec: Spec) -> Spec:
    """Return the spec of the state vector alone. Without features, it has one placeholder."""
    return replace(spec, image=None, images=()) if spec.image_shapes else spec


def read_image_size(pixels: Any) -> int | None:
    """Validate `pixels`, and return the side length that it names, or None for a boolean."""
    if pixels is None or isinstance(pixels, bool | np.bool_):
        return None
    if not isinstance(pixels, Integral) or not MIN_IMAGE_SIZE <= int(pixels) <= MAX_IMAGE_SIZE:
        raise InputError(
            f"pixels (--image-size) must be True, False or an integer from {MIN_IMAGE_SIZE} to "
            f"{MAX_IMAGE_SIZE}, not {pixels!r}."
        )
    return int(pixels)


def build_view(
    full_spec: Spec, hide: FeatureNames, pixels: bool | int, observe: FeatureNames
) -> View:
    """Build the view that the arguments of `make_task` describe."""
    size = read_image_size(pixels)
    hide, observe = ([x] if isinstance(x, str) else list(x or ()) for x in (hide, observe))
    if hide and observe:
        raise InputError(f"Pass either hide or observe, not both: {hide=}, {observe=}.")
    if (hide or observe) and not full_spec.has_vector:
        raise InputError(
            f"The environment observes only images, so it has no features {hide or observe}."
        )
    state_indices = range(full_spec.observation_dim if full_spec.has_vector else 0)
    selected = {*full_spec.indices(observe)} or {*state_indices} - {*full_spec.indices(hide)}
    if full_spec.image_shapes:
        shapes = {
            name: (size, size, shape[2]) if size else shape
            for name, shape in full_spec.image_shapes.items()
        }
        return _select_parts(full_spec, selected, shapes, list(shapes))
    if pixels:
        if hide:
            raise InputError(
                "A rendered image has no features to hide. Give either --pixels or --hide, or name "
                "the features to keep beside the image with --observe (observe=)."
            )
        size = size or DEFAULT_IMAGE_SIZE
        shapes = {PIXELS_KEY: (size, size, _RENDERED_CHANNEL_COUNT)}
        return _select_parts(full_spec, selected if observe else (), shapes, [None])
    if observe:
        raise InputError(
            f"{observe=} keeps features beside an image, but the task has no image. "
            "Add pixels=True (--pixels), or remove features with hide (--hide)."
        )
    if not selected:
        raise InputError(f"{hide=} would remove every feature of the observation vector.")
    return _select_parts(full_spec, selected, {}, [])


def restore_view(full_spec: Spec, source_space: Any, spec: Spec) -> View | None:
    """Build the view that a model of `spec` observes; return None if the environment has none.

    Args:
        full_spec: the environment's full observation.
        source_space: the Gymnasium space that `full_spec` was built from, or None.
        spec: the model's system, which may have been stored in format version 1.
    """
    if source_space is not None and (view := _restore_flat_view(full_spec, source_space, spec)):
        return view
    sources = _find_image_sources(full_spec, spec)
    indices = _find_feature_indices(full_spec, spec)
    if sources is None or indices is None:
        return None
    return _select_parts(full_spec, indices, spec.image_shapes, sources)


def _select_parts(
    full_spec: Spec,
    indices: Collection[int],
    image_shapes: Mapping[str, Shape],
    sources: Sequence[str | None],
) -> View:
    """Build the view of the features at `indices`, in the state's order, beside some images."""
    spec = remove_images(full_spec)
    if indices:
        spec = spec.hide_features({*range(spec.observation_dim)}.difference(indices))
    else:
        spec = replace(spec.with_pixels(), observation_names=(), image=None)
    spec = replace(spec.with_images(image_shapes), is_rendered=None in sources)
    image_sources = dict(zip(spec.image_shapes, sources, strict=True))
    is_partial = len(indices) < full_spec.observation_dim
    return View(spec, sorted(indices) if is_partial else None, image_sources)


def _find_image_sources(full_spec: Spec, spec: Spec) -> list[str | None] | None:
    """Find the source of each image of `spec`; return None if one has no unique source."""
    available = full_spec.image_shapes
    sources: list[str | None] = []
    for name, shape in spec.image_shapes.items():
        candidates: list[str | None] = []
        if spec.is_rendered or not available:
            if name == PIXELS_KEY and shape[2] == _RENDERED_CHANNEL_COUNT:
                candidates = [None]
        elif name in available or not spec.image:
            candidates = [name] if available.get(name, ())[2:] == shape[2:] else []
        else:  # The spec of a single image does not store the environment's name for it.
            candidates = [key for key, other in available.items() if other == shape]
            candidates = candidates or [key for key, x in available.items() if x[2] == shape[2]]
        if len(candidates) != 1:
            return None
        sources += candidates
    return sources


def _find_feature_indices(full_spec: Spec, spec: Spec) -> Collection[int] | None:
    """Find the features of `spec` in the state; return None if it does not have them."""
    if not spec.has_vector:
        return ()
    if not full_spec.has_vector:
        return None
    all_indices = range(full_spec.observation_dim)
    if spec.hidden:
        return {*all_indices}.difference(full_spec.indices(spec.hidden)) or None
    if spec.observation_dim == full_spec.observation_dim:
        return all_indices
    # A log of an environment with images may hold only some of the groups beside them.
    has_complete_groups = all(
        len(full_spec.groups.get(key, ())) == len(indices) for key, indices in spec.groups.items()
    )
    if spec.image_shapes and has_complete_groups:
        return full_spec.indices(spec.groups)
    return None


def _restore_flat_view(full_spec: Spec, source_space: Any, spec: Spec) -> View | None:
    """Build the view of format version 1, if `spec` has it and it differs from the default.

    That version flattened the full observation, images included, into one vector, and named its
    features after the top-level keys.
    """
    stored_names = spec.observation_names + (spec.hidden or ())
    if spec.image_shapes or len(stored_names) != spaces.flatdim(source_space):
        return None
    parts = source_space if isinstance(source_space, spaces.Dict) else {"observation": source_space}
    names = tuple(
        name
        for key, part in parts.items()
        for name in make_feature_names(str(key), spaces.flatdim(part))
    )
    if names == full_spec.observation_names or {*names} != {*stored_names}:
        return None
    indices: list[int] = []
    pixel_offset = full_spec.observation_dim
    for path, leaf in list_nested_spaces(source_space).items():
        if is_image_shape(leaf.shape or (), leaf.dtype):
            indices += range(pixel_offset, pixel_offset + spaces.flatdim(leaf))
            pixel_offset += spaces.flatdim(leaf)
        else:
            indices += full_spec.groups.get(path, ())
    angles = tuple(map(indices.index, full_spec.angles))
    flat_spec = replace(full_spec.with_pixels(), observation_names=names, angles=angles, image=None)
    observed_spec = flat_spec.hide_features(spec.hidden or ())
    indices = [indices[i] for i in flat_spec.indices(observed_spec.observation_names)]
    return View(observed_spec, indices, flattens_images=True)


def build_observation_space(spec: Spec) -> spaces.Space[Any]:
    """Build the Gymnasium space that contains the observations of a task with `spec`."""
    parts: dict[str, Any] = {
        name: spaces.Box(0, 255, shape, np.uint8)
        if name in spec.image_shapes
        else spaces.Box(-np.inf, np.inf, shape, np.float64)
        for name, shape in spec.observation_shapes.items()
    }
    return next(iter(parts.values())) if len(parts) == 1 else spaces.Dict(parts)


def resize_image(image: Array, height: int, width: int) -> Array:
    """Resize a uint8 image [H, W, C] to [height, width, C] by averaging over areas."""
    if image.shape[:2] == (height, width):
        return image
    from PIL import Image

    # Pillow has no mode for most channel counts, and would weight four channels by the last.
    planes = [image] if image.shape[2] == 3 else np.moveaxis(image, 2, 0)
    return np.dstack(
        [Image.fromarray(x).resize((width, height), Image.Resampling.BOX) for x in planes]
    )
