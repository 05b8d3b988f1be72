"""The specification of a system's observations, actions and timing."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mbrl.errors import InputError
from mbrl.observations import flatten_observation
from mbrl.spaces import (
    DEFAULT_IMAGE_SIZE,
    PIXELS_KEY,
    VECTOR_KEY,
    Array,
    Categories,
    Shape,
    is_image_shape,
    list_nested_spaces,
    require_image_shape,
)
from mbrl.validation import require_between, require_choice, require_count

FeatureKind = Literal["scalar", "angle", "quaternion", "velocity", "categorical", "image"]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_VELOCITY_WORD = re.compile(
    r"(q|x|y|z|c|lin|ang|subtreelin)?vel[sxyzpr]?|.*velocit(y|i?es)|velocimeter|.*speeds?|dot"
)


class Feature(NamedTuple):
    """One component of an observation, as `Spec.features` lists it."""

    name: str
    kind: FeatureKind
    indices: tuple[int, ...]
    """Its indices in the observation vector; empty for an image."""
    shape: Shape


def make_feature_names(name: str, size: int) -> tuple[str, ...]:
    """Return `name` for a scalar, and `name[0]`, `name[1]` and so on for a vector."""
    return (name,) if size == 1 else tuple(f"{name}[{i}]" for i in range(size))


def find_group_names(names: Sequence[str]) -> dict[str, str]:
    """Map each feature to its key in an observation dict: `velocity[2]` to `velocity`.

    Brackets hold an index if it is a number, or if they tell features apart as in `pos[x]` and
    `pos[y]`. Otherwise they are part of the key, like the unit in `level [m]`.
    """
    prefixes = {name: re.sub(r"(?<=\S)\[[^[]*\]$", "", name) for name in names}
    counts = Counter(prefixes.values())
    return {
        name: prefix if counts[prefix] > 1 else re.sub(r"(?<=.)\[\d+\]$", "", name)
        for name, prefix in prefixes.items()
    }


def is_velocity_name(name: str) -> bool:
    """Return whether a whole word of `name` denotes a velocity, as in `hip_vel` or `xDot`."""
    return any(_VELOCITY_WORD.fullmatch(word.lower()) for word in _WORD.findall(name))


def _convert_lists(value: Any) -> Any:
    """Convert nested lists to tuples, so that a spec that was read from JSON compares equal."""
    return tuple(map(_convert_lists, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Spec:
    """The names, kinds, bounds and timing of a system, shared by tasks, episodes and models.

    Args:
        observation_names: one name for each of the S features of the observation vector, such as
            `height`, `velocity[2]` or, in a nested dict, `arm/position[0]`.
        action_names: one name for each of the A action dimensions.
        action_low, action_high: the action bounds [A].
        angles: the indices of the features that are angles, in radians.
        action_repeat: the number of environment steps in one decision.
        decision_seconds: the duration of one decision.
        hidden: the names of features that the system has but does not observe.
        image: the shape (height, width, channels) of an observation that is one image.
            `observation_names` is then `("pixels",)`.
        images: pairs of a name and a shape, for several images or images beside a vector.
        velocities: the names of the features or groups that are velocities. By default they are
            those with a word such as `vel`, `velocity`, `speed` or `dot` in their name.
        quaternions: the name of the first of the four features of each unit quaternion.
        categoricals: pairs of a group name and its `Categories`. The group is one-hot encoded.
        shapes: pairs of a group name and its shape, for groups that are matrices or have no axis.
        action_categories: the values of discrete actions, which `with_discrete_actions` sets.
        is_rendered: whether the image comes from `Task.render`, and not from the environment's
            own observation.
        wrapper_repeat: the number of inner steps that the environment's wrappers take in one
            environment step. It is None in a run of format version 1, whose `decision_seconds`
            does not include that factor.
    """

    observation_names: tuple[str, ...]
    action_names: tuple[str, ...]
    action_low: tuple[float, ...] | None = None
    action_high: tuple[float, ...] | None = None
    angles: tuple[int, ...] = ()
    action_repeat: int = 1
    decision_seconds: float | None = None
    hidden: tuple[str, ...] | None = None
    image: Shape | None = None
    images: tuple[tuple[str, Shape], ...] = ()
    velocities: tuple[str, ...] | None = None
    quaternions: tuple[str, ...] = ()
    categoricals: tuple[tuple[str, Categories], ...] = ()
    shapes: tuple[tuple[str, Shape], ...] = ()
    action_categories: Categories | None = None
    is_rendered: bool = False
    wrapper_repeat: int | None = field(default=1, compare=False)

    def __post_init__(self) -> None:
        require_count(action_repeat=self.action_repeat)
        require_between(0, math.inf, decision_seconds=self.decision_seconds or 0)
        values = vars(self)
        for name in (x.name for x in fields(self)):
            value = values[name]
            values[name] = _convert_lists([*value.items()] if isinstance(value, dict) else value)
        values["categoricals"] = tuple((name, Categories(*x)) for name, x in self.categoricals)
        if self.action_categories is not None:
            values["action_categories"] = Categories(*self.action_categories)
        for shape in self.image_shapes.values():
            require_image_shape(shape)
        if VECTOR_KEY in self.image_shapes:
            raise InputError(f"An image cannot be named {VECTOR_KEY!r}. Rename that key.")
        for angle in self.angles:
            require_choice("angle index", angle, range(self.observation_dim))

    @classmethod
    def from_dimensions(cls, observation_dim: int | Sequence[int], action_dim: int) -> Self:
        """Build a spec with default names. `observation_dim` may be the shape of an image."""
        require_count(action_dim=action_dim)
        action_names = make_feature_names("action", action_dim)
        if isinstance(observation_dim, Sequence):
            return cls((PIXELS_KEY,), action_names, image=tuple(observation_dim))
        require_count(observation_dim=observation_dim)
        return cls(make_feature_names("observation", observation_dim), action_names)

    @classmethod
    def from_spaces(cls, observation_space: Any, action_space: Any, *, images: bool = True) -> Self:
        """Build the spec of a pair of Gymnasium spaces.

        Args:
            observation_space: any nest of `Box`, `Discrete`, `MultiDiscrete` and `MultiBinary`.
            action_space: a `Box` of floats, a `Discrete`, a `MultiDiscrete` or a `MultiBinary`.
            images: whether a uint8 `Box` of shape (height, width, channels) is an image. If not,
                it is flattened like any other.
        """
        from gymnasium import spaces

        if not observation_space.is_np_flattenable:
            raise InputError(f"The observation space {observation_space} has no fixed size.")
        names: list[str] = []
        image_shapes, categoricals, shapes = {}, [], []
        for path, space in list_nested_spaces(observation_space).items():
            if images and is_image_shape(space.shape or (), space.dtype):
                image_shapes[path] = space.shape
                continue
            names += make_feature_names(path, spaces.flatdim(space))
            if categories := Categories.from_space(space):
                categoricals.append((path, categories))
            elif space.shape is not None and len(space.shape) != 1:
                shapes.append((path, space.shape))
        spec = cls(tuple(names), (), categoricals=tuple(categoricals), shapes=tuple(shapes))
        spec = spec.with_images(image_shapes)
        if isinstance(action_space, spaces.MultiBinary):
            return spec.with_discrete_actions(np.full(action_space.shape, 2).tolist())
        if categories := Categories.from_space(action_space):
            return spec.with_discrete_actions(categories)
        if not isinstance(action_space, spaces.Box) or action_space.dtype.kind != "f":
            raise InputError(
                "The action space must be a float Box, Discrete, MultiDiscrete or MultiBinary, "
                f"not {action_space}."
            )
        spec = replace(spec, action_names=make_feature_names("action", action_space.low.size))
        if not action_space.is_bounded():
            return spec
        low, high = (tuple(x.ravel().tolist()) for x in (action_space.low, action_space.high))
        return replace(spec, action_low=low, action_high=high)

    @property
    def is_named(self) -> bool:
        return self.observation_names != make_feature_names("observation", self.observation_dim)

    @property
    def observation_dim(self) -> int:
        """The length S of the observation vector; 1 for a system that has only images."""
        return len(self.observation_names)

    @property
    def action_dim(self) -> int:
        """The length A of the action vector; for discrete actions, of the one-hot encoding."""
        return len(self.action_names)

    @property
    def action_bounds(self) -> tuple[Array, Array] | None:
        """The lower and upper bounds [A], if they are known."""
        if self.action_low is None or self.action_high is None:
            return None
        return np.array(self.action_low), np.array(self.action_high)

    @property
    def image_shapes(self) -> dict[str, Shape]:
        """The shape of each image by name. It is empty for a system without images."""
        return {PIXELS_KEY: self.image} if self.image else dict(self.images)

    @property
    def has_vector(self) -> bool:
        """Whether the observation has features that are not images."""
        return not self.image_shapes or self.observation_names != (PIXELS_KEY,)

    @property
    def observation_shapes(self) -> dict[str, Shape]:
        """The shape of each part of an observation, with the vector under `"vector"`."""
        return self.image_shapes | (
            {VECTOR_KEY: (self.observation_dim,)} if self.has_vector else {}
        )

    @cached_property
    def _group_names(self) -> dict[str, str]:
        return find_group_names(self.observation_names + (self.hidden or ()))

    @cached_property
    def groups(self) -> dict[str, list[int]]:
        """The indices under each key of an observation dict: `velocity` has every `velocity[i]`."""
        groups: dict[str, list[int]] = {}
        for index, name in enumerate(self.observation_names):
            groups.setdefault(self._group_names[name], []).append(index)
        return groups

    @cached_property
    def full_group_sizes(self) -> Counter[str]:
        """The size of each group in the environment's own dict, including hidden features."""
        return Counter(self._group_names.values())

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """The components of an observation with their kinds: the images, then the vector's."""
        features = [Feature(name, "image", (), shape) for name, shape in self.image_shapes.items()]
        names, index = self.observation_names, 0
        while self.has_vector and index < len(names):
            name, group = names[index], self._group_names[names[index]]
            kind: FeatureKind = "scalar"
            size = 1
            if group in dict(self.categoricals):
                name, kind, size = group, "categorical", len(self.groups[group])
            elif name in self.quaternions:
                kind, size = "quaternion", 4
            elif index in self.angles:
                kind = "angle"
            elif (
                is_velocity_name(name)
                if self.velocities is None
                else name in self.velocities or group in self.velocities
            ):
                kind = "velocity"
            indices = tuple(range(index, index + size))
            features.append(Feature(name, kind, indices, (size,) if size > 1 else ()))
            index += size
        return tuple(features)

    def indices(self, names: Iterable[str | int]) -> list[int]:
        """Return the indices in the observation vector of features or groups, by name or index."""
        known: dict[str | int, list[int]] = {}
        for group, group_indices in self.groups.items():
            for end in (match.start() for match in re.finditer("/|$", group)):
                known.setdefault(group[:end], []).extend(group_indices)
        for index, name in enumerate(self.observation_names):
            known[name] = known[index] = [index]
        indices = []
        for key in names:
            if key not in known and any(
                key in (x, self._group_names[x]) for x in self.hidden or ()
            ):
                raise InputError(f"The observation feature {key!r} is hidden from the model.")
            if key not in known and str(key).isdecimal():  # The command line passes strings.
                key = int(key)
            require_choice("observation feature", key, known)
            indices += known[key]
        return indices

    def flatten(self, observation: Mapping[str, Any]) -> Array:
        """Convert an observation dict to its vector [S], or to [E, S] if its values have E rows."""
        return flatten_observation(observation, self)

    def hide_features(self, names: Iterable[str | int]) -> Self:
        """Return the spec of the same system without these features or groups."""
        removed = set(self.indices(names))
        remaining = [index for index in range(self.observation_dim) if index not in removed]
        if not remaining:
            raise InputError("hide would remove every feature of the observation vector.")
        hidden = (*(self.hidden or ()), *(self.observation_names[i] for i in sorted(removed)))
        incomplete = {x.name for x in self.features if removed.intersection(x.indices)}
        return replace(
            self,
            observation_names=tuple(self.observation_names[index] for index in remaining),
            angles=tuple(remaining.index(angle) for angle in self.angles if angle in remaining),
            quaternions=tuple(name for name in self.quaternions if name not in incomplete),
            hidden=hidden or None,
        )

    def with_images(self, image_shapes: Mapping[str, Shape]) -> Self:
        """Return the spec of this vector, which may have no features, beside `image_shapes`."""
        if not image_shapes:
            return self
        if not self.observation_names and len(image_shapes) == 1:
            return replace(
                self, observation_names=(PIXELS_KEY,), image=next(iter(image_shapes.values()))
            )
        names = self.observation_names or (PIXELS_KEY,)
        return replace(self, observation_names=names, images=tuple(image_shapes.items()))

    def with_pixels(self, shape: Shape = (DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE, 3)) -> Self:
        """Return the spec of the same system, observed only through one image of `shape`."""
        declarations: dict[str, Any] = dict.fromkeys(
            ("angles", "images", "quaternions", "categoricals", "shapes"), ()
        )
        return replace(
            self, observation_names=(PIXELS_KEY,), image=shape, velocities=None, **declarations
        )

    def with_discrete_actions(self, counts: Any) -> Self:
        """Return the spec of the same observations with discrete actions.

        Args:
            counts: the number of actions, or a list with one number for each of several choices.
        """
        categories = Categories.from_counts(counts)
        variables = make_feature_names("action", len(categories.counts))
        names = tuple(
            f"{variable}={offset + index}"
            for variable, count, offset in zip(
                variables, categories.counts, categories.offsets, strict=True
            )
            for index in range(count)
        )
        return replace(
            self,
            action_names=names,
            action_low=(0.0,) * len(names),
            action_high=(1.0,) * len(names),
            action_categories=categories,
        )

    def merge_with(self, data_spec: Spec, *, fitted: bool) -> Spec:
        """Return the spec of a model after it sees data. Until `fitted`, it adopts any timing."""
        own_spec = self
        if not fitted:
            own_spec = replace(self, action_repeat=data_spec.action_repeat, decision_seconds=None)
        own_spec.require_match(data_spec, "the data")
        dimensions = (data_spec.image or data_spec.observation_dim, data_spec.action_dim)
        if replace(data_spec, images=()) == Spec.from_dimensions(*dimensions):
            return self
        return replace(
            data_spec,
            angles=tuple(dict.fromkeys(self.angles + data_spec.angles)),
            velocities=self.velocities if data_spec.velocities is None else data_spec.velocities,
            action_categories=data_spec.action_categories or self.action_categories,
        )

    def require_match(self, other: Spec, name: str) -> None:
        """Raise `InputError` unless a model of this system can run on `other`, called `name`."""
        if self.image_shapes != other.image_shapes:
            expected, actual = (spec._describe_images() for spec in (self, other))
            raise InputError(f"The model observes {expected}, but {name} has {actual}.")
        if self.action_categories and other.action_bounds:
            if self.action_categories[:2] != (other.action_categories or ())[:2]:
                raise InputError(
                    f"The model has the discrete actions {', '.join(self.action_names)}, "
                    f"but {name} has {', '.join(other.action_names)}."
                )
        elif other.action_categories and self.action_bounds:
            raise InputError(
                f"The model has continuous actions, but {name} has discrete ones. "
                "Load its logs with action_categories= (--action-categories)."
            )
        if (self.observation_dim, self.action_dim) != (other.observation_dim, other.action_dim):
            raise InputError(
                f"The model has {self.observation_dim} observation and {self.action_dim} action "
                f"dimensions, but {name} has {other.observation_dim} and {other.action_dim}."
            )
        if all(spec.is_named or spec.hidden for spec in (self, other)):
            self._require_same_order(other, name)
        if self.action_repeat != other.action_repeat:
            raise InputError(
                f"The model has an action repeat of {self.action_repeat}, but {name} has "
                f"{other.action_repeat}. Use the model's; models that are compared must be trained "
                "with the same --action-repeat."
            )
        own_seconds, other_seconds = self.decision_seconds, other.decision_seconds
        if (
            own_seconds
            and other_seconds
            and not self._is_same_duration(other, own_seconds / other_seconds)
        ):
            raise InputError(
                f"The model predicts {own_seconds:g} s ahead, but a decision of {name} takes "
                f"{other_seconds:g} s. Fit it with the --action-repeat that one logged step spans."
            )

    def _is_same_duration(self, other: Spec, ratio: float) -> bool:
        """Return whether this `ratio` of the two `decision_seconds` means equal durations."""
        own_factor = (other.wrapper_repeat or 1) if self.wrapper_repeat is None else 1
        other_factor = (self.wrapper_repeat or 1) if other.wrapper_repeat is None else 1
        ratios = (ratio, ratio * own_factor / other_factor)
        return any(math.isclose(x, 1, rel_tol=0.1) for x in ratios)

    def _describe_images(self) -> str:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in self.image_shapes.items())
        return f"images ({shapes})" if shapes else "vectors"

    def _require_same_order(self, other: Spec, name: str) -> None:
        """Compare the names that both specs have. Any other may be a synonym."""
        own_names, other_names = ({*x.observation_names, *(x.hidden or ())} for x in (self, other))
        pairs = zip(self.observation_names, other.observation_names, strict=True)
        for index, (expected, actual) in enumerate(pairs):
            if expected != actual and (expected in other_names or actual in own_names):
                raise InputError(
                    f"The model observes {expected} at index {index}, but {name} has {actual} "
                    "there. Observe the same features in the same order."
                )
