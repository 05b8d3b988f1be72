"""The calls that wrote the stored directories, and the outputs that are read from them.

`record.py` and `test_stored_directories.py` share this module. It uses only the documented API.
All paths are relative to the current working directory.
"""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import user_code
from user_code import PointEnv, SparsePointEnv

import mbrl
from mbrl.experiments import Schedule, explore, fit, study, train
from mbrl.models import RSSM, Ensemble, RecurrentModel, ValueLatent, ValueSettings

LOG_FILE = "point_log.npz"
DECISION_COUNT = 3
UPDATE_COUNT = 200
DISTANCES = ("quasimetric", "c-monte-carlo", "c-td", "c-goal-conditioned")
LATENT_SETTINGS = {"width": 8, "channels": (4,), "resolution": 8, "batch_size": 2, "length": 2}


@dataclass(frozen=True)
class StoredCall:
    """How one directory was written and how it is loaded."""

    function: Callable
    create_arguments: Callable
    """Returns the keyword arguments of `function` except `out`, with new model objects."""
    create_overrides: Callable = dict
    """Returns the user's code as keyword arguments of `mbrl.load`."""
    dependencies: tuple = ()
    """The stored files and directories that the call reads."""

    def run(self, output_directory, *, additional_episodes=0):
        arguments = self.create_arguments()
        if additional_episodes:
            arguments["steps"] += additional_episodes * arguments["episode_steps"]
        return self.function(**arguments, out=output_directory)


@dataclass(frozen=True)
class DecisionInputs:
    """The inputs of a run's recorded decisions."""

    seed: int = 0
    first_index: int = 0
    """The index of the first observation within the run's first episode."""
    goal: tuple | None = None


def create_ensemble(observation_dim=2, action_dim=2, **settings):
    return Ensemble(observation_dim, action_dim, members=2, hidden=(8,), particles=2, **settings)


def create_rounded_ensemble(**settings):
    """`fit` resumes only from bit-identical initial weights, whose last bits depend on the CPU."""
    ensemble = create_ensemble(**settings)
    with torch.no_grad():
        for parameter in ensemble.parameters():
            parameter.copy_((256 * parameter).round() / 256)
    return ensemble


def create_recurrent_model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return RecurrentModel(user_code.RecurrentNetwork(), initial_state=torch.zeros(4))


def create_train_arguments(**overrides):
    """With `fit_every` above `episode_steps`, a resumed episode uses only the stored weights."""
    return {
        "task": PointEnv(),
        "model": create_ensemble(),
        "steps": 16,
        "episode_steps": 8,
        "horizon": 3,
        "budget": 24,
        "precision": "float32",
        "value": ValueSettings(width=8, horizon=2, batch_size=8),
        "schedule": Schedule(random_decisions=8, fit_every=12, updates=20, value_updates=5),
    } | overrides


def create_pixel_arguments(model):
    """Enough updates that scores depend on the actions, so that candidates do not tie."""
    schedule = Schedule(random_decisions=2, fit_every=3, updates=100, value_updates=5)
    return create_train_arguments(
        model=model, pixels=True, steps=2, episode_steps=2, schedule=schedule
    )


def create_fit_arguments(**overrides):
    return {"logs": LOG_FILE, "updates": UPDATE_COUNT, "horizon": 3, "budget": 24} | overrides


def create_goal_arguments(distance):
    return create_fit_arguments(model=create_rounded_ensemble(), goals=True, distance=distance)


def create_study_arguments(**overrides):
    arguments = {"horizons": [2], "seeds": 1, "budget": 24, "workers": 0, "precision": "float32"}
    return arguments | overrides


TRAINING_CALLS = {
    **{
        f"explore-{bonus}": StoredCall(explore, partial(create_train_arguments, bonus=bonus))
        for bonus in ("disagreement", "novelty", "random")
    },
    "train-default": StoredCall(
        train, lambda: {"task": "cartpole-swingup", "steps": 64, "episode_steps": 64}
    ),
    "train-novelty": StoredCall(train, partial(create_train_arguments, bonus="novelty")),
    "train-sparse": StoredCall(
        train,
        lambda: create_train_arguments(
            task=SparsePointEnv(), model=create_ensemble(reward_head=True)
        ),
    ),
    "train-user-reward": StoredCall(
        train,
        partial(create_train_arguments, reward=user_code.compute_reward),
        lambda: {"objective": mbrl.Reward(user_code.compute_reward)},
    ),
    "train-hidden-velocity": StoredCall(
        train,
        lambda: create_train_arguments(
            task="cartpole-swingup",
            model=create_ensemble(3, 1, history=1),
            hide=["velocity"],
            action_repeat=4,
            steps=64,
            episode_steps=32,
        ),
    ),
    "pixels-rssm": StoredCall(
        train,
        lambda: create_pixel_arguments(
            RSSM((64, 64, 3), 2, deterministic=8, stochastic=2, **LATENT_SETTINGS)
        ),
    ),
    "pixels-value-latent": StoredCall(
        train,
        lambda: create_pixel_arguments(ValueLatent((64, 64, 3), 2, code=8, **LATENT_SETTINGS)),
    ),
    "user-module": StoredCall(
        train,
        partial(create_train_arguments, model=user_code.ResidualNetwork),
        lambda: {"model": user_code.ResidualNetwork(2, 2)},
    ),
    "user-fit-method": StoredCall(
        train,
        partial(create_train_arguments, model=user_code.LeastSquaresModel),
        lambda: {"model": user_code.LeastSquaresModel(2, 2)},
    ),
    "user-recurrent": StoredCall(
        train,
        lambda: create_train_arguments(model=create_recurrent_model()),
        lambda: {"model": create_recurrent_model()},
    ),
    "user-planner": StoredCall(
        train,
        partial(create_train_arguments, planner=user_code.HillClimbing()),
        lambda: {"planner": user_code.HillClimbing(horizon=3, population=8)},
    ),
}

