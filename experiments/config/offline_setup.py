"""Resolving the configuration of `fit`.

Each setting is the user's, or else that of the run that is resumed, or else a default.
"""

import hashlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mbrl.control.compatibility import require_decision_size
from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.experiments.config import presets
from mbrl.experiments.config.factories import build_planner, is_run_directory, select_run_spec
from mbrl.experiments.config.model_factory import ModelSetup, build_learned_model
from mbrl.experiments.config.options import Options
from mbrl.experiments.config.request import Config, Request, read_request
from mbrl.experiments.config.settings import Setting, convert_settings, list_settings
from mbrl.experiments.diagnostics.log_summary import describe_log, format_log_description
from mbrl.experiments.user_code.hashing import describe_code
from mbrl.experiments.user_code.importing import import_reference
from mbrl.loading import describe_objective, describe_planner, load_model, load_planner
from mbrl.models import GoalGuide, LearnedModel
from mbrl.objectives.goal import Goal
from mbrl.objectives.terms import Reward
from mbrl.planner import Planner
from mbrl.readers.load import read_logs
from mbrl.readers.specs import parse_action_bounds
from mbrl.storage.run_config import (
    Component,
    ControllerConfig,
    OfflineConfig,
    RunConfig,
    select_json_settings,
)
from mbrl.storage.run_directory import RunDirectory
from mbrl.terminal import escape_control_characters
from mbrl.validation import require_between, require_count

DEFAULT_HOLD_OUT = 0.1

_OPTION_NAMES = ("planner", "horizon", "budget", "seed", "device", "progress")
_ARGUMENT_TYPES = {
    **dict.fromkeys(("model", "prior", "distance"), Setting(str)),
    **dict.fromkeys(("delay", "history", "updates"), Setting(int)),
    "hold_out": Setting(float),
    "goals": Setting(bool),
}


@dataclass(frozen=True)
class OfflineSetup:
    """The objects of a run of `fit`, and the configuration that describes them."""

    config: RunConfig
    options: Options
    episodes: Episodes
    model: LearnedModel
    fit_arguments: dict[str, Any]
    guide: GoalGuide | None
    planner: Planner


def read_offline_request(arguments: dict[str, Any], config: Config | None) -> Request:
    """Merge the `arguments` of `fit` with `config`."""
    option_types = {name: list_settings(Options)[name] for name in _OPTION_NAMES}
    column_types = {key: x for key, x in list_settings(Episodes.load).items() if key != "path"}
    types = _ARGUMENT_TYPES | option_types | column_types
    return read_request(arguments, config, types, ("model", "planner", "value"))


