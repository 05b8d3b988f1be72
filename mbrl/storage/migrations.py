"""Upgrades of what earlier format versions stored. They work in memory and modify no file.

The literal values in this module are those that the release of format version 1 used without
storing them. They must not follow later changes of the defaults.
"""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from mbrl.spec import is_velocity_name

_RENAMED_ATTRIBUTES = {
    "cause": "inverse_dynamics",
    "encoding": "feature_transform",
    "entry": "input_layer",
    "joiner": "history_encoder",
    "moves": "is_controllable",
    "of_goals": "goal_encoder",
    "of_steps": "step_encoder",
    "reach": "max_edge_length",
    "recall": "memory_projection",
    "saw_ends": "predicts_terminations",
    "scaled": "standardizer",
    "senses": "preprocessor",
    "spread": "std",
    "tolerant": "bfloat16_validated",
    "typical": "mean_distance",
    "witnesses": "probe_transitions calibration_states",
    "worth": "value_head",
}
"""The attributes of built-in modules in format version 1, with their names in version 2."""


def migrate_weights(
    weights: Mapping[str, Tensor], expected_keys: Collection[str]
) -> dict[str, Tensor]:
    """Rename the keys of format version 1 to those that a module expects.

    A key changes only if the module lacks it and has its new form. The attributes of a user's
    module therefore keep their names, while a built-in module nested in it is migrated.
    """
    migrated = {}
    for key, tensor in weights.items():
        choices = ((part, *_RENAMED_ATTRIBUTES.get(part, "").split()) for part in key.split("."))
        candidates = map(".".join, itertools.product(*choices))
        migrated[next((name for name in candidates if name in expected_keys), key)] = tensor
    if "tolerant" not in weights and "senses." in "".join(weights):
        # The earliest latent models were never validated in bfloat16.
        migrated |= {key: torch.tensor(False) for key in {"bfloat16_validated"} & {*expected_keys}}
    return migrated


_VELOCITY_PATTERN = re.compile(r"(?<!le)(?<!tra)(?<!swi)vel|speed|_dot($|[^a-z])", re.IGNORECASE)
_PRESET_NAMES = ("ensemble", "rssm", "rssm-large", "value-latent", "value-latent-large")


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Convert the contents of a `config.json` of format version 1 to version 2."""
    command = "fit" if "fit" in config else "explore" if "explorer" in config else "train"
    spec = _migrate_spec(config["spec"]) | {"wrapper_repeat": None}
    if spec.get("image") and command != "fit":  # Tasks never passed on an environment's images.
        spec = spec | {"is_rendered": True}
    model = _migrate_model(config["model"], spec)
    value, components = config.get("value"), {}
    if learned_value := value or config.get("explorer"):
        components["value"] = _migrate_component(learned_value)
    if config.get("bonus"):
        settings = {
            "strength": 2.0 if command == "explore" else 1.0,
            "floor": 0.1,
            "calm": 0.0 if spec.get("image") else 3.0,
        }
        components["bonus"] = {"class": config["bonus"], "settings": settings}

    fit_arguments = {}
    if model["class"] == "Ensemble":
        if not model["user_defined"]:  # A subclass may have other defaults.
            fit_arguments = {"batch_size": 128, "learning_rate": 4e-3, "weight_decay": 0.02}
        if command != "fit" and learned_value:
            fit_arguments |= {"learning_rate": 1e-2, "weight_decay": 0.1}

    model_code, prior_code = config["code"] if command == "fit" else (config.get("code"), None)
    preset = model_code if model_code in _PRESET_NAMES else None
    fingerprints = {
        "model": model_code if model["user_defined"] and not preset else None,
        "prior": prior_code,
        "reward": config.get("reward") if config["objective"]["own"] else None,
    }
    migrated = {
        "command": command,
        "task": config.get("task"),
        "seed": config["seed"],
        "spec": spec,
        "preset": preset,
        "model": model,
        "fit_arguments": fit_arguments,
        "objective": _migrate_component(config["objective"]),
        "components": components,
        "planner": _migrate_component(config["planner"]),
        "fallback_planner": value and _migrate_component(value["planner_without"]),
        "code": {key: text for key, text in fingerprints.items() if text},
        "controller": config["controller"],
        "resolved": config.get("resolved", {}),
    }
    if command == "fit":
        # `first_weights` was a checksum, which depends on the keys and on the CPU's rounding.
        offline = {"data": config["data"], "updates": config["fit"]["updates"], "hold_out": 0.1}
        return migrated | {"offline": offline}
    online = {key: config[key] for key in ("physics", "episode_steps", "steps")} | {
        "collector": _migrate_component(config["collector"]),
        "schedule": config["schedule"] | {"final_updates": 4000 if command == "explore" else 0},
    }
    return migrated | {"online": online}


def _migrate_component(component: dict[str, Any]) -> dict[str, Any]:
    return {
        "class": component["class"],
        "user_defined": component["own"],
        "settings": dict(component["settings"]),
    }


def _migrate_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """List the velocities where version 1 detected others, so that goals score as before."""
    names = spec["observation_names"]
    velocities = [name for name in names if _VELOCITY_PATTERN.search(name)]
    if velocities == [name for name in names if is_velocity_name(name)]:
        return spec
    return spec | {"velocities": velocities}


def _migrate_model(component: dict[str, Any], spec: dict[str, Any]) -> dict[str, Any]:
    model = _migrate_component(component)
    settings = model["settings"]
    if model["class"] in ("RSSM", "ValueLatent"):
        settings.setdefault("blur", 0.0)
    if model["class"] == "ValueLatent" and settings["history"] is None:
        is_partial = spec.get("image") or (spec.get("hidden") and spec["angles"])
        settings["history"] = int(bool(is_partial))
    if model["class"] == "Trainable":
        settings |= {"learning_rate": 2e-3, "batch_size": 64, "sequence_length": None}
        settings["is_version_1"] = True
    return model