FIT_CALLS = {
    # The keywords `delay`, `history` and `prior` of `fit` would each store an ensemble of 0.7 MB.
    "fit-delay-history": StoredCall(
        fit,
        lambda: create_fit_arguments(model=create_rounded_ensemble(delay=1, history=1)),
        dependencies=(LOG_FILE,),
    ),
    "fit-prior": StoredCall(
        fit,
        lambda: create_fit_arguments(
            model=create_rounded_ensemble(prior=user_code.predict_next_state)
        ),
        lambda: {"model": create_ensemble(prior=user_code.predict_next_state)},
        dependencies=(LOG_FILE,),
    ),
    **{
        f"fit-goals-{distance}": StoredCall(
            fit, partial(create_goal_arguments, distance), dependencies=(LOG_FILE,)
        )
        for distance in DISTANCES
    },
}

STUDY_CALLS = {
    "study-explain": StoredCall(
        study,
        lambda: create_study_arguments(
            task="cartpole-swingup",
            models=["simulator", "train-default"],
            episode_steps=32,
            explain=True,
            reference=48,
        ),
        dependencies=("train-default",),
    ),
    "study-goal": StoredCall(
        study,
        lambda: create_study_arguments(
            task=PointEnv(),
            models={"learned": "explore-random", "function": user_code.predict_next_state},
            episode_steps=6,
            goal=[0.5, 0.4],
            tolerance=0.15,
        ),
        dependencies=("explore-random",),
    ),
}

RUN_CALLS = TRAINING_CALLS | FIT_CALLS
# The calls that wrote these directories were not recorded. `predictions.json` has their outputs.
PREDICTION_RUNS = ("ensemble", "rssm", "value-latent")

# Each seed keeps the candidates' scores apart at the planner's elite cutoff, so that rounding does
# not change their ranks. With the goals of `fit-goals-*`, the learned distance affects the score.
DECISION_INPUTS = dict.fromkeys((*PREDICTION_RUNS, *RUN_CALLS), DecisionInputs()) | {
    "ensemble": DecisionInputs(seed=38),
    "rssm": DecisionInputs(seed=156),
    "value-latent": DecisionInputs(seed=53),
    "explore-disagreement": DecisionInputs(goal=(0.6, 0.5)),
    "explore-novelty": DecisionInputs(goal=(0.6, 0.5)),
    "explore-random": DecisionInputs(goal=(0.6, 0.5)),
    "train-novelty": DecisionInputs(seed=2),
    "pixels-rssm": DecisionInputs(seed=60),
    "pixels-value-latent": DecisionInputs(seed=26),
    "user-module": DecisionInputs(seed=12),
    "user-fit-method": DecisionInputs(seed=1),
    "user-planner": DecisionInputs(seed=1),
    "fit-goals-quasimetric": DecisionInputs(first_index=48, goal=(1.43, 0.54)),
    "fit-goals-c-monte-carlo": DecisionInputs(first_index=16, goal=(0.26, 0.64)),
    "fit-goals-c-td": DecisionInputs(first_index=16, goal=(0.26, 0.64)),
    "fit-goals-c-goal-conditioned": DecisionInputs(first_index=16, goal=(0.26, 0.64)),
}


def load_controller(name, **overrides):
    user_objects = RUN_CALLS[name].create_overrides() if name in RUN_CALLS else {}
    return mbrl.load(name, precision="float32", **user_objects, **overrides)


def load_observations(name):
    """The stored observations or frames that are the inputs of the recorded decisions."""
    first_index = DECISION_INPUTS[name].first_index
    return mbrl.Episodes.load(name)[0].observations[first_index : first_index + DECISION_COUNT]


def compute_decisions(name):
    controller, decisions = load_controller(name, seed=DECISION_INPUTS[name].seed), []
    goal = DECISION_INPUTS[name].goal
    for observation in load_observations(name):
        outputs = {"action": controller.act(observation, goal=goal)}
        plan = controller.last_plan
        outputs |= {"states": plan.states, "score": plan.score}
        if goal is not None:
            outputs["subgoal"] = controller.last_aim.subgoal
        decisions.append({key: array.tolist() for key, array in outputs.items()})
    return decisions


def fit_stored_model(name):
    """Make so few updates that the resulting error depends on the stored weights."""
    # A directory holds no code, so a model with a prior is loaded before it is passed to `fit`.
    model = load_controller(name).model if FIT_CALLS[name].create_overrides() else name
    return fit(LOG_FILE, model=model, updates=5)


def summarize_episodes(episodes):
    summary = {"episode_count": len(episodes), "transition_count": episodes.transitions}
    for field in ("observations", "actions", "rewards"):
        arrays = [getattr(episode, field) for episode in episodes]
        if all(array is not None for array in arrays):
            summary[f"{field}_sum"] = float(np.concatenate(arrays).sum(dtype=np.float64))
    return summary


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_study_returns(name):
    """The return of each cell of a study, baselines included."""
    columns = ("role", "model", "planner", "horizon", "seed")
    return {
        ",".join(row[column] for column in columns): float(row["return"])
        for table in ("results.csv", "baselines.csv")
        for row in read_rows(Path(name, table))
    }