def resolve_offline_setup(
    logs: Any, request: Request, stored: RunConfig | None, print_message: Callable[[str], None]
) -> OfflineSetup:
    """Load `logs`, and build all objects. `stored` is the run that is resumed, if any."""
    stored_offline = stored.offline if stored else None
    arguments: dict[str, Any] = {"updates": None, "hold_out": DEFAULT_HOLD_OUT, "goals": False}
    if stored and stored_offline:
        arguments = {"updates": stored_offline.updates, "hold_out": stored_offline.hold_out}
        arguments |= {"seed": stored.seed, "goals": "value" in stored.components}
    arguments |= request.arguments
    options = Options(**{name: arguments[name] for name in _OPTION_NAMES if name in arguments})
    if arguments["updates"] is not None:
        require_count(updates=arguments["updates"])
    require_between(0, 0.9, hold_out=arguments["hold_out"])

    columns = {k: v for k, v in arguments.items() if k not in (*_ARGUMENT_TYPES, *_OPTION_NAMES)}
    if not isinstance(logs, Episodes):
        columns = (stored_offline.columns if stored_offline else {}) | columns
        episodes, summary = read_logs(logs, **columns)
        if options.progress:
            description = describe_log(episodes, summary)
            print_message(format_log_description(description, with_findings=False))
        if summary.findings:
            warnings.warn(escape_control_characters(summary.format_warning()), stacklevel=3)
    else:
        episodes = _apply_spec_arguments(logs, columns)
    if stored:
        episodes = Episodes(episodes, select_run_spec(stored.spec, episodes.spec, "angles"))
    spec = episodes.spec

    guide = _build_guide(arguments, request.tables["value"], episodes, options.seed, stored)
    source: Any = arguments.get("model")
    default_planner = None
    if (
        source not in [*presets.MODEL_PRESETS]
        and is_run_directory(source)
        and Path(source).expanduser().is_dir()
    ):
        source, default_planner = (
            _load_built_in_model(source),
            load_planner(source, with_value=False),
        )
    prior = arguments.get("prior")
    code_arguments = {}
    if prior is not None:
        code_arguments["prior"] = import_reference(prior) if isinstance(prior, str) else prior
    settings = request.tables["model"] | _get_ensemble_settings(arguments, source, episodes, stored)

    def build_setup(settings: Mapping[str, Any]) -> ModelSetup:
        return build_learned_model(
            source,
            settings,
            presets.PresetContext("fit", spec),
            seed=options.seed,
            learns_reward=episodes.has_rewards,
            stored=stored,
            code_arguments=code_arguments,
        )

    # Everything is validated before settings are estimated, which takes several short fits.
    model_setup = build_setup(settings)
    _require_compatible_model(model_setup.model, episodes, guide)
    preset = model_setup.preset
    default_planner = (
        default_planner
        or (preset and preset.planner)
        or (presets.GUIDED_PLANNER if guide else presets.DEFAULT_PLANNER)
    )
    stored_planner = stored.planner if stored else None
    planner = build_planner(options, default_planner, request.tables["planner"], stored_planner)
    require_decision_size(planner, 1, 1, spec.observation_dim, spec.action_dim)
    if preset and preset.estimate_settings and model_setup.preset_name and not stored:
        values = model_setup.model.settings | model_setup.constructor_settings
        known = {"seed": options.seed} | {k: v for k, v in values.items() if k in settings}
        estimated = preset.estimate_settings(episodes, known | code_arguments, print_message)
        model_setup = build_setup({**estimated, **settings})

    components, fallback_planner = {}, None
    if guide:
        components["value"] = Component(type(guide).__name__, settings=guide.settings)
        fallback_planner = describe_planner(presets.DEFAULT_PLANNER)
    first_weights = summarize_weights(model_setup.model.state_dict())
    code = model_setup.code.copy()
    code.update({name: describe_code(value, spec) for name, value in code_arguments.items()})
    config = RunConfig(
        command="fit",
        seed=options.seed,
        spec=spec,
        **model_setup.get_config_fields(),
        objective=describe_objective(Goal() if guide else Reward()),
        components=components,
        planner=describe_planner(planner),
        fallback_planner=(stored and stored.fallback_planner) or fallback_planner,
        code=code,
        offline=OfflineConfig(
            data=_compute_data_hash(episodes, stored_offline),
            columns=select_json_settings({k: _convert_arrays(x) for k, x in columns.items()}),
            updates=arguments["updates"],
            hold_out=arguments["hold_out"],
            # A name says nothing about the weights, so it continues from any.
            first_weights=None
            if stored and (source is None or model_setup.preset_name)
            else first_weights,
        ),
        controller=ControllerConfig(**options.controller),
    )
    return OfflineSetup(
        config, options, episodes, model_setup.model, model_setup.fit_arguments, guide, planner
    )


def summarize_weights(weights: Mapping[str, Tensor]) -> list[float]:
    """Return the sorted L1 norms of `weights`, which depend on neither keys nor rounding."""
    return sorted(x.cpu().double().nan_to_num(0, 0, 0).abs().sum().item() for x in weights.values())


