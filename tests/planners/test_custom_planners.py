"""Planners that define their own state, and tree search through `Scorer.expand_nodes`."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from fixtures.systems import SWING, compute_distance_reward, make_controller, make_swing_episodes

import mbrl
from mbrl import battery
from mbrl.models import RSSM, Ensemble, FunctionModel, RecurrentModel


class Chain(NamedTuple):
    best: torch.Tensor  # [E, H, A]
    best_score: torch.Tensor  # [E]
    step_size: torch.Tensor  # [E]


@dataclass(frozen=True, kw_only=True)
class AdaptiveSearch(mbrl.Planner):
    """Perturbs the best plan. The step size grows after a success and shrinks after a failure."""

    def start(self, envs, action_dim, device):
        ones = torch.ones(envs, device=device)
        plan = torch.zeros(envs, self.horizon, action_dim, device=device)
        return Chain(plan, -math.inf * ones, self.spread * ones)

    def improve(self, search, score, noise, iteration):
        steps = search.step_size[:, None, None, None] * noise
        plans = (search.best[:, None] + steps).clamp(-1, 1)
        top_score, index = score(plans).max(dim=1)
        top_plan = plans.take_along_dim(index[:, None, None, None], dim=1)[:, 0]
        improved = top_score > search.best_score
        return Chain(
            top_plan.where(improved[:, None, None], search.best),
            top_score.maximum(search.best_score),
            search.step_size * torch.where(improved, 1.2, 0.5),
        )

    def carry(self, search, fresh):
        return fresh._replace(best=torch.cat([search.best[:, 1:], search.best[:, -1:]], dim=1))


@dataclass(frozen=True, kw_only=True)
class BeamSearch(mbrl.Planner):
    """Expands every discrete action, or sampled continuous ones, from the `width` best nodes."""

    width: int = 4
    iterations: int = 1

    def start(self, envs, action_dim, device):
        plan = torch.zeros(envs, self.horizon, action_dim, device=device)
        return {"plan": plan, "score": plan.new_full((envs,), -math.inf)}

    def improve(self, search, score, noise, iteration):
        environment_count, _, _, action_dim = noise.shape
        rows = torch.arange(environment_count)[:, None]
        nodes, returns = score.get_root(), noise.new_zeros(environment_count, 1)
        plans = noise.new_zeros(environment_count, 1, 0, action_dim)
        for depth in range(self.horizon):
            choices = noise[:, :, depth].clamp(-1, 1)
            if score.action_categories:
                choices = (2 * torch.eye(action_dim) - 1).expand(environment_count, -1, -1)
            parents = torch.arange(returns.shape[1]).repeat_interleave(choices.shape[1])
            actions = choices.repeat(1, returns.shape[1], 1)
            step = score.expand_nodes(
                nodes.select_nodes(parents.expand(environment_count, -1)), actions
            )
            returns = returns[:, parents] + step.reward
            plans = torch.cat([plans[:, parents], actions[:, :, None]], dim=2)
            scores, beam = (returns + step.value).topk(min(self.width, len(parents)), dim=1)
            nodes, returns, plans = (
                step.nodes.select_nodes(beam),
                returns[rows, beam],
                plans[rows, beam],
            )
        return {"plan": plans[:, 0], "score": scores[:, 0]}

    def get_best(self, search):
        return search["plan"], search["score"]


@dataclass(frozen=True, kw_only=True)
class InspectingPlanner(mbrl.Planner):
    """Passes its `Scorer` and candidates to `inspect`."""

    inspect: object
    iterations: int = 1

    def improve(self, search, score, noise, iteration):
        plans = noise.clamp(-1, 1)
        self.inspect(score, plans)
        return search.remember(plans, score(plans))


def expand_plans(score, plans):
    nodes = score.get_root().select_nodes(torch.zeros(plans.shape[:2], dtype=torch.long))
    expansions = []
    for actions in plans.unbind(2):
        expansions.append(score.expand_nodes(nodes, actions))
        nodes = expansions[-1].nodes
    return expansions


@pytest.mark.parametrize("planner", [AdaptiveSearch(), BeamSearch()])
def test_planner_with_own_state_passes_battery(planner):
    battery.check_planner(planner)


def test_masked_reset_restores_own_state():
    @dataclass(frozen=True, kw_only=True)
    class CountingPlanner(mbrl.Planner):
        def start(self, envs, action_dim, device):
            return {"counters": (torch.zeros(envs),)}

        def improve(self, search, score, noise, iteration):
            return {"counters": (search["counters"][0] + 1,)}

        def get_best(self, search):
            (count,) = search["counters"]
            return count[:, None, None] / 8, count

        def carry(self, search, fresh):
            return search

    mpc = make_controller(CountingPlanner(horizon=1, iterations=2), policy=lambda x, noise: x)
    assert mpc.act([[0.0], [0.0]]).tolist() == [[0.25], [0.25]]
    mpc.reset([True, False])
    assert mpc.act([[0.0], [0.0]]).tolist() == [[0.25], [0.5]]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"mean": torch.zeros(3, 1)}, r"shape \[1, ...\].* is \[3, 1\]"),
        ((torch.zeros(1), 0.5), "is float"),
        ({"mean": torch.zeros(1)}, "must implement get_best"),
    ],
)
def test_invalid_planner_state_raises(state, message):
    class InvalidPlanner(mbrl.Planner):
        def start(self, envs, action_dim, device):
            return state

        def improve(self, search, score, noise, iteration):
            return search

    with pytest.raises(mbrl.InputError, match=message):
        make_controller(InvalidPlanner()).act([0.0])


def test_beam_search_finds_enumerated_optimum():
    rng = np.random.default_rng(0)
    successors, rewards = rng.integers(6, size=(6, 3)), rng.normal(size=(6, 3))
    values, horizon, discount = 3 * rng.normal(size=6), 4, 0.8

    def read_table(table, state, action):
        return (torch.tensor(table)[state[:, 0].long()] * action).sum(1).float()

    def compute_return(state, plan):
        total = 0.0
        for time, action in enumerate(plan):
            total += discount**time * rewards[state, action]
            if (state := successors[state, action]) == 5:
                return total
        return total + discount**horizon * values[state]

    objective = mbrl.Reward(lambda x, u, y: read_table(rewards, x, u))
    objective += mbrl.Terminal(lambda x: torch.tensor(values)[x[:, 0].long()])
    mpc = mbrl.MPC(
        FunctionModel(lambda x, u: read_table(successors, x, u)[:, None]),
        BeamSearch(horizon=horizon, width=27),
        objective.discounted(discount).until(lambda x: x[:, 0] == 5),
        action_categories=3,
    )
    actions = mpc.act(np.arange(5.0)[:, None])
    plans = list(itertools.product(range(3), repeat=horizon))
    returns = np.array([[compute_return(state, plan) for plan in plans] for state in range(5)])
    assert actions.tolist() == [plans[index][0] for index in returns.argmax(1)]
    assert mpc.last_plan.score.numpy() == pytest.approx(returns.max(1), abs=1e-5)


class TerminatingModel(mbrl.Model):
    provides, particles, noise_dim = frozenset({"rewards", "terminations"}), 3, 1

    def step(self, state, action, noise):
        state = state + action + 0.3 * noise
        return mbrl.Step(state, state, state[:, 1], state[:, 0] > 0.8)


class SharedCacheModel(mbrl.Model):
    """Its cache [E, 2] is not repeated for the rows of a rollout."""

    particles = 2

    def start(self, observation):
        return observation, 2 * observation

    def branch_state(self, state, particle_count, candidate_count):
        return super().branch_state(state[0], particle_count, candidate_count), state[1]

    def features(self, state):
        return state[0]

    def step(self, state, action, noise):
        rows, cache = state
        position = (rows.view(2, len(cache), -1, 2) + cache[:, None]).view(-1, 2) + action
        return mbrl.Step((position, cache), position)


def fit_ensemble():
    model = Ensemble.for_system(SWING, members=2, particles=2, hidden=(8,), history=1, noise=False)
    model.fit(make_swing_episodes(), steps=1)
    return model


REWARD = mbrl.Reward(compute_distance_reward)
VALUE = mbrl.Value(lambda features: features.sum(1))
PROBLEM_FACTORIES = {
    "noise and termination": lambda: (TerminatingModel(), (mbrl.Reward() + VALUE).discounted(0.9)),
    "goal with termination": lambda: (TerminatingModel(), mbrl.Goal()),
    "time and previous action": lambda: (
        RecurrentModel(lambda x, u, hidden: (x + hidden, hidden + u), torch.zeros(1)),
        mbrl.Track(np.arange(8.0)[:, None], [0]) - mbrl.ActionChange().discounted(0.5),
    ),
    "context": lambda: (
        FunctionModel(lambda x, u, context: x + u * context["gain"][:, None]),
        mbrl.Reward(lambda x, u, y, context: y[:, 0] * context["gain"]) + VALUE,
    ),
    "constraint": lambda: (
        FunctionModel(lambda x, u: x + u),
        REWARD + VALUE + mbrl.Constraint(lambda x, u, y: y[:, 0] - 1),
    ),
    "shared cache": lambda: (SharedCacheModel(), REWARD + VALUE),
    "ensemble": lambda: (fit_ensemble(), mbrl.Reward() + REWARD + VALUE),
    "latent": lambda: (RSSM(2, 1, deterministic=4, stochastic=2, particles=2), REWARD + VALUE),
}


@pytest.mark.filterwarnings("ignore:No plan meets")
@pytest.mark.parametrize("name", PROBLEM_FACTORIES)
def test_expansions_sum_to_plan_scores(name):
    model, objective = PROBLEM_FACTORIES[name]()
    comparisons = []

    def compare_scores(score, plans):
        expansions = expand_plans(score, plans)
        total = sum(expansion.reward for expansion in expansions) + expansions[-1].value
        comparisons.append((total, score(plans)))

    planner = InspectingPlanner(horizon=3, population=5, inspect=compare_scores)
    mpc = mbrl.MPC(model, planner, objective, action_bounds=(-1, 2), precision="float32")
    goal = [[3.0, 1.0], [-1.0, 0.0]] if "goal" in objective.needs else None
    for _ in range(2):
        mpc.act([[0.1, 0.2], [-0.5, 0.4]], goal, context={"gain": [2.0, -1.0]})
    for actual, expected in comparisons:
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_expansion_reports_reward_value_termination_and_policy():
    results = []

    def expand_fixed_plans(score, _):
        expansions = expand_plans(score, torch.tensor([[[[1.0], [1.0]], [[-0.5], [0.0]]]]))
        results.extend(
            [*expansions, score.sample_policy(expansions[0].nodes, torch.zeros(1, 2, 1))]
        )

    objective = mbrl.Reward(lambda x, u, y: y[:, 0]) + mbrl.Terminal(lambda x: 10 * x[:, 0])
    objective = objective.discounted(0.5).until(lambda x: x[:, 0] > 1)
    planner = InspectingPlanner(horizon=2, inspect=expand_fixed_plans)
    mpc = make_controller(planner, reward=objective, bounds=(-2, 2), policy=lambda x, noise: -x)
    mpc.act([0.0])
    first, second, policy_actions = results
    assert (first.reward.tolist(), first.value.tolist()) == ([[2, -1]], [[0, -5]])
    assert (second.reward.tolist(), second.value.tolist()) == ([[0, -0.5]], [[0, -2.5]])
    assert first.terminated.tolist() == second.terminated.tolist() == [[True, False]]
    assert second.nodes.depth.tolist() == [[2, 2]]
    assert policy_actions.tolist() == [[[-1], [0.5]]]


def test_beam_search_satisfies_constraint():
    objective = REWARD + mbrl.Constraint(lambda x, u, y: y[:, 0] - 0.5)
    mpc = make_controller(BeamSearch(horizon=2), reward=objective)
    assert 0.4 < mpc.act([0.0]).item() <= 0.5
    assert mpc.last_plan.feasible


def test_tree_search_rejects_model_without_step():
    class RolloutModel(mbrl.Model):
        def rollout(self, state, actions, noise):
            raise AssertionError

    with pytest.raises(mbrl.InputError, match="implements `step`"):
        mbrl.MPC(RolloutModel(), BeamSearch(), REWARD, action_bounds=(-1, 1)).act([0.0])


def test_tree_search_traces_to_one_graph():
    planner, objective = BeamSearch(horizon=2), (REWARD + VALUE).discounted(0.9)
    mpc = make_controller(
        planner, lambda x, u: x + u[:, :1] - u[:, 1:], objective, None, action_categories=2
    )
    executor = mpc._executor
    executor.run_iteration.fn = torch.compile(
        executor.run_iteration.fn, backend="eager", fullgraph=True
    )
    assert mpc.act([[-3.0], [5.0]]).tolist() == [0, 1]
