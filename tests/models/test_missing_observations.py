"""Episodes without a final observation, and inputs with long histories."""

import numpy as np
import pytest
import torch
from torch import nn

import mbrl
from mbrl.experiments import check
from mbrl.models import RSSM, Ensemble, FunctionModel, Trainable, ValueLatent
from mbrl.models.common.replay_buffer import ReplayBuffer
from mbrl.models.ensemble import regression_data
from mbrl.models.goals.distance import HindsightSampler

SPEC = mbrl.Spec(("x",), ("u",), (-1,), (1,))


def make_episodes():
    """Return episodes of x' = x + 1 + 0.1 u, whose third step ends with the only reward."""
    episodes = []
    for actions in np.random.default_rng(0).uniform(-1, 1, (30, 3, 1)):
        states = np.cumsum([[0], *(1 + 0.1 * actions[:2]), [0]], axis=0)
        episodes.append(mbrl.Episode(states, actions, [0, 0, 1], True, has_final_observation=False))
    return mbrl.Episodes(episodes, SPEC)


def predict_steps(model):
    """Return the trajectory of three zero actions from 0."""
    tuned = model.tuned(mbrl.InferenceOptions(torch.device("cpu")))
    noise = tuned.draw(3, torch.Generator().manual_seed(0))
    return tuned.rollout(tuned.start(torch.zeros(1, 1)), torch.zeros(3, 1, 1, 1), noise)


class DriftingPoint(nn.Module):
    def __init__(self):
        super().__init__()
        self.drift = nn.Parameter(torch.zeros(1))

    def forward(self, state, action):
        return state + self.drift + 0.1 * action


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: Ensemble(1, 1, members=2, hidden=(32,), noise=False),
        lambda: Ensemble(1, 1, members=2, hidden=(32,), noise=False, reward_head=True),
        lambda: Trainable(DriftingPoint(), SPEC, learning_rate=0.1),
        lambda: RSSM(1, 1, width=16, deterministic=16, length=3, learning_rate=0.02),
        lambda: ValueLatent(1, 1, width=16, length=3, learning_rate=0.02),
    ],
)
def test_last_transition_teaches_its_outcome_and_not_its_dynamics(make_model):
    model = make_model()
    model.fit(make_episodes(), steps=400 if isinstance(model, Ensemble) else 80)
    trajectory = predict_steps(model)
    assert trajectory.rewards.mean(1).flatten().tolist() == pytest.approx([0, 0, 1], abs=0.25)
    assert trajectory.terminations[:, 0].flatten().tolist() == [False, False, True]
    if not model.is_latent:
        states = trajectory.observations.mean(1).flatten().tolist()
        assert states == pytest.approx([0, 1, 2, 3], abs=0.2)


def test_sequences_and_hindsight_goals_leave_out_the_missing_observation():
    buffer = ReplayBuffer(make_episodes())
    batch = buffer.gather_sequences(*buffer.get_sequence_indices(np.array([0]), np.array([1]), 3))
    assert batch.is_valid[:, 0].tolist() == [True, False, False]
    assert batch.is_recorded[:, 0].tolist() == [True, True, False]
    sampler = HindsightSampler(buffer, torch.device("cpu"))
    assert sampler.remaining_counts.tolist() == [2, 1] * 30
    assert (sampler.next_states - sampler.states).min() > 0.8


def test_exact_model_has_no_prediction_error():
    model = FunctionModel(lambda state, action: state + 1 + 0.1 * action)
    result = check(model, data=make_episodes(), horizon=3)
    assert np.abs(result.trust.error).max() < 1e-5


def test_inputs_built_for_each_batch_give_the_same_fit(monkeypatch):
    rng = np.random.default_rng(0)
    episode = mbrl.Episode(rng.normal(size=(61, 2)).cumsum(0), rng.normal(size=(60, 1)))
    expected, actual = (Ensemble(2, 1, hidden=(8,), history=3, delay=1) for _ in range(2))
    expected.fit([episode], steps=3)
    monkeypatch.setattr(regression_data, "_MAX_STORED_ELEMENT_COUNT", 500)
    monkeypatch.delattr(regression_data.RegressionData, "features")
    actual.fit([episode], steps=3)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
