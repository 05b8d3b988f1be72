"""Differences of features from a target, by the kind of each feature."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from mbrl.angles import subtract_wrapped
from mbrl.spec import Spec


class Orientations(NamedTuple):
    """The angles and quaternions among F selected features.

    Attributes:
        angles: the indices of the angles.
        quaternion_masks: [Q, F], bool: the features of each quaternion, if there is any.
    """

    angles: tuple[int, ...] = ()
    quaternion_masks: Tensor | None = None

    @classmethod
    def from_spec(cls, spec: Spec, indices: Sequence[int], device: torch.device) -> Self:
        """Find them among the features at `indices` of the observation vector of `spec`."""
        angles = tuple(i for i, index in enumerate(indices) if index in spec.angles)
        quaternions = [x.indices for x in spec.features if x.kind == "quaternion"]
        masks = [[index in quaternion for index in indices] for quaternion in quaternions]
        masks = [mask for mask in masks if any(mask)]
        return cls(angles, torch.tensor(masks, device=device) if masks else None)

    def subtract_target(self, features: Tensor, target: Tensor) -> Tensor:
        """Return `features - target` [..., F], with angles wrapped and q equal to -q."""
        if (masks := self.quaternion_masks) is not None:
            # q and -q are the same rotation, so the target is whichever of them is closer.
            dot_products = (features * target)[..., None, :].where(masks, 0.0).sum(-1, keepdim=True)
            target = torch.where((masks & (dot_products < 0)).any(-2), -target, target)
        return subtract_wrapped(features, target, self.angles)
