"""The parser of `NAME:key=value,...`, and the validation of settings against type annotations."""

import contextlib
import dataclasses
import inspect
import re
import typing
from annotationlib import Format
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Union

import msgspec

from mbrl.errors import InputError
from mbrl.storage.run_config import is_json_setting, is_same_setting

_NAME_AND_SETTINGS = re.compile(r"(.*?\.py:[^:]*|[^:]*)(?::(.*))?", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "none": None}
_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a float",
    str: "a string",
    type(None): "none",
}


class Setting(NamedTuple):
    """The type of a parameter, and its default or `inspect.Parameter.empty`."""

    annotation: Any
    default: Any = inspect.Parameter.empty


def split_settings(text: str) -> tuple[str, dict[str, str]]:
    """Split `NAME:key=value,...` into the name, which may be `FILE.py:NAME`, and the settings."""
    match = _NAME_AND_SETTINGS.fullmatch(text)
    assert match is not None
    settings = {}
    for item in filter(None, (match[2] or "").split(",")):
        key, separator, value = item.partition("=")
        if not separator:
            raise InputError(
                f"The settings of {match[1]} must have the form key=value, not {item!r}. "
                "Write a tuple as in hidden=64x64."
            )
        settings[normalize_key(key)] = value.strip()
    return match[1], settings


def normalize_key(key: str) -> str:
    """Return `key` as a Python name, so that `learning-rate` means `learning_rate`."""
    return str(key).strip().replace("-", "_")


def list_settings(function: Any) -> dict[str, Setting]:
    """List the parameters of a function or class whose values can be written as text.

    A class also has the fields of its `Settings` dataclass. If it takes `**kwargs` and has no such
    dataclass, it also has the parameters of its base class.
    """
    if not inspect.isclass(function):
        return list_parameters(function)
    settings = list_method_settings(function, "__init__")
    if dataclasses.is_dataclass(settings_class := getattr(function, "Settings", None)):
        settings = list_parameters(settings_class) | settings
    return settings


def list_method_settings(cls: type, name: str) -> dict[str, Setting]:
    """List the settings of the method `name`, following `**kwargs` to the base classes."""
    settings: dict[str, Setting] = {}
    for base in cls.__mro__:
        if inspect.isfunction(method := vars(base).get(name)):
            settings |= {k: v for k, v in list_parameters(method).items() if k not in settings}
            if not method.__code__.co_flags & inspect.CO_VARKEYWORDS:
                break
    settings.pop("self", None)
    return settings


def get_defaults(settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Return the defaults of `settings` that a run can store."""
    return {key: x.default for key, x in settings.items() if is_json_setting(x.default)}


def require_known_keys(values: Mapping[str, Any], known: Mapping[str, Any], owner: str) -> None:
    """Raise `InputError` if a key of `values` is not among the `known` settings of `owner`."""
    for key in values:
        if key not in known:
            choices = f"Choose from: {', '.join(known)}." if known else "It has no settings."
            raise InputError(f"Unknown setting {key!r} of {owner}. {choices}")


def convert_settings(
    values: Mapping[str, Any], settings: Mapping[str, Setting], owner: str
) -> dict[str, Any]:
    """Validate `values`, which may be strings, and convert them to the types of `settings`.

    Args:
        owner: the name of the model, planner or table, for error messages.
    """
    require_known_keys(values, settings, owner)
    return {
        key: _convert_value(x, settings[key].annotation, key, owner) for key, x in values.items()
    }


def _convert_value(value: Any, annotation: Any, key: str, owner: str) -> Any:
    for candidate in _list_interpretations(value):
        with contextlib.suppress(msgspec.ValidationError):
            converted = msgspec.convert(candidate, annotation)
            return tuple(converted) if isinstance(converted, list) else converted
    raise InputError(f"{key} of {owner} takes {_describe_type(annotation)}, not {value!r}.")


def _list_interpretations(value: Any) -> Iterator[Any]:
    """Yield what `value` may mean: a scalar, a tuple of numbers such as `64x64`, or itself."""
    if isinstance(value, str):
        parts = [_parse_scalar(part) for part in value.split("x")] if value else []
        if not any(isinstance(part, str) for part in parts):
            if len(parts) == 1:
                yield parts[0]
            yield parts
    yield value
    yield [value]


def _parse_scalar(text: str) -> Any:
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    return _CONSTANTS.get(text.lower(), text)


def _describe_type(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Union:
        return " or ".join(map(_describe_type, arguments))
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if arguments:
        example = " such as 64x64" if arguments[0] in (int, float) else ""
        return f"a list{example}, each item {_describe_type(arguments[0])}"
    return _TYPE_NAMES.get(annotation, "a list")


def list_parameters(function: Any) -> dict[str, Setting]:
    """List the settings that the signature of `function` itself names."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # An annotation names something that is imported only for type checkers.
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    settings = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        annotation = parameter.annotation
        if annotation is parameter.empty or isinstance(annotation, str | typing.ForwardRef):
            annotation = _infer_type(parameter.default)
        if (annotation := _select_text_types(annotation)) is not None:
            settings[name] = Setting(annotation, parameter.default)
    return settings


def _infer_type(default: Any) -> Any:
    """Infer the type of a parameter that has no annotation from its `default`."""
    return Any if default is None or default is inspect.Parameter.empty else type(default)


def _select_text_types(annotation: Any) -> Any:
    """Remove the members of a union that text cannot express. Return None if none remains."""
    is_union = typing.get_origin(annotation) is Union
    members = [
        x for x in (typing.get_args(annotation) if is_union else [annotation]) if _is_text_type(x)
    ]
    if members in ([], [type(None)]):
        return None
    return Union[tuple(members)]  # noqa: UP007


def _is_text_type(annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (Union, tuple, list, Sequence):
        return all(x is ... or _is_text_type(x) for x in arguments)
    return origin is Literal or annotation in (*_TYPE_NAMES, tuple, list, Any)


def convert_lists(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored` settings with tuples in place of JSON's lists."""
    return {key: tuple(x) if isinstance(x, list) else x for key, x in stored.items()}


def select_non_default(values: Mapping[str, Any], cls: type) -> dict[str, Any]:
    """Return the settings `values` of an instance of `cls` that differ from its defaults."""
    defaults = get_defaults(list_settings(cls))
    return {
        key: value
        for key, value in values.items()
        if key not in defaults or not is_same_setting(value, defaults[key])
    }
