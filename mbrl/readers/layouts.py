"""Stage 2 of the reader: the known layouts, and the assignment of columns to fields.

The user's arguments take precedence over a layout, and a layout over the default names.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from mbrl.errors import InputError
from mbrl.readers.formats import LogTable, format_names, make_natural_key
from mbrl.readers.names import find_columns, find_next_columns, join_words

VECTOR_NAMES = {
    "observations": "observations observation obs observation_state states state",
    "actions": "actions action act",
}
"""The default names of the vector fields, in order of precedence. They may be numbered."""

_ID_SUFFIX = "(_?(id|idx|index|num|number|no|nr))?"
_TIME_UNIT = "(_(m?s|[uμn]s|m?secs?|[um]?seconds|millis|micros|min|h|days))?"
SCALAR_PATTERNS = {
    "episode": [f"(episodes?|ep|trajectory|traj|trial){_ID_SUFFIX}"],
    "group": [f"(rollout|demo|run|env){_ID_SUFFIX}"],
    "time": [
        f"time{_TIME_UNIT}",
        f"(time_?stamps?|date_?time){_TIME_UNIT}",
        f"(t|seconds|millis|micros|(elapsed|sim)_time){_TIME_UNIT}",
        "step|timestep",
        "date",
    ],
    "date": ["date"],
    "reward": ["rewards?"],
    "terminated": ["terminated|terminations?|terminals?|is_terminal"],
    "truncated": ["truncated|truncations?|timeouts?"],
    "done": ["dones?|is_last"],
    "first": ["is_first|episode_starts?"],
}
"""The default names of the scalar fields in snake case, in order of precedence.

