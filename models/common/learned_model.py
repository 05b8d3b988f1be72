"""The interface through which commands fit, save and restore a model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from mbrl.episodes import Episode, Episodes
from mbrl.model import Model, Precision
from mbrl.models.common.optimization import BATCH_SIZE
from mbrl.spec import Spec
from mbrl.storage.training_history import record_training_split
from mbrl.validation import require_between, require_count


@dataclass(frozen=True)
class FitReport:
    """The result of one fit. Errors are one-step mean squared errors; predicting the mean gives 1.

    Args:
        steps: the number of updates.
        error: the error on the training episodes.
        held_out_error: the error on the validation episodes, or None if there were none.
    """

    steps: int
    error: float
    held_out_error: float | None


class LearnedModel(Model, nn.Module):
    """A model that implements its own training. Its `state_dict` is all that a run stores of it.

    A plain `Model` or module does not need this class, because commands wrap it in `Trainable`.

    Attributes:
        holds_code: whether restoring it needs an object of the user's, beside `settings`.
        learns_value: whether `fit` also takes `value=`, a function from features [B, F] to
            values [B].
        needs_rewards: whether it cannot learn from episodes without rewards.
    """

    spec: Spec
    holds_code: bool = True
    learns_value: bool = False
    needs_rewards: bool = False

    def __init__(self) -> None:
        nn.Module.__init__(self)

    @classmethod
    def for_system(cls, spec: Spec, **settings: Any) -> Self:
        """Build a model with the sizes, names, bounds and timing of `spec`."""
        constructor: Any = cls
        model = constructor(spec.image or spec.observation_dim, spec.action_dim, **settings)
        model.adopt(spec)
        return model

    @classmethod
    def restore(cls, spec: Spec, settings: dict[str, Any], user_model: Any) -> Model:
        """Build the model of a run directory, before its weights are loaded.

        Args:
            settings: the stored `settings`.
            user_model: the object that the user passed again, or None.
        """
        return user_model if isinstance(user_model, cls) else cls.for_system(spec, **settings)

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments of `for_system` that rebuild this model, as JSON values."""
        return {}

    def prepare_for_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Resize any buffer whose shape depends on the data, before `weights` are loaded."""

    def fit(
        self,
        episodes: Episodes,
        *,
        steps: int | None = None,
        hold_out: float = 0.1,
        seed: int | None = None,
        precision: Precision = "auto",
    ) -> FitReport:
        """Continue training on `episodes`.

        Args:
            steps: the number of updates, or None for the model's default.
            hold_out: the fraction of the episodes, rounded down, that is used only for validation.
            seed: the seed of the split and the batches; by default the model's.
            precision: the precision of matrix products.
        """
        raise NotImplementedError(f"{self.name} must implement fit.")


def get_default_update_count(episodes: Episodes) -> int:
    """Return the updates of about 100 epochs, limited to between 2,000 and 8,000."""
    return min(max(100 * episodes.transitions // BATCH_SIZE, 2_000), 8_000)


class TrainingSplit(NamedTuple):
    """The data, update count and generator of one call of `LearnedModel.fit`."""

    training: Episodes
    validation: Episodes
    steps: int
    rng: np.random.Generator

    @classmethod
    def from_episodes(
        cls,
        episodes: Iterable[Episode],
        steps: int | None,
        hold_out: float,
        seed: int,
        model: object = None,
    ) -> Self:
        """Validate the arguments of `fit`, and hold out no episode that `model` was trained on."""
        episodes = episodes if isinstance(episodes, Episodes) else Episodes(episodes)
        steps = get_default_update_count(episodes) if steps is None else steps
        require_count(steps=steps)
        require_between(0, 0.9, hold_out=hold_out)
        rng = np.random.default_rng(seed)
        if model is None:
            training, validation = episodes.split(hold_out, rng)
        else:
            training, validation = record_training_split(model, episodes, hold_out, rng)
        # A replay buffer keeps its tensors only if the same object is used again.
        return cls(training if validation else episodes, validation, steps, rng)
