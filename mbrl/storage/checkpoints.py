"""Conversion between a run's named components and the keys of its checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from mbrl.errors import InputError
from mbrl.model import Model
from mbrl.state_dtype import apply_stored_dtypes
from mbrl.storage.migrations import migrate_weights
from mbrl.storage.run_directory import RunDirectory
from mbrl.storage.training_history import (
    TrainingHistory,
    find_training_history,
    set_training_history,
)

MODEL = "model"
"""The name of the component whose keys have no prefix. Any other has the prefix `NAME/`."""

_HISTORY = "training_history"
"""The prefix of the model's `TrainingHistory`."""

Components = Mapping[str, nn.Module | Model]
_PREFIX_PATTERN = re.compile(r"(\w+)/")


def collect_weights(components: Components) -> dict[str, Tensor]:
    """Return the state of all `components`, and the model's history, under a checkpoint's keys."""
    weights: dict[str, Tensor] = {}
    for name, component in components.items():
        if isinstance(component, nn.Module):
            weights |= component.state_dict(prefix="" if name == MODEL else f"{name}/")
    history = find_training_history(components.get(MODEL)) or TrainingHistory()
    return weights | {f"{_HISTORY}/{key}": x for key, x in history.to_tensors().items()}


def select_weights(weights: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    """Return the `weights` of the component `name`, without their prefix."""
    selected = {}
    for key, tensor in weights.items():
        prefix = _PREFIX_PATTERN.match(key)
        if name == (prefix[1] if prefix else MODEL):
            selected[key[prefix.end() :] if prefix else key] = tensor
    return selected


def restore_components(run: RunDirectory, components: Components) -> list[dict[str, Any]]:
    """Load the checkpoint of `run` into `components`, and return its rows of metrics."""
    all_weights, metrics = run.read_checkpoint()
    for name, component in components.items():
        weights = select_weights(all_weights, name)
        if prepare_for_weights := getattr(component, "prepare_for_weights", None):
            prepare_for_weights(weights)
        module = component if isinstance(component, nn.Module) else nn.Module()
        apply_stored_dtypes(module, weights)
        expected = module.state_dict()
        # The keys are migrated whatever `config.json` says, because a run that was killed between
        # two writes can have a configuration and a checkpoint of different format versions.
        weights = migrate_weights(weights, expected.keys())
        for key in sorted({*weights, *expected}):
            stored_type, expected_type = (_describe_tensor(x.get(key)) for x in (weights, expected))
            if stored_type != expected_type:
                title = component.name if isinstance(component, Model) else type(component).__name__
                raise InputError(
                    f"The weights in {run.weights_file} do not fit {title}: {key} is {stored_type} "
                    f"in the file and {expected_type} in {title}. Build the model as the run did."
                )
        module.load_state_dict(weights)
        if name == MODEL:
            history = TrainingHistory.from_tensors(select_weights(all_weights, _HISTORY), run)
            set_training_history(component, history)
    return metrics


def _describe_tensor(tensor: Tensor | None) -> str:
    return "missing" if tensor is None else f"{tensor.dtype} of shape {list(tensor.shape)}"
