"""Fit a controller to CSV logs of an arm with actuator delay. The fit is also a command:

mbrl fit logs --observations shoulder elbow shoulder_velocity elbow_velocity
              --actions shoulder_torque elbow_torque --out runs/arm
"""

import tempfile
from pathlib import Path

import numpy as np
from own_robot import ARM, TARGET, reward

import mbrl
from mbrl.experiments import fit

arm = mbrl.make_task(ARM, reward=reward)  # It stands in for the real one.


def run_episode(policy, seed, steps=100):
    """Return rows of observation and command. Each command takes effect one step late."""
    observation, _ = arm.reset(seed=seed)
    rows, pending = [], np.zeros(2)
    for _ in range(steps):
        command = policy(observation)
        rows.append([*observation, *command])
        observation, pending = arm.step(pending)[0], command
    return np.array(rows)


def write_logs(directory, count, seed=0):
    rng = np.random.default_rng(seed)
    header = ",".join(arm.observation_names + arm.system.action_names)
    for index in range(count):
        bias = rng.uniform(-0.3, 0.3, 2)
        rows = run_episode(lambda _, bias=bias: (bias + rng.uniform(-1, 1, 2)).clip(-1, 1), index)
        np.savetxt(Path(directory, f"{index}.csv"), rows, delimiter=",", header=header, comments="")


def measure_final_error(mpc, seed=0):
    mpc.reset(seed=seed)
    return abs(run_episode(mpc.act, seed)[-1, :2] - TARGET.numpy()).max()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_logs(directory, 40)
        names = {"observations": arm.observation_names, "actions": arm.system.action_names}
        result = fit(directory, **names, updates=1000)
    error = measure_final_error(result.controller(reward))
    print(f"Estimated delay: {result.metrics['delay']}")
    print(f"Distance from the target, in radians: {error:.3f}")
