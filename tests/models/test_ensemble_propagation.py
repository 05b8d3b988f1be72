"""An ensemble's rollouts: trajectory sampling and the packed network."""

import pytest
import torch
from fixtures.systems import roll_out
from torch.nn.functional import linear, silu

from mbrl.model import InferenceOptions
from mbrl.models import Ensemble
from mbrl.models.ensemble.cpu_rollout import PackedNetwork


def record_member_indices(propagation, particles):
    """Return the state changes [H, P] of an ensemble whose member m adds m to the state."""
    model = Ensemble(1, 1, members=3, particles=particles, propagation=propagation, noise=False)
    model.feature_transform.target_scale.fill_(1)
    with torch.no_grad():
        model.network.weights[-1].zero_()
        model.network.biases[-1][:, 0, 0] = torch.arange(3.0)
    return roll_out(model, [0.0], torch.zeros(30, 2, 1)).observations[:, :, 0, 0, 0].diff(dim=0)


def test_ts_inf_keeps_each_particle_with_one_member():
    assert (record_member_indices("ts-inf", 5) == torch.tensor([0, 0, 1, 1, 2, 2])).all()


def test_mean_propagation_averages_members():
    assert record_member_indices("mean", 5).tolist() == [[1.0]] * 30


def test_ts_1_permutes_members_in_each_step():
    indices = record_member_indices("ts-1", 6)
    assert (indices.sort(dim=1).values == torch.tensor([0, 0, 1, 1, 2, 2])).all()
    assert all(set(particle.tolist()) == {0, 1, 2} for particle in indices.T)


def compute_reference_rollout(model, observation, actions, noise):
    """Roll out one particle at a time, with unbatched linear layers."""
    trajectories, size = [], len(observation)
    layers = list(zip(model.network.weights, model.network.biases, strict=True))
    for member in range(model.members):
        for particle in range(model.particles // model.members):
            states = [observation.expand(actions.shape[1], -1)]
            for t, action in enumerate(actions):
                hidden = torch.cat([states[-1], action], dim=1)
                for weight, bias in layers:
                    outputs = linear(hidden, weight[member], bias[member, :, 0])
                    hidden = silu(outputs)
                std = 3 * outputs[:, size + 1 : 2 * size + 1].sigmoid() + 1e-3
                change = outputs[:, :size] + std * noise[t, member, :, particle, 0]
                states.append(states[-1] + change)
            trajectories.append(torch.stack(states))
    return torch.stack(trajectories, dim=1).detach()


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
@pytest.mark.parametrize("plan_count", [7, 41, 1103])
def test_packed_rollout_matches_float32_reference(plan_count, precision, tolerance, monkeypatch):
    model = Ensemble(3, 2, members=2, hidden=(112, 112), particles=4)
    model.feature_transform.target_scale.fill_(1)
    monkeypatch.setattr("mbrl.models.ensemble.cpu_rollout._CHUNK_BYTES", 2**19)
    assert PackedNetwork(model.network, torch.float32).should_fuse(plan_count) == (
        plan_count > 1000 and torch.backends.mkldnn.is_available()
    )
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(3, 2, 3, 2, 1, generator=generator)
    observation, actions = torch.ones(3), torch.rand(3, plan_count, 2, generator=generator)
    actual = roll_out(model, observation, actions, precision=precision).observations[:, :, 0]
    assert actual.dtype == torch.float32
    expected = compute_reference_rollout(model, observation, actions, noise)
    assert (actual - expected).abs().max() < tolerance


@pytest.mark.parametrize("settings", [{}, {"history": 1, "delay": 1}])
def test_step_matches_rollout(settings):
    model = Ensemble(3, 2, hidden=(8,), particles=5, noise=False, angles=[1], **settings)
    actions, start = torch.rand(4, 1, 2, generator=torch.Generator().manual_seed(0)), [0.1, 2, -1]
    needs = frozenset({"disagreement"})
    trajectory = roll_out(model, start, actions, needs=needs)
    tuned = model.tuned(InferenceOptions(torch.device("cpu"), needs=needs))
    state = tuned.start(torch.tensor([start] * 5))
    for t, action in enumerate(actions):
        step = tuned.step(state, action.expand(5, -1), torch.zeros(5, 3))
        state = step.state
        assert torch.allclose(step.observation, trajectory.observations[t + 1, :, 0, 0], atol=1e-5)
        assert torch.allclose(step.reward, trajectory.rewards[t, :, 0, 0], atol=1e-5)
        assert (step.disagreement > 0).all()
    if settings:
        assert torch.allclose(tuned.features(state), trajectory.features[:, 0, 0], atol=1e-5)
