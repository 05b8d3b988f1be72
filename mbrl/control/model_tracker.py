"""The tuned version of a controller's model, and the dtype of the states that it receives."""

from typing import Any

import torch

from mbrl.control.action_space import ActionMapping
from mbrl.control.context_values import read_context_values
from mbrl.inputs import count_rows, read_batch
from mbrl.model import InferenceOptions, Model
from mbrl.state_dtype import make_probe_parameters, select_state_dtype


class ModelTracker:
    """Follows a `model` that may be fitted again, and tunes it with `options`.

    Attributes:
        state_dtype: the dtype of observations, goals and context values in this episode.
    """

    def __init__(self, model: Model, options: InferenceOptions) -> None:
        self._model, self._options = model, options
        self._revision: int | None = None
        self.state_dtype = torch.float32

    def __getstate__(self) -> dict[str, Any]:
        """Omit the model's revision, whose write counts restart in a copy of its tensors."""
        return vars(self) | {"_revision": None}

    def is_stale(self) -> bool:
        """Return whether the weights may have changed since `tune_model`."""
        return self._model.revision() != self._revision

    def tune_model(self) -> Model:
        """Tune the model's present weights, and return the result."""
        revision = self._model.revision()
        with torch.inference_mode(False):
            tuned_model = self._model.tuned(self._options)
        self._revision = revision
        self.state_dtype = tuned_model.state_dtype or self.state_dtype
        return tuned_model

    def select_state_dtype(
        self,
        tuned_model: Model,
        observation: Any,
        context: Any,
        mapping: ActionMapping,
        *,
        is_partial_reset: bool,
    ) -> None:
        """Set `state_dtype` for the episodes that begin with `observation` and `context`.

        With `is_partial_reset`, other environments continue their episodes, so float64 is kept.
        """
        if tuned_model.state_dtype or (is_partial_reset and self.state_dtype == torch.float64):
            return
        observations, is_batched = read_batch(observation, self._model.spec, torch.float64)
        values = None
        if context is not None and tuned_model.reads_context:
            count = count_rows(observations)
            values = read_context_values(context, count, is_batched, dtype=torch.float64)
        parameters = make_probe_parameters(mapping.action_dim, self._options.device)
        self.state_dtype = select_state_dtype(
            tuned_model, observations, mapping.to_actions(parameters), context=values
        )
