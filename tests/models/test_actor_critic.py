"""`ActorCritic` on problems whose optimal policy and values are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from fixtures.systems import integrate_action, make_random_episodes

import mbrl
from mbrl.models import ActorCritic, FunctionModel, Novelty, RecurrentModel
from mbrl.models.actor_critic.imagination import compute_step_rewards, has_gradients
from mbrl.models.actor_critic.returns import compute_lambda_returns
from mbrl.models.common.filtering import filter_episodes

LINE = mbrl.Spec(("x",), ("u",), (-2.0,), (2.0,))
CPU = torch.device("cpu")


def make_line_episodes(low, high, reward=None):
    """Return short episodes whose states cover [low, high]."""
    starts = np.linspace(low, high, 60)[:, None]
    return make_random_episodes(lambda x, u, _: x + 0.01 * u, starts, 2, reward=reward, spec=LINE)


def build_function_model(dynamics, spec=LINE, **options):
    model = FunctionModel(dynamics, **options)
    model.adopt(spec)
    return model


@pytest.mark.parametrize(("td_lambda", "expected"), [(0, [6, 12]), (1, [7, 12]), (0.5, [6.5, 12])])
def test_lambda_returns_match_literal_values(td_lambda, expected):
    rewards, values = torch.tensor([[1.0], [2.0]]), torch.tensor([[10.0], [20.0]])
    returns = compute_lambda_returns(rewards, values, torch.full((2, 1), 0.5), td_lambda)
    assert returns.flatten().tolist() == expected


def test_value_and_policy_approach_riccati_solution():
    reward = mbrl.Reward(lambda state, action, _: -(state[:, 0] ** 2) - action[:, 0] ** 2)
    model = build_function_model(lambda state, action: state + 0.5 * action)
    learner = ActorCritic(model, discount=0.8, entropy=0, width=32, horizon=3)
    learner.fit(model, make_line_episodes(-1.5, 1.5), steps=400, reward=reward)
    cost_to_go = 1.0
    for _ in range(100):
        gain = 0.8 * cost_to_go * 0.5 / (1 + 0.8 * cost_to_go * 0.25)
        cost_to_go = 1 + gain**2 + 0.8 * cost_to_go * (1 - 0.5 * gain) ** 2
    states = torch.tensor([[-0.8], [-0.4], [0.5], [0.8]])
    with torch.no_grad():
        assert learner.policy(states, 0 * states) == pytest.approx(-gain * states, abs=0.1)
        assert learner.value(states) == pytest.approx(-cost_to_go * states[:, 0] ** 2, abs=0.15)


@pytest.mark.parametrize(("reward", "expected_value"), [(1.0, 2.0), (-1.0, -1.5)])
def test_value_excludes_rewards_after_termination(reward, expected_value):
    class TerminatingModel(mbrl.Model):
        spec, provides = LINE, frozenset({"rewards", "terminations"})

        def step(self, state, action, noise):
            next_state = (0 * state + action).clamp(-1, 1)
            return mbrl.Step(next_state, next_state, reward + 0 * next_state[:, 0], state[:, 0] > 0)

    model = TerminatingModel()
    learner = ActorCritic(model, discount=0.5, width=32, horizon=2)
    learner.fit(model, make_line_episodes(-1, 1, lambda x: reward + 0 * x[:, 0]), steps=250)
    with torch.no_grad():
        negative_value, positive_value = learner.value(torch.tensor([[-0.7], [0.7]])).tolist()
    # A positive state terminates after one reward. From a negative one, the best policy stays
    # forever if the reward is positive, and otherwise terminates after two steps.
    assert positive_value == pytest.approx(reward, abs=0.15)
    assert negative_value == pytest.approx(expected_value, abs=0.2)


class ChainModel(mbrl.Model):
    """A chain of states 0 to 4. It terminates with a reward of 0.6 on the left, 1 on the right.

    A second action variable costs 0.2 unless it equals the state modulo 3. The argmax of the
    actions blocks all gradients.
    """

    spec = LINE.with_discrete_actions([2, 3])
    provides = frozenset({"rewards", "terminations"})

    def step(self, state, action, noise):
        assert self.spec.action_categories.is_one_hot(action.numpy())
        next_state = state + 2 * action[:, :2].argmax(1, keepdim=True) - 1
        is_left, is_right = next_state[:, 0] < 0, next_state[:, 0] > 4
        reward = 0.6 * is_left + is_right - 0.2 * (action[:, 2:].argmax(1) != state[:, 0] % 3)
        return mbrl.Step(next_state, next_state, reward, is_left | is_right)


def test_discrete_policy_and_values_match_chain_solution():
    model, states = ChainModel(), torch.arange(5.0)[:, None]
    episode = mbrl.Episode(np.c_[0:6], np.ones((5, 2), int), [-0.2, 0, -0.2, -0.2, 1], True)
    assert has_gradients(model, None, CPU)
    learner = ActorCritic(
        model, discount=0.8, entropy=0.01, noise=0, width=32, horizon=2, batch_size=40
    )
    learner.fit(model, mbrl.Episodes([episode], model.spec), steps=500)
    with torch.no_grad():
        actions = learner.policy(states, torch.zeros(5, 5))
        values = learner.value(states)
    expected_actions = [[0, 0], [1, 1], [1, 2], [1, 0], [1, 1]]
    assert model.spec.action_categories.decode(actions).tolist() == expected_actions
    assert values.tolist() == pytest.approx([0.6, 0.8**3, 0.8**2, 0.8, 1], abs=0.05)


@pytest.mark.parametrize("action_count", [3, 12])
def test_discrete_policy_with_entropy_approaches_boltzmann_distribution(action_count):
    rewards = torch.linspace(0, 1, action_count)
    spec = LINE.with_discrete_actions(action_count)
    model = build_function_model(lambda state, action: state, spec, numpy=True)
    reward = mbrl.Reward(lambda state, action, _: action @ rewards)
    episode = mbrl.Episode(np.zeros((action_count + 1, 1)), np.arange(action_count))
    learner = ActorCritic(model, entropy=0.5, width=16, horizon=1, batch_size=8, learning_rate=0.01)
    learner.fit(model, mbrl.Episodes([episode], spec), steps=100, reward=reward)
    noise = torch.randn(5000, action_count, generator=torch.Generator().manual_seed(0))
    frequencies = learner.policy(torch.zeros(5000, 1), noise).mean(0)
    assert frequencies == pytest.approx((rewards / 0.5).softmax(0), abs=0.03)


def test_discrete_value_includes_random_actions():
    spec = LINE.with_discrete_actions(2)
    model = build_function_model(lambda state, action: state, spec)
    episodes = mbrl.Episodes([mbrl.Episode(np.zeros((3, 1)), np.arange(2))], spec)
    learner = ActorCritic(model, discount=0, noise=1, width=16, horizon=1, learning_rate=0.01)
    learner.fit(model, episodes, steps=120, reward=mbrl.Reward(lambda s, a, n: a[:, 1]))
    # 40% of the actions are random, and half of those have no reward.
    assert learner.value(torch.zeros(1, 1)).item() == pytest.approx(0.8, abs=0.03)


class BrightnessModel(mbrl.Model):
    """A latent model of an image and a vector, whose reward is the action times the brightness."""

    spec = replace(LINE, images=(("camera", (4, 4, 3)),))
    provides = frozenset({"rewards"})

    def embed(self, observation):
        brightness = observation["camera"].float().mean((1, 2, 3)) / 255 - 0.5
        return torch.cat([brightness[:, None], observation["vector"]], dim=1)

    def step(self, state, action, noise):
        next_state = torch.cat([state[:, :1], action], dim=1)
        return mbrl.Step(next_state, next_state, state[:, 0] * action[:, 0])


class DecodingBrightnessModel(BrightnessModel):
    decodes = True

    def start(self, observation):
        return self.embed(observation)

    def decode(self, predicted):
        return predicted[..., 1:]


def make_brightness_episodes():
    images = np.broadcast_to(np.linspace(0, 255, 21)[:, None, None, None], (21, 4, 4, 3))
    observations = {"camera": images.astype(np.uint8), "vector": np.cos(np.c_[0:21])}
    episode = mbrl.Episode(observations, np.zeros((20, 1)), np.linspace(-1, 1, 20))
    return mbrl.Episodes([episode], BrightnessModel.spec)


def test_policy_learns_in_latent_model_of_image_and_vector():
    model, episodes = BrightnessModel(), make_brightness_episodes()
    assert has_gradients(model, None, CPU)
    bonus = Novelty(model.spec, 0.01)
    bonus.bind_model(model)
    bonus.fit(episodes, compute_step_rewards(episodes, None, CPU), seed=0)
    learner = ActorCritic(model, entropy=0, width=16, horizon=1, learning_rate=0.01)
    learner.fit(model, episodes, steps=60, bonus=bonus)
    actions = learner.policy(torch.tensor([[-0.4, 0], [0.4, 0]]), torch.zeros(2, 1))
    assert actions.flatten().tolist() == pytest.approx([-2, 2], abs=0.3)
    with pytest.raises(mbrl.InputError, match="does not predict them"):
        learner.fit(model, episodes, reward=mbrl.Reward(lambda s, a, n: n[:, 0]))


def test_reward_function_receives_decoded_vector_beside_images():
    model, reward = DecodingBrightnessModel(), mbrl.Reward(lambda s, a, n: -n.squeeze(1))
    assert has_gradients(model, reward.fn, CPU)
    learner = ActorCritic(model, entropy=0, width=16, horizon=1, learning_rate=0.01)
    learner.fit(model, make_brightness_episodes(), steps=30, reward=reward)
    assert learner.policy(torch.zeros(1, 2), torch.zeros(1, 1)) < -0.9
    assert learner.is_trained_for(reward)


def test_reward_that_reads_context_is_rejected():
    model, episodes = build_function_model(integrate_action), make_line_episodes(-1, 1)
    reward = mbrl.Reward(lambda s, a, n, context: n[:, 0] * context["sign"])
    learner = ActorCritic(model, width=8)
    with pytest.raises(mbrl.InputError, match="Training has no context"):
        has_gradients(model, reward.fn, CPU)
    with pytest.raises(mbrl.InputError, match="Training has no context"):
        learner.fit(model, episodes, reward=reward)
    learner.fit(model, episodes, steps=1, reward=mbrl.Reward(lambda s, a, n: n[:, 0]))
    assert not learner.is_trained_for(reward)


def test_start_states_use_only_their_own_episode():
    model = RecurrentModel(lambda x, u, total: (x, total + u), torch.zeros(1))
    episodes = [mbrl.Episode(np.zeros((len(u) + 1, 1)), np.c_[u]) for u in ([1, 2], [10, 20, 30])]
    _, totals = filter_episodes(model, mbrl.Episodes(episodes), CPU)
    assert totals.flatten().tolist() == [0, 1, 0, 10, 30]


def test_fit_reports_non_finite_gradients():
    model = build_function_model(integrate_action)
    reward = mbrl.Reward(lambda s, a, n: n[:, 0].sqrt().where(n[:, 0] > 0, 0.0))
    with pytest.raises(mbrl.InputError, match="NaN or infinite"):
        ActorCritic(model, width=8).fit(model, make_line_episodes(-1, 1), steps=4, reward=reward)
