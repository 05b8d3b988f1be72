"""A run of format version 1 whose user-defined model has `embed` and `decode`.

The release that writes format version 1 wrote `user-embedding` and printed `EXPECTED_OUTPUTS`, by
running this file in its directory.
"""

from pathlib import Path

import pytest
import stored_calls as calls
import torch

import mbrl
from mbrl.experiments import train
from mbrl.models import Trainable

RUN_PATH = Path(__file__).parent / "user-embedding"
EXPECTED_OUTPUTS = [0.353297, 0.106168, -20.983011, 0.334807, 0.315069]


class EmbeddingModel(mbrl.Model):
    decodes = False

    def step(self, state, action, noise):
        next_state = state + 0.2 * action
        return mbrl.Step(next_state, next_state)

    def decode(self, predicted):
        return 2 * predicted[..., :1]

    def embed(self, observation):
        return self.decode(observation)


def compute_outputs(model):
    """Return the action, the score and the last predicted state of one decision."""
    controller = mbrl.load(RUN_PATH, model=model)
    action, plan = controller.act([0.1, 0.4]), controller.last_plan
    return [*action.tolist(), plan.score.item(), *plan.states[-1].tolist()]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_controller_gives_recorded_decision(is_wrapped):
    model = EmbeddingModel()
    if is_wrapped:
        model = Trainable(model, mbrl.Episodes.load(RUN_PATH).spec)
    assert compute_outputs(model) == pytest.approx(EXPECTED_OUTPUTS, abs=1e-4)


def test_state_is_the_observation_and_not_its_goal_embedding():
    assert EmbeddingModel().start(torch.tensor([[1.0, 2.0]])).tolist() == [[1, 2]]


if __name__ == "__main__":
    train(**calls.create_train_arguments(model=EmbeddingModel), out=RUN_PATH)
    print(compute_outputs(EmbeddingModel()))
