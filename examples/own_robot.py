"""Control a MuJoCo file by planning on its physics. From the command line:

mbrl run examples/arm.xml --model simulator --reward examples/own_robot.py:reward
"""

from pathlib import Path

import torch

import mbrl
from mbrl.experiments import evaluate

ARM = Path(__file__).with_name("arm.xml")
TARGET = torch.tensor([1.0, -0.8])


def reward(state, action, next_state):
    """A state is all joint positions, then all joint velocities."""
    angles, speeds = next_state[:, :2], next_state[:, 2:]
    return -(angles - TARGET).square().sum(-1) - 0.002 * speeds.square().sum(-1)


if __name__ == "__main__":
    task = mbrl.make_task(ARM, reward=reward, episode_steps=300)
    final_state = evaluate(task, "simulator", episodes=1, budget=150).episodes[0].observations[-1]
    print(
        f"Distance from the target, in radians: {abs(final_state[:2] - TARGET.numpy()).max():.3f}"
    )