def _apply_spec_arguments(episodes: Episodes, columns: Mapping[str, Any]) -> Episodes:
    """Apply `angles` and `action_bounds` to loaded `episodes`, and reject the other `columns`."""
    if names := sorted(columns.keys() - {"angles", "action_bounds"}):
        raise InputError(
            f"These episodes are already loaded, so {', '.join(names)} would have no effect. "
            "Describe their system with Episodes(..., spec=...), or pass the paths of the logs."
        )
    spec = episodes.spec
    if "angles" in columns:
        spec = replace(spec, angles=tuple(sorted(spec.indices(columns["angles"]))))
    if "action_bounds" in columns:
        low, high = parse_action_bounds(columns["action_bounds"], spec)
        spec = replace(spec, action_low=low, action_high=high)
    return Episodes(episodes, spec) if columns else episodes


def _get_ensemble_settings(
    arguments: Mapping[str, Any], source: Any, episodes: Episodes, stored: RunConfig | None
) -> dict[str, Any]:
    """Return the model settings among the arguments `delay` and `history` of `fit`."""
    delay, history = arguments.get("delay"), arguments.get("history", 0)
    require_count(0, history=history, delay=delay or 0)
    if source is None:
        source = stored.preset if stored else presets.DEFAULT_MODEL
    if source == presets.DEFAULT_MODEL and not episodes.spec.image_shapes:
        # 0 disables the estimation, but with hidden features a history of 0 selects the preset's.
        is_history_fixed = history or ("history" in arguments and not episodes.spec.hidden)
        settings = {"delay": delay, "history": history if is_history_fixed else None}
        return {key: value for key, value in settings.items() if value is not None}
    if delay or history or "prior" in arguments:
        raise InputError(
            "delay, history and prior set up the built-in ensemble, and no other model."
        )
    return {}


def _build_guide(
    arguments: Mapping[str, Any],
    table: Mapping[str, Any],
    episodes: Episodes,
    seed: int,
    stored: RunConfig | None,
) -> GoalGuide | None:
    settings = convert_settings(table, list_settings(GoalGuide), "value")
    if "distance" in arguments:
        settings["distance"] = arguments["distance"]
    if not arguments["goals"]:
        if settings:
            raise InputError(
                f"--distance and [value] are settings of --goals. Add it, or remove {settings}."
            )
        return None
    stored_guide = stored.components.get("value") if stored else None
    stored_settings = stored_guide.settings if stored_guide else {}
    settings = {"seed": seed, **stored_settings, **settings}
    return GoalGuide(episodes.spec, **settings)


def _load_built_in_model(directory: Any) -> Any:
    if RunDirectory(directory).read_config().model.user_defined:
        raise InputError(
            f"The model in {directory} is user-defined. To continue fitting it, call "
            "fit(logs, mbrl.load(directory, model=...).model) in Python."
        )
    return load_model(directory)


def _require_compatible_model(
    model: LearnedModel, episodes: Episodes, guide: GoalGuide | None
) -> None:
    if guide and not model.decodes:
        raise InputError(f"{model.name} takes goals with no --goals, in its own embedding.")
    if model.needs_rewards and not episodes.has_rewards:
        raise InputError(f"{model.name} learns from rewards, and these logs have none.")


def _convert_arrays(value: Any) -> Any:
    """Convert the NumPy arrays in `value`, such as action bounds, to lists."""
    if isinstance(value, list | tuple):
        return [*map(_convert_arrays, value)]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _compute_data_hash(episodes: Episodes, stored: OfflineConfig | None) -> str:
    """Return the hash of `episodes`, or the `stored` one if that run read them as float32."""
    if stored and stored.data == _hash_episodes(episodes, np.float32):
        return stored.data
    return _hash_episodes(episodes, np.float64)


def _hash_episodes(episodes: Episodes, widest_dtype: type) -> str:
    digest = hashlib.sha256()
    for episode in episodes:
        parts = [part for _, part in sorted(episode.observation_parts.items())]
        parts = [x.astype(widest_dtype) if x.dtype == np.float64 else x for x in parts]
        for part in (*parts, episode.actions, episode.rewards, episode.terminated):
            digest.update(b"|" if part is None else np.ascontiguousarray(part).tobytes())
        digest.update(b"" if episode.has_final_observation else b"no final observation")
    return digest.hexdigest()
