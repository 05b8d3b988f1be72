"""The merge of a command's arguments with its configuration file."""

import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mbrl.errors import InputError, translate_read_errors
from mbrl.experiments.config.settings import (
    Setting,
    convert_settings,
    normalize_key,
    require_known_keys,
    split_settings,
)

Config = str | os.PathLike[str] | Mapping[str, Any]
"""A TOML file, or a dict with the same structure."""

_NAMED_TABLES = ("model", "planner", "bonus")
"""The tables that have a `name`, and whose argument may be `NAME:key=value,...`."""


@dataclass(frozen=True)
class Request:
    """What the user specified. Everything else comes from a stored run or from the defaults.

    Attributes:
        arguments: the command's arguments, without those that are None.
        tables: the settings of `model`, `planner` and the other tables, not yet validated.
    """

    arguments: dict[str, Any]
    tables: dict[str, dict[str, Any]]


def read_request(
    arguments: Mapping[str, Any],
    config: Config | None,
    option_types: Mapping[str, Setting],
    table_names: Collection[str],
) -> Request:
    """Merge `arguments` with `config`, which they override.

    Args:
        option_types: the top-level keys that `config` may have.
        table_names: the tables that it may have.
    """
    values, title = _read_config(config)
    require_known_keys(values, {**option_types, **dict.fromkeys(table_names)}, title)
    tables: dict[str, dict[str, Any]] = {name: {} for name in table_names}
    for name in table_names:
        if isinstance(values.get(name), Mapping):
            tables[name] = {normalize_key(key): x for key, x in values.pop(name).items()}
            if name in _NAMED_TABLES and "name" in tables[name]:
                values[name] = tables[name].pop("name")
        elif name in values and name not in option_types:
            raise InputError(f"{name} of {title} takes a table, not {values[name]!r}.")
    named_types = {name: Setting(str) for name in _NAMED_TABLES if name in table_names}
    merged = convert_settings(values, {**option_types, **named_types}, title)
    overrides = {key: value for key, value in arguments.items() if value is not None}

    for name in named_types:
        file_source, file_settings = _split_source(merged.get(name))
        source, settings = _split_source(overrides.pop(name, None))
        is_object = (
            source is not None and not isinstance(source, str) and not isinstance(source, type)
        )
        if name == "planner" and is_object:  # It has all of its settings.
            tables[name] = {}
        elif source is None or file_source is None or source == file_source:
            tables[name] |= file_settings | settings
        else:  # The file's settings are those of another model, planner or bonus.
            tables[name] = settings
        merged[name] = file_source if source is None else source
        if name == "planner":
            # These two options are applied after the planner's settings, and would override them.
            for setting, option in (("horizon", "horizon"), ("population", "budget")):
                if setting in settings or is_object:
                    merged.pop(option, None)
        else:  # Such options as `delay` would override the model's setting of the same name.
            merged = {
                k: v for k, v in merged.items() if k not in settings.keys() & {"delay", "history"}
            }
    return Request({k: v for k, v in (merged | overrides).items() if v is not None}, tables)


def _read_config(config: Config | None) -> tuple[dict[str, Any], str]:
    """Return the contents of `config`, and its name for error messages."""
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        if not path.is_file():
            raise InputError(f"The configuration file {path} does not exist.")
        with translate_read_errors(path):
            values, title = tomllib.loads(path.read_text("utf-8-sig")), str(path)
    elif config is None or isinstance(config, Mapping):
        values, title = dict(config or {}), "config"
    else:
        raise InputError(f"config must be the path of a TOML file or a dict, not {config!r}.")
    return {normalize_key(key): value for key, value in values.items()}, title


def _split_source(source: Any) -> tuple[Any, dict[str, Any]]:
    """Separate the settings from a string, unless it is the path of a directory."""
    if isinstance(source, str) and not os.path.isdir(os.path.expanduser(source)):  # noqa: PTH111, PTH112
        return split_settings(source)
    return source, {}
