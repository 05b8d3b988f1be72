"""Calls that no peer offers, each with a baseline: the computation that it cannot avoid."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

Call = Callable[[], Any]
STATES, ACTIONS, PLANS, HORIZON = 11, 3, 211, 23
_GAINS = torch.linspace(-0.1, 0.1, (STATES + ACTIONS) * STATES).view(-1, STATES)
_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


def predict_state(state: Tensor, action: Tensor) -> Tensor:
    return state + (torch.cat([state, action], dim=1) @ _GAINS).tanh()


def compute_reward(state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
    return -next_state.square().sum(1)


class GruDynamics(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = torch.nn.GRUCell(STATES + ACTIONS, 96), torch.nn.Linear(96, STATES)

    def forward(self, state: Tensor, action: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.cell(torch.cat([state, action], dim=1), hidden)
        return state + self.head(hidden), hidden


def make_decision_call(
    model: str = "function",
    planner: str = "CEM",
    objective: str = "reward",
    population: int = PLANS,
    horizon: int = HORIZON,
    envs: int = 1,
    *,
    bare: bool = False,
) -> Call:
    """Return one decision or, if `bare`, only the model steps and rewards of the same rows."""
    import mbrl
    from mbrl import models, planners

    reward_term, gru = mbrl.Reward(compute_reward), GruDynamics()
    dynamics_model = {
        "function": lambda: models.FunctionModel(predict_state),
        "recurrent": lambda: models.RecurrentModel(gru, torch.zeros(96)),
        "ensemble": lambda: models.Ensemble(STATES, ACTIONS, hidden=(96, 96), particles=5),
        "rssm": lambda: models.RSSM(STATES, ACTIONS),
        "value-latent": lambda: models.ValueLatent(STATES, ACTIONS),
    }[model]()
    objective_term = {
        "reward": mbrl.Reward() if model in ("rssm", "value-latent") else reward_term,
        "goal": mbrl.Goal(),
        "tracking": mbrl.Track(np.ones((50, STATES))),
        "constraint": reward_term + mbrl.Constraint(lambda s, a, n: n[:, 0] - 99),
        "terminal, discount": (reward_term + mbrl.Terminal(lambda s: s[:, 0])).discounted(0.9),
        "smoothness, risk": (reward_term - mbrl.ActionChange()).cvar(0.2),
    }[objective]
    planner_instance = getattr(planners, planner)(population=population, horizon=horizon)
    states = np.zeros((envs, STATES))
    if not bare:
        mpc = mbrl.MPC(
            dynamics_model,
            planner_instance,
            objective_term,
            action_bounds=(-np.ones(ACTIONS), 1),
            compile=False,
        )
        return lambda: mpc.act(states, states + 1 if objective == "goal" else None)

    def roll_out(plans: int) -> None:
        actions = torch.zeros(
            horizon, envs * plans, ACTIONS, requires_grad=planner_instance.gradients
        )
        path, hidden = [torch.zeros(envs * plans, STATES)], torch.zeros(envs * plans, 96)
        for action in actions:
            if model == "recurrent":
                state, hidden = gru(path[-1], action, hidden)
            path.append(state if model == "recurrent" else predict_state(path[-1], action))
        rows = torch.cat(path[1:])
        total = compute_reward(rows, actions, rows).sum()
        if planner_instance.gradients:
            total.backward()

    def roll_out_iterations() -> None:
        with torch.inference_mode(not planner_instance.gradients):
            for plans in planner_instance.populations:
                roll_out(plans)

    return roll_out_iterations


def make_product_call(model: str) -> Call:
    """Return one matrix product with the FLOPs of `make_decision_call(model)`."""
    from torch.utils.flop_counter import FlopCounterMode

    decide = make_decision_call(model)
    with FlopCounterMode(display=False) as counter:
        decide()
    rows, square = torch.randn(counter.get_total_flops() // 2**19, 512), torch.randn(512, 512)
    return lambda: rows @ square


def make_loading_call(rows: int, suffix: str, *, bare: bool = False) -> Call:
    """Return the loading of a log or, if `bare`, polars reading it without validation."""
    import log_loading
    import polars as pl

    import mbrl

    log_loading.write_log(stem := Path(_TEMPORARY_DIRECTORY.name) / str(rows), rows, 997)
    path, names = stem.with_suffix(suffix), (log_loading.OBSERVATIONS, log_loading.ACTIONS)
    if bare:
        return lambda: getattr(pl, f"read_{suffix[1:]}")(path).to_numpy()
    return lambda: mbrl.Episodes.load(path, observations=names[0], actions=names[1])


def make_study_call(*, bare: bool = False) -> Call:
    """Return a study in this process or, if `bare`, only its episodes."""
    from mbrl.experiments import evaluate, study

    torch.set_num_threads(1)
    task, horizons, options = "cartpole-swingup", (3, 7), {"budget": 61, "episode_steps": 500}
    if bare:
        return lambda: [
            evaluate(task, "simulator", episodes=3, planner="cem", horizon=horizon, **options)
            for horizon in horizons
        ]
    return lambda: study(task, "simulator", "cem", horizons, 3, workers=0, **options)


def make_command_call(*arguments: str) -> Call:
    """Return a call that runs a program of this virtual environment to its end."""
    command_line = [str(Path(sys.executable).with_name(arguments[0])), *arguments[1:]]
    return lambda: subprocess.run(command_line, check=True, capture_output=True)
