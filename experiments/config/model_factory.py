"""Building a model from a registered name, `FILE.py:NAME`, a class, a factory or an object."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from mbrl.errors import InputError
from mbrl.experiments.config.presets import (
    DEFAULT_MODEL,
    MODEL_PRESETS,
    ModelPreset,
    PresetContext,
    evaluate_settings,
    find_preset,
    list_wrapper_settings,
    wrap_function,
    wrap_model,
)
from mbrl.experiments.config.settings import (
    Setting,
    convert_lists,
    convert_settings,
    get_defaults,
    list_method_settings,
    list_parameters,
    list_settings,
    require_known_keys,
    split_settings,
)
from mbrl.experiments.user_code.data_files import record_data_files
from mbrl.experiments.user_code.hashing import describe_code
from mbrl.experiments.user_code.importing import (
    import_reference,
    is_code_reference,
    list_required_arguments,
)
from mbrl.loading import describe_model, find_built_in_class, is_built_in
from mbrl.model import Model
from mbrl.models import LearnedModel
from mbrl.runtime.seeding import fork_global_rng
from mbrl.spec import Spec
from mbrl.storage.run_config import RunConfig, select_json_settings
from mbrl.validation import require_choice

_SYSTEM_ARGUMENTS: dict[str, Callable[[Spec], Any]] = {
    "spec": lambda spec: spec,
    "image_shape": lambda spec: next(iter(spec.image_shapes.values()), None),
    **dict.fromkeys(("observation_dim", "obs_dim", "state_dim"), lambda x: x.observation_dim),
    **dict.fromkeys(("action_dim", "act_dim"), lambda spec: spec.action_dim),
}
"""The required parameters of a constructor that are filled in from the spec."""

_MANAGED_FIT_ARGUMENTS = ("episodes", "steps", "hold_out", "seed", "precision", "value")
"""The parameters of `LearnedModel.fit` that the trainers pass."""


@dataclass(frozen=True)
class ModelSetup:
    """A model that is ready to be trained, and what a run records of its origin.

    Attributes:
        preset: the preset of its name or its class, if there is one.
        preset_name: the name under which it was requested, if any.
        constructor_settings: the arguments of its constructor, except the `settings` of a built-in.
        fit_arguments: the keyword arguments of every call of its `fit`.
        code: the description of the user's code under `"model"`, if there is any.
    """

    model: LearnedModel
    preset: ModelPreset | None
    preset_name: str | None
    constructor_settings: dict[str, Any]
    fit_arguments: dict[str, Any]
    code: dict[str, Any]

    def get_config_fields(self) -> dict[str, Any]:
        """Return the fields of `RunConfig` that describe the model, except `code`."""
        return {
            "preset": self.preset_name,
            "model": describe_model(self.model),
            "constructor_settings": self.constructor_settings,
            "fit_arguments": select_json_settings(self.fit_arguments),
        }


def build_user_model(source: Any, spec: Spec, stored: RunConfig | None = None) -> Model:
    """Build a model for inference.

    Args:
        source: a model, module or dynamics function; a class or factory of one; or
            `FILE.py:NAME`, which may be followed by `:key=value,...`.
        stored: the run whose weights it will get, which supplies the constructor's settings.
    """
    settings: dict[str, Any] = {}
    if isinstance(source, str):
        reference, settings = split_settings(source)
        definition = import_reference(reference)
    else:
        definition = source
    stored_settings = _get_stored_settings(definition, stored)
    if not _is_constructor(definition, {**stored_settings, **settings}):
        require_known_keys(settings, {}, _get_name(definition))
        return _convert_to_model(definition, is_created=definition is not source)
    types = _list_constructor_settings(definition)
    settings = stored_settings | convert_settings(settings, types, _get_name(definition))
    return _convert_to_model(_call_constructor(definition, spec, settings), is_created=True)


def build_learned_model(
    source: Any,
    settings: Mapping[str, Any],
    context: PresetContext,
    *,
    seed: int,
    learns_reward: bool,
    stored: RunConfig | None,
    code_arguments: Mapping[str, Any] | None = None,
) -> ModelSetup:
    """Build a model for training.

    Each setting is the user's, or else that of the `stored` run, the preset or the constructor.

    Args:
        source: as for `build_user_model`, a registered name, or None for the stored or default one.
        settings: the user's settings of the constructor, of the wrapper and of `fit`, unconverted.
        learns_reward: whether a wrapper learns the rewards that the model does not predict.
        code_arguments: arguments of the constructor that are not settings, such as a prior.
    """
    spec = context.spec
    source = _select_default_source(stored) if source is None else source
    definition, preset, preset_name = _find_definition(source)
    owner = preset_name or _get_name(definition)
    stored_settings = _get_stored_settings(definition, stored)
    constructor_types: dict[str, Setting] = {}
    arguments: dict[str, Any] = {}
    is_constructor = bool(preset) or _is_constructor(definition, {**stored_settings, **settings})
    if is_constructor:
        constructor_types = _list_constructor_settings(definition)
        arguments = _get_declared_defaults(definition, constructor_types)
        if preset:
            arguments |= {"seed": seed} if "seed" in constructor_types else {}
        if preset and (preset_name or not _is_built_in_class(definition)):
            arguments |= evaluate_settings(preset.settings, context)
        arguments |= stored_settings | _convert_known(settings, constructor_types, owner)
    is_user_constructor = is_constructor and not _is_built_in_class(definition)
    recording: Any = record_data_files() if is_user_constructor else contextlib.nullcontext({})
    # Modules initialize their weights from the global generator.
    with fork_global_rng(seed), recording as files:
        instance = definition
        if is_constructor:
            instance = _call_constructor(definition, spec, arguments | dict(code_arguments or {}))
        model = _convert_to_model(instance, is_created=instance is not source)
    preset = preset or find_preset(*type(instance).__mro__)

    wrapper_types: dict[str, Setting] = {}
    remaining = {key: x for key, x in settings.items() if key not in constructor_types}
    if isinstance(model, LearnedModel):
        model.adopt(spec)
        if stored and describe_model(model).class_name == stored.model.class_name:
            # As in `mbrl.load`, the model may take stored settings that its constructor lacked.
            type(model).restore(spec, stored.model.settings, model)
    else:
        wrapper_types = list_wrapper_settings()
        wrapper_settings = _select_known(stored.model.settings if stored else {}, wrapper_types)
        wrapper_settings |= _convert_known(remaining, wrapper_types, owner)
        model = wrap_model(model, spec, reward=learns_reward, seed=seed, **wrapper_settings)

    fit_types = list_method_settings(type(model), "fit")
    fit_types = {key: x for key, x in fit_types.items() if key not in _MANAGED_FIT_ARGUMENTS}
    require_known_keys(settings, constructor_types | wrapper_types | fit_types, owner)
    fit_arguments = _get_declared_defaults(model.fit, fit_types)
    if preset:
        fit_arguments |= evaluate_settings(preset.fit_arguments, context)
    fit_arguments |= convert_lists(stored.fit_arguments) if stored else {}
    fit_arguments |= _convert_known(remaining, fit_types, owner)

    if _is_built_in_class(definition):
        arguments = {key: x for key, x in arguments.items() if key not in model.settings}
    has_user_code = describe_model(model).user_defined and not _is_built_in_class(definition)
    code = {}
    if has_user_code and (description := describe_code(definition, spec)):
        code["model"] = description | {"files": description["files"] | files}
    return ModelSetup(
        model, preset, preset_name, select_json_settings(arguments), fit_arguments, code
    )


def _select_default_source(stored: RunConfig | None) -> Any:
    if stored is None:
        return DEFAULT_MODEL
    if stored.preset in MODEL_PRESETS:
        return stored.preset
    if stored.model.user_defined:
        raise InputError(
            "The output directory holds another run, whose model is user-defined. To continue it, "
            "pass that model again: model=... or --model FILE.py:NAME."
        )
    return find_built_in_class(stored.model, "models")


def _find_definition(source: Any) -> tuple[Any, ModelPreset | None, str | None]:
    """Return the object that `source` names, the preset that constructs it, and its name."""
    if isinstance(source, str) and not is_code_reference(source):
        require_choice("model", source, (*MODEL_PRESETS, "FILE.py:NAME"))
        return MODEL_PRESETS[source].constructor, MODEL_PRESETS[source], source
    definition = import_reference(source) if isinstance(source, str) else source
    return definition, find_preset(definition), None


def _get_name(definition: Any) -> str:
    return getattr(definition, "__name__", type(definition).__name__)


def _is_built_in_class(definition: Any) -> bool:
    return inspect.isclass(definition) and is_built_in(definition, "models")


def _get_declared_defaults(function: Any, types: Mapping[str, Setting]) -> dict[str, Any]:
    """Return the defaults in the signature of `function`. It may fix those behind `**kwargs`."""
    return {key: x for key, x in get_defaults(list_parameters(function)).items() if key in types}


def _is_constructor(definition: Any, settings: Mapping[str, Any]) -> bool:
    """Return whether `definition` is a class or a factory, and not a dynamics function."""
    if inspect.isfunction(definition):
        return {*list_required_arguments(definition)} <= {*_SYSTEM_ARGUMENTS, *settings}
    return inspect.isclass(definition)


def _list_constructor_settings(constructor: Any) -> dict[str, Setting]:
    from_spec = {*list_required_arguments(constructor)} & {*_SYSTEM_ARGUMENTS}
    return {key: x for key, x in list_settings(constructor).items() if key not in from_spec}


def _get_stored_settings(definition: Any, stored: RunConfig | None) -> dict[str, Any]:
    """Return the settings with which the `stored` run called the constructor `definition`."""
    if stored is None or isinstance(definition, Model | nn.Module) or not callable(definition):
        return {}
    settings = stored.model.settings if _is_built_in_class(definition) else {}
    types = _list_constructor_settings(definition)
    return _select_known(settings | stored.constructor_settings, types)


def _select_known(stored: Mapping[str, Any], types: Mapping[str, Setting]) -> dict[str, Any]:
    return convert_lists({key: value for key, value in stored.items() if key in types})


def _convert_known(
    settings: Mapping[str, Any], types: Mapping[str, Setting], owner: str
) -> dict[str, Any]:
    return convert_settings({k: v for k, v in settings.items() if k in types}, types, owner)


def _call_constructor(constructor: Any, spec: Spec, settings: Mapping[str, Any]) -> Any:
    required = [name for name in list_required_arguments(constructor) if name not in settings]
    is_learned_class = inspect.isclass(constructor) and issubclass(constructor, LearnedModel)
    if is_learned_class and required == ["observation_dim", "action_dim"]:
        return constructor.for_system(spec, **settings)
    if missing := [name for name in required if name not in _SYSTEM_ARGUMENTS]:
        raise InputError(
            f"{_get_name(constructor)} needs the arguments {', '.join(missing)}. Append them as "
            ":key=value, or name an instance of it or a function that makes one."
        )
    if "image_shape" in required and len(spec.image_shapes) != 1:
        raise InputError(
            f"{_get_name(constructor)} takes an image_shape, but the system has "
            f"{len(spec.image_shapes)} images. Add --pixels, or take spec as the argument."
        )
    return constructor(**{name: _SYSTEM_ARGUMENTS[name](spec) for name in required}, **settings)


def _convert_to_model(instance: Any, *, is_created: bool) -> Model:
    """Wrap `instance` if necessary. Only a module that `is_created` here is put in eval mode."""
    if isinstance(instance, nn.Module) and is_created:
        instance.eval()
    if isinstance(instance, Model):
        return instance
    if not callable(instance):
        raise InputError(
            f"model must be a Model, a module or a function, not {type(instance).__name__}."
        )
    return wrap_function(instance)
