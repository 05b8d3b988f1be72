"""Training on a user's Gymnasium environment or MuJoCo file."""

from pathlib import Path

import pytest
import torch
from fixtures.environments import LedgeEnv  # noqa: F401  (The import registers Ledge-v0.)

import mbrl
from mbrl.experiments import Schedule, evaluate, train

ARM_FILE = Path(__file__).parents[2] / "examples" / "arm.xml"


def step_ledge(state, action):
    return state + 0.2 * (action - 2) * torch.tensor([1, 0, 0])


@pytest.mark.parametrize("model", ["ensemble", step_ledge])
def test_train_learns_terminations(model):
    training = train("gym:Ledge-v0", model, steps=400, horizon=4, schedule=Schedule(100, 50, 100))
    assert training.episodes.spec.observation_names == ("x", "wind[0]", "wind[1]")
    assert "terminations" in training.controller.model.provides
    assert training.controller.act({"x": [0.98], "wind": [0, 0]}) < 2.1
    result = evaluate("gym:Ledge-v0", training.controller.model, episodes=3, horizon=4)
    assert min(result.returns) > 45  # Terminating at once returns less than 10.


def test_train_refuses_to_resume_with_edited_physics_or_reward(tmp_path):
    robot_file, reward_file = tmp_path / "arm.xml", tmp_path / "rewards.py"
    robot_file.write_text(ARM_FILE.read_text())
    reward_file.write_text("def reward(s, a, n):\n    return n[:, 0]\n")
    options = {"out": tmp_path / "run", "reward": f"{reward_file}:reward", "steps": 8}
    train(robot_file, **options)
    train(robot_file, **options)
    reward_file.write_text("def reward(s, a, n):\n    return -n[:, 0]\n")
    with pytest.raises(mbrl.InputError, match="its reward"):
        train(robot_file, **options)
    robot_file.write_text(robot_file.read_text().replace('mass="0.6"', 'mass="6"'))
    with pytest.raises(mbrl.InputError, match="physics is"):
        train(robot_file, **options)