A `group` is an episode id if its values behave like one. `done` ends an episode for an unknown
reason, and `first` starts one. Only layouts assign the fields `continues` (0 at a termination),
`valid` (0 at a final observation) and `lengths`.
"""


@dataclass(frozen=True)
class Layout:
    """The conventions of one library's logs.

    Args:
        name: the name in the summary.
        source: the code that writes or reads such logs.
        required, absent: the column names, separated by spaces, that identify the layout.
        fields: the columns of scalar fields where the default names mislead. `""` means none.
        observations: the observation columns if none has a default name, in order of precedence.
            `*` means all numeric vectors that match neither a field nor `metadata`.
        metadata: a pattern for columns that are not observations.
        is_time_major: whether arrays with two leading axes are [steps, environments, ...].
        is_padded: whether each episode has a row for every observation, with zeros or NaN in
            place of the one action and reward that do not exist.
        has_late_rewards: whether a row may hold the reward of the previous row's action although
            it holds its own action.
        time_unit: the unit of the time column.
    """

    name: str
    source: str
    required: str
    absent: str = ""
    fields: Mapping[str, str] = field(default_factory=dict)
    observations: str = ""
    metadata: str = ""
    is_time_major: bool = False
    is_padded: bool = False
    has_late_rewards: bool = False
    time_unit: str = ""

    def is_used_by(self, table: LogTable) -> bool:
        """Return whether `table` has this layout."""
        names = {*table.column_names, re.sub(r"\d+", "N", table.name)}
        return names.issuperset(self.required.split()) and names.isdisjoint(self.absent.split())


_DREAMER_METADATA = r"discount|reset|stepid|consec|logprob|log[_/].*|(dyn|enc|dec)/.*"
LAYOUTS = (
    Layout(
        "stable-worldmodel",
        "galilai-group/stable-worldmodel: stable_worldmodel/world.py",
        required="ep_len ep_offset",
        fields={"lengths": "ep_len", "episode": ""},
        observations="proprio pixels",
        is_padded=True,
        has_late_rewards=True,
    ),
    Layout(
        "stable-worldmodel",
        "galilai-group/stable-worldmodel: stable_worldmodel/world.py",
        required="episode_idx step_idx episode_len",
        observations="proprio",
        is_padded=True,
        has_late_rewards=True,
    ),
    Layout(
        "Dreamer",
        "danijar/dreamerv2: dreamerv2/common/driver.py",
        required="action reward discount",
        fields={"continues": "discount"},
        observations="* image",
        metadata=_DREAMER_METADATA,
        is_padded=True,
    ),
    Layout(
        "Dreamer",
        "danijar/dreamerv3: embodied/core/driver.py",
        required="is_first",
        observations="* image",
        metadata=_DREAMER_METADATA,
        is_padded=True,
        has_late_rewards=True,
    ),
    Layout(
        "OGBench",
        "seohongpark/ogbench: ogbench/utils.py, with compact_dataset=True",
        required="terminals valids",
        fields={"terminated": "", "valid": "valids", "continues": "masks"},
    ),
    Layout(
        "OGBench",
        "seohongpark/ogbench: ogbench/relabel_utils.py",
        required="terminals masks",
        absent="timeouts",
        fields={"terminated": "", "done": "terminals", "continues": "masks"},
    ),
    Layout(
        "OGBench",
        "seohongpark/ogbench: ogbench/utils.py",
        required="observations actions terminals",
        absent="rewards timeouts",
        fields={"terminated": "", "done": "terminals"},
    ),
    Layout("D4RL", "Farama-Foundation/D4RL: d4rl/__init__.py", required="rewards terminals"),
    Layout(
        "Stable Baselines",
        "DLR-RM/stable-baselines3: stable_baselines3/common/buffers.py, ReplayBuffer",
        required="dones timeouts",
        is_time_major=True,
    ),
    Layout(
        "Stable Baselines",
        "DLR-RM/stable-baselines3: stable_baselines3/common/buffers.py, RolloutBuffer",
        required="episode_starts",
        is_time_major=True,
    ),
    Layout(
        "Gymnasium",
        "Farama-Foundation/Gymnasium: gymnasium/vector/sync_vector_env.py",
        required="terminations truncations",
    ),
    # In these two, the done flag marks success, and may be set in several rows of one episode.
    Layout(
        "robomimic",
        "ARISE-Initiative/robomimic: robomimic/scripts/dataset_states_to_obs.py",
        required="data/demo_N",
        fields={"done": ""},
    ),
    Layout(
        "LeRobot",
        "huggingface.co/datasets/lerobot/pusht: README.md",
        required="episode_index timestamp action",
        fields={"reward": "next.reward"},
        observations="observation.environment_state",
    ),
    Layout("PX4", "PX4/pyulog: ulog2csv", required="timestamp timestamp_sample", time_unit="us"),
)
DEFAULT_LAYOUT = Layout("default", "docs/logs.md", required="")


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that the user named. A scalar field that is `""` has no column."""

    observations: tuple[str | int, ...] = ()
    actions: tuple[str | int, ...] = ()
    scalars: Mapping[str, str | int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        vectors = self.observations + self.actions
        for name in (*vectors, *self.scalars.values()):
            if not isinstance(name, str | int | np.integer):
                raise InputError(f"A column must be given by its name or index, not as {name!r}.")
        if len(set(vectors)) < len(vectors):
            duplicate = max(vectors, key=vectors.count)
            raise InputError(f"{duplicate!r} is named twice among the observations and actions.")

    def list_header_hints(self) -> list[str]:
        """Return the names by which a decoder recognizes the header row."""
        names = [*self.observations, *self.actions, *self.scalars.values()]
        names += [x for kind in VECTOR_NAMES if not getattr(self, kind) for x in _list_names(kind)]
        return [name for name in names if name and isinstance(name, str)]


@dataclass(frozen=True)
class Assignment:
    """The columns of one table, by field.

    Args:
        table, layout: the table and its layout.
        observations, actions, next_observations: columns by their names in the spec.
        scalars: the column of each scalar field other than `episode`.
        episode: the columns that together identify an episode.
        missing: the requested names, and the vector fields, for which the table has no column.
    """

    table: LogTable
    layout: Layout
    observations: dict[str, str]
    actions: dict[str, str]
    next_observations: dict[str, str]
    scalars: dict[str, str]
    episode: tuple[str, ...]
    missing: tuple[str | int, ...]

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        """The column names of each field that has any."""
        columns = {
            kind: tuple(getattr(self, kind).values())
            for kind in (*VECTOR_NAMES, "next_observations")
        }
        columns |= {"episode": self.episode} | {key: (x,) for key, x in self.scalars.items()}
        return {kind: names for kind, names in columns.items() if names}

    def make_missing_error(self) -> InputError:
        """Return the error that names the missing columns and the available ones."""
        missing = " and ".join(f"no column {name!r}" for name in self.missing[:4])
        return InputError(
            f"{self.table.path} has {missing}. It has "
            f"{format_names(self.table.column_names) or 'none'}. Name the columns to use: "
            "observations=[...] and actions=[...], or --observations and --actions."
        )


def assign_columns(table: LogTable, selection: ColumnSelection) -> Assignment:
    """Assign the columns of `table` to fields, as far as it has them."""
    layout = next((layout for layout in LAYOUTS if layout.is_used_by(table)), DEFAULT_LAYOUT)
    missing: list[str | int] = []

    def select_columns(name: str | int) -> dict[str, str]:
        table.add_matrix_column(str(name))
        if not (columns := find_columns(table, name)):
            missing.append(name)
        return columns

    vectors: dict[str, dict[str, str]] = {}
    for kind in VECTOR_NAMES:
        if names := getattr(selection, kind):
            vectors[kind] = {key: x for name in names for key, x in select_columns(name).items()}
        else:
            vectors[kind] = _find_default_vector(table, kind)
    vector_columns = [column for columns in vectors.values() for column in columns.values()]
    if len(set(vector_columns)) < len(vector_columns):
        names = [name for columns in vectors.values() for name in columns]
        raise InputError(f"{table.path} has one column for two of {format_names(names)}.")

    named = {
        key: [] if name == "" else [*select_columns(name).values()][:1]
        for key, name in selection.scalars.items()
    }
    scalars = _assign_scalars(table, layout, named, vector_columns)
    if not selection.observations and not vectors["observations"]:
        used = {*vector_columns, *(column for columns in scalars.values() for column in columns)}
        vectors["observations"] = _find_layout_observations(table, layout, used)
    missing += [x for x in VECTOR_NAMES if not vectors[x] and not getattr(selection, x)]
    observations, groups = vectors["observations"], scalars.pop("group")
    if "episode" not in named and not missing:
        scalars["episode"] += [column for column in groups if _is_id_column(table, column)]
    next_columns = find_next_columns(table.column_names, [*observations.values()])
    return Assignment(
        table,
        layout,
        observations,
        vectors["actions"],
        dict(zip(observations, next_columns, strict=False)),
        episode=tuple(scalars.pop("episode")),
        scalars={key: columns[0] for key, columns in scalars.items() if columns},
        missing=tuple(missing),
    )


def _assign_scalars(
    table: LogTable, layout: Layout, named: dict[str, list[str]], vector_columns: list[str]
) -> dict[str, list[str]]:
    """Return the candidate columns of each scalar field, in order of precedence."""
    named_columns = {column for columns in named.values() for column in columns}
    keys = {name: join_words(name) for name in table.column_names if name not in named_columns}
    scalars = {
        # An observation called `T` is a temperature, but one called `time` is the time.
        kind: [
            name
            for pattern in map(re.compile, patterns)
            for name, key in keys.items()
            if pattern.fullmatch(key) and (key == kind or name not in vector_columns)
        ]
        for kind, patterns in SCALAR_PATTERNS.items()
    }
    for kind, name in layout.fields.items():
        if not name or (name in keys and name not in vector_columns):
            scalars[kind] = [name] if name else []
    scalars |= named
    if "terminated" in named or scalars["terminated"]:
        scalars.pop("continues", None)
    if not scalars["time"] or scalars["time"][0] in scalars["date"]:
        del scalars["date"]
    return scalars


def _is_id_column(table: LogTable, column: str) -> bool:
    """Return whether each value forms one block of rows or the values interleave, unlike a flag."""
    try:
        labels = table.read_labels(column)
    except InputError:
        return False
    if labels.ndim != 1 or not len(labels):
        return False
    block_count = 1 + int((labels[1:] != labels[:-1]).sum())
    return block_count == len(np.unique(labels)) or 2 * block_count > len(labels)


def _list_names(kind: str) -> list[str]:
    return VECTOR_NAMES[kind].split()


def _find_default_vector(table: LogTable, kind: str) -> dict[str, str]:
    """Return the column called `obs`, or else `obs_0`, `obs_1`..., or else the group `obs/`."""
    for name in _list_names(kind):
        pattern = re.compile(rf"{name}_?\d*")
        columns = [x for x in table.column_names if pattern.fullmatch(join_words(x))]
        if len(columns) == 1:
            return {kind.removesuffix("s"): columns[0]}
        if columns:
            return {x.strip().casefold(): x for x in sorted(columns, key=make_natural_key)}
        members = [x for x in table.column_names if x.startswith(f"{name}/")]
        if members := [x for x in members if len(table.get_shape(x)) < 4] or members:
            return {member.removeprefix(f"{name}/"): member for member in members}
    return {}


def _find_layout_observations(table: LogTable, layout: Layout, used: set[str]) -> dict[str, str]:
    for name in layout.observations.split():
        columns = [
            column
            for column in table.column_names
            if column == name
            or (
                name == "*"
                and column not in used
                and not re.fullmatch(layout.metadata, column)
                and len(table.get_shape(column)) in (1, 2)
            )
        ]
        if columns:
            return {column: column for column in columns}
    return {}
