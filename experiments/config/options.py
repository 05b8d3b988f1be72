"""The options that all commands share."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from mbrl.inputs import read_device
from mbrl.model import Precision
from mbrl.objectives.base import Objective
from mbrl.planner import Planner
from mbrl.validation import require_count


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments that `train`, `explore`, `evaluate`, `check` and `study` share.

    None leaves the choice to the task or the model.

    Attributes:
        planner: a planner, a name with settings as in `icem:beta=2.5`, or `FILE.py:NAME`.
        horizon: the length of a plan, in decisions.
        budget: the maximum number of rollouts scored in one decision.
        action_repeat, episode_steps, hide, pixels, observe: as for `make_task`. A run directory
            supplies its own action repeat and observation.
        reward: what the planner maximizes in place of the model's predicted rewards.
        goal: the goal of each episode. Without a `reward`, the objective is a `Goal`.
        tolerance, goal_reward: the settings of that `Goal`.
        context: constant values that are passed to every `MPC.act`.
        weights: the run directory in which a user-defined model was fitted.
        seed, device, precision, compile: as for `MPC`.
        progress: whether to show progress on stderr.
    """

    planner: str | Planner | None = None
    horizon: int | None = None
    budget: int | None = None
    action_repeat: int | None = None
    episode_steps: int | None = None
    hide: Sequence[str] = ()
    pixels: bool | int = False
    observe: Sequence[str] = ()
    reward: str | Callable[..., Any] | Objective | None = None
    goal: Any = None
    tolerance: float | None = None
    goal_reward: Literal["dense", "indicator", "steps"] = "dense"
    context: Mapping[str, Any] | None = None
    weights: str | os.PathLike[str] | None = None
    seed: int = 0
    device: str = "cpu"
    precision: Precision = "auto"
    compile: bool | Literal["auto"] = "auto"
    progress: bool = False

    def __post_init__(self) -> None:
        require_count(0, seed=self.seed)

    @property
    def torch_device(self) -> torch.device:
        return read_device(self.device)

    @property
    def controller(self) -> dict[str, Any]:
        """The options that are arguments of `MPC`."""
        values = {name: getattr(self, name) for name in ("seed", "precision", "compile")}
        return values | {"device": str(self.device)}
