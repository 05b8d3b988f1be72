"""The typed schema of a run's `config.json`."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from mbrl.model import Precision
from mbrl.spec import Spec

FORMAT_VERSION = 2

Seed = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


def is_json_setting(value: object) -> bool:
    """Return whether `value` is a number, a string, None or a sequence of these."""
    if isinstance(value, tuple | list):
        return all(map(is_json_setting, value))
    return isinstance(value, bool | int | float | str | None)


def select_json_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `settings` that `config.json` can store."""
    return {key: value for key, value in settings.items() if is_json_setting(value)}


def is_same_setting(first: Any, second: Any) -> bool:
    """Return whether two settings are equal once stored, where tuples become lists."""
    return json.loads(json.dumps(first)) == json.loads(json.dumps(second))


class Component(msgspec.Struct, frozen=True):
    """A model, planner, objective, value or bonus.

    Attributes:
        class_name: the name of its class or, for a model, of its nearest built-in base class.
        user_defined: whether it contains the user's code, which must be passed again to load it.
        settings: the keyword arguments that rebuild it.
    """

    class_name: str = msgspec.field(name="class")
    user_defined: bool = False
    settings: dict[str, Any] = {}


class ControllerConfig(msgspec.Struct, frozen=True):
    """The arguments of `MPC` that the last command used. They may change when a run resumes."""

    seed: Seed
    device: str
    precision: Precision
    compile: bool | Literal["auto"]


class OnlineConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of `train` and `explore`.

    Attributes:
        physics: the hash of a MuJoCo file, which can be edited without changing the task's name.
        environment: the result of `describe_task`, which format version 1 did not store.
        steps: the environment steps that the last command requested.
        collector: the planner that collects the episodes.
        schedule: the fields of `Schedule`.
    """

    physics: str | None
    environment: dict[str, Any] | None = None
    episode_steps: int
    steps: int
    collector: Component
    schedule: dict[str, Any]


class OfflineConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of `fit`.

    Attributes:
        data: the SHA-256 hash of the episodes.
        columns: the keyword arguments of `Episodes.load`.
        updates: the number of updates, or None for the default.
        hold_out: the fraction of the episodes that is used only for validation.
        first_weights: the sorted L1 norms of the model's tensors before the first update.
    """

    data: str
    columns: dict[str, Any] = {}
    updates: int | None
    hold_out: float
    first_weights: list[float] | None = None


class RunConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Every setting of a run, with all defaults resolved.

    Attributes:
        task: the name of the task, or None for a run of `fit`.
        preset: the registered name under which the model was requested, if any.
        constructor_settings: the arguments of a user's class or factory that built the model.
        fit_arguments: the keyword arguments that are passed to every `fit` of the model.
        planner, objective: those of the controller that `mbrl.load` returns.
        fallback_planner: the planner for objectives that the `value` was not trained for.
        components: the modules beside the model, such as `value` and `bonus`. The checkpoint holds
            the weights of each under the prefix `NAME/`.
        code: the result of `describe_code` for each argument that is the user's code, or the
            fingerprint string of format version 1.
        resolved: what the `auto` settings and the budget became.
    """

    command: Literal["train", "explore", "fit"]
    task: str | None = None
    seed: Seed
    spec: Spec
    preset: str | None = None
    model: Component
    constructor_settings: dict[str, Any] = {}
    fit_arguments: dict[str, Any] = {}
    objective: Component
    components: dict[str, Component] = {}
    planner: Component
    fallback_planner: Component | None = None
    code: dict[str, dict[str, Any] | str] = {}
    online: OnlineConfig | None = None
    offline: OfflineConfig | None = None
    controller: ControllerConfig
    resolved: dict[str, Any] = {}


class Difference(NamedTuple):
    """A setting in which two configurations differ. `key` is its dotted path in `config.json`."""

    key: str
    stored: Any
    requested: Any


def find_differences(stored: RunConfig, requested: RunConfig) -> Iterator[Difference]:
    """Yield the settings that prevent `requested` from continuing the run `stored`.

    A setting that only one of them has was added or removed by a release, and is not compared.
    Neither are `code`, `environment` and `first_weights`, which are compared with a tolerance.
    """
    names = sorted({*stored.components, *requested.components})
    stored_values, requested_values = (_select_compared(x, names) for x in (stored, requested))
    if stored.online and stored.online.environment:  # The hash changes with MuJoCo's releases.
        del stored_values["online"]["physics"]
    return _compare_values(stored_values, requested_values, ())


def _select_compared(config: RunConfig, component_names: list[str]) -> dict[str, Any]:
    values = msgspec.to_builtins(config)
    for key in ("code", "controller", "resolved", "fallback_planner"):
        del values[key]
    values["components"] = dict.fromkeys(component_names) | values["components"]
    if config.preset is None:
        del values["preset"]
    if config.online:
        del values["online"]["steps"], values["online"]["environment"]
    if config.offline:
        del values["offline"]["columns"], values["offline"]["first_weights"]
    return values


def _compare_values(stored: Any, requested: Any, path: tuple[str, ...]) -> Iterator[Difference]:
    if isinstance(stored, dict) and isinstance(requested, dict):
        for key in filter(requested.__contains__, stored):
            yield from _compare_values(stored[key], requested[key], (*path, key))
    elif not is_same_setting(stored, requested):
        values = (x.get("class", x) if isinstance(x, dict) else x for x in (stored, requested))
        yield Difference(".".join(path), *values)
