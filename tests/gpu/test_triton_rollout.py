"""The Triton kernel against the step-by-step rollout, with the same noise."""

import pytest
import torch

from mbrl.model import InferenceOptions
from mbrl.models import Ensemble

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize(
    ("state_dim", "action_dim", "environment_count", "candidate_count", "settings"),
    [
        (17, 6, 1, 400, {"hidden": (200,) * 4}),
        (5, 1, 1, 1, {"hidden": (8,), "members": 1, "particles": 1, "noise": False}),
        (9, 2, 3, 37, {"hidden": (96, 40, 70), "angles": (1, 4), "propagation": "ts-1"}),
        (11, 3, 67, 211, {"hidden": (128,) * 3, "particles": 5, "propagation": "ts-1"}),
        (40, 12, 67, 101, {"hidden": (256,) * 3, "members": 7}),
        (67, 21, 2, 509, {"hidden": (256, 256)}),
    ],
)
def test_kernel_matches_the_step_by_step_rollout(
    state_dim, action_dim, environment_count, candidate_count, settings, precision, tolerance
):
    torch.manual_seed(0)
    model = Ensemble(state_dim, action_dim, **settings).requires_grad_(False)
    transform, model._flags = model.feature_transform, model._flags._replace(terminations=True)
    for values in (*model.network.biases, transform.input_offset, transform.target_mean):
        values.normal_(std=0.2)
    for values in (transform.input_scale, transform.target_scale):
        values.mul_(0.5 + torch.rand_like(values))
    kernel_model = model.tuned(InferenceOptions(GPU, precision))
    if kernel_model.triton_network is None:
        pytest.skip("needs a Hopper GPU")
    reference_model = model.tuned(InferenceOptions(GPU))
    reference_model.triton_network = None
    state = reference_model.start(torch.randn(environment_count, state_dim, device=GPU))
    actions = torch.randn(7, environment_count, candidate_count, action_dim, device=GPU)
    noise = reference_model.draw(7, torch.Generator(GPU).manual_seed(0))
    actual = kernel_model.rollout(state, actions, noise)
    expected = reference_model.rollout(state, actions, noise)
    assert actual.observations[0].equal(expected.observations[0])
    for get_values in (lambda x: x.observations.diff(dim=0), lambda x: x.rewards):
        errors = get_values(actual) - get_values(expected)
        assert errors.abs().max() < 30 * tolerance * 0.05
        assert errors.norm() < tolerance * get_values(expected).norm()
    assert (actual.terminations != expected.terminations).float().mean() < tolerance
