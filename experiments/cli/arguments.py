"""The argument groups that commands share.

An argument that defaults to None is omitted from the call of the Python function. Its value then
comes from the `--config` file, from the run that is resumed, or from that function's default.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from rich.console import Console

from mbrl.errors import InputError

Count = Annotated[int | None, tyro.conf.arg(metavar="N")]
Counts = Annotated[tuple[int, ...], tyro.conf.arg(metavar="N [N ...]")]
Names = Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME [NAME ...]")]
Column = Annotated[str | None, tyro.conf.arg(metavar="COL")]
Columns = Annotated[tuple[str, ...], tyro.conf.arg(metavar="COL [COL ...]")]
CodeReference = Annotated[str | None, tyro.conf.arg(metavar="FILE.py:NAME")]
Directory = Annotated[Path | None, tyro.conf.arg(metavar="DIR")]
ConfigFile = Annotated[Path | None, tyro.conf.arg(metavar="FILE.toml")]
ModelName = Annotated[str | None, tyro.conf.arg(metavar="NAME[:KEY=VALUE,...]")]


def get_declared_values(command: object, group: type) -> dict[str, Any]:
    """Return the values in `command` of the fields that `group` itself declares, except None."""
    values = {name: getattr(command, name) for name in group.__annotations__}
    return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Command:
    json: bool = False
    """Print the result as one JSON object."""

    def run(self) -> dict[str, Any]:
        """Run the command, and return the object that `--json` prints."""
        raise NotImplementedError

    def print_result(self, result: dict[str, Any], console: Console) -> None:
        """Print the `result` of `run` as text."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class PlannerArguments:
    planner: Annotated[str | None, tyro.conf.arg(metavar="P")] = None
    """random-shooting, cem, icem, mppi, gradient or policy, with settings as in icem:beta=2.5; or
    FILE.py:NAME."""
    horizon: Count = None
    """The length of a plan, in decisions."""
    budget: Count = None
    """The maximum number of rollouts scored in one decision."""


@dataclass(frozen=True, kw_only=True)
class CommonArguments:
    action_repeat: Count = None
    """Environment steps in one decision; by default the model's, or else the task's."""
    seed: Count = None
    """The random seed; by default 0."""
    device: Annotated[str | None, tyro.conf.arg(metavar="DEVICE")] = None
    """A torch device such as cuda; by default cpu."""


@dataclass(frozen=True, kw_only=True)
class LogArguments:
    observations: Columns = ()
    """The observation columns of a table."""
    actions: Columns = ()
    """The action columns of a table."""
    episode: Column = None
    """The column that identifies episodes. A file without one is a single episode."""
    time: Column = None
    """The column of timestamps, which is used to detect gaps."""
    reward_column: Column = None
    """The column of rewards."""
    terminated: Column = None
    """The column that marks terminations. A time limit is not a termination."""
    angles: Columns = ()
    """The observation features that are angles, in radians."""
    action_bounds: Annotated[tuple[float, ...], tyro.conf.arg(metavar="LOW HIGH ...")] = ()
    """One pair for all action dimensions, or one for each; by default the range in the logs."""
    action_categories: Counts = ()
    """For discrete actions, the number of values in each action column."""
    no_validate: bool = False
    """Keep the rows as they are, even resets, glitches and actions that are one row late."""

    @property
    def columns(self) -> dict[str, Any]:
        """The keyword arguments of `Episodes.load`."""
        values = get_declared_values(self, LogArguments)
        if values.pop("no_validate"):
            values["validate"] = False
        if "reward_column" in values:
            values["reward"] = values.pop("reward_column")
        if bounds := self.action_bounds:
            if len(bounds) % 2:
                raise InputError(f"--action-bounds takes pairs LOW HIGH, not {len(bounds)} values.")
            values["action_bounds"] = bounds if len(bounds) == 2 else (bounds[::2], bounds[1::2])
        if counts := self.action_categories:
            values["action_categories"] = counts[0] if len(counts) == 1 else list(counts)
        return {name: value for name, value in values.items() if value != ()}


@dataclass(frozen=True, kw_only=True)
class ObservationArguments:
    hide: Names = ()
    """Observation features or groups to remove, such as velocity."""
    observe: Names = ()
    """Observation features or groups to keep beside the images."""
    pixels: bool = False
    """Observe images, which needs a latent model."""
    image_size: Count = None
    """The height and width of those images; by default 64. It implies --pixels."""

    @property
    def observation_options(self) -> dict[str, Any]:
        """The fields of `experiments.Options` that these arguments set."""
        if self.image_size is not None and self.image_size < 1:
            raise InputError(f"--image-size must be at least 1, not {self.image_size}.")
        pixels = self.image_size or self.pixels
        values = {"hide": self.hide, "observe": self.observe, "pixels": pixels}
        return {name: value for name, value in values.items() if value}


@dataclass(frozen=True, kw_only=True)
class GoalArguments:
    goal: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=V,V...|FILE|visited|env")] = ()
    """A goal in place of a reward: observation features or joints by name, a JSON or NPY file,
    visited[:NAME,NAME] for states from the run's episodes, or env for the environment's goal."""
    tolerance: Annotated[float | None, tyro.conf.arg(metavar="DISTANCE")] = None
    """The distance within which a goal is reached, in the goal's units."""
    goal_reward: Literal["dense", "indicator", "steps"] = "dense"
    """The per-step reward of the goal objective."""

    @property
    def goal_options(self) -> dict[str, Any]:
        """The fields of `experiments.Options` that these arguments set."""
        return get_declared_values(self, GoalArguments) | {"goal": " ".join(self.goal) or None}


@dataclass(frozen=True, kw_only=True)
class ControlCommand(Command, CommonArguments, PlannerArguments, ObservationArguments):
    """The arguments of the commands that control a task."""

    task: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="TASK")]
    """A dm_control task such as cartpole-swingup, gym:[MODULE:]ID, robot.xml or FILE.py:NAME."""
    episode_steps: Count = None
    """The time limit of an episode, in environment steps."""
    reward: CodeReference = None
    """A function of (state, action, next_state), or an objective, for the planner to maximize."""
    precision: Literal["auto", "float32", "bfloat16"] | None = None
    """The precision of a learned model's matrix products; by default auto."""
    compile: Literal["auto", "on", "off"] | None = None
    """The default, auto, compiles the planner only if the run is long enough to amortize it."""

    @property
    def options(self) -> dict[str, Any]:
        """The fields of `experiments.Options` that these arguments set."""
        values = self.observation_options | {"progress": True}
        for group in (PlannerArguments, CommonArguments, ControlCommand):
            values |= get_declared_values(self, group)
        del values["task"]
        if self.compile in ("on", "off"):
            values["compile"] = self.compile == "on"
        return values
