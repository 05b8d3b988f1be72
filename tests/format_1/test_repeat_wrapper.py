"""A run of format version 1 on an environment whose wrapper repeats actions.

That version stored the inner environment's step duration and time limit. The release that writes it
wrote `repeat-wrapper`, by running this file in its directory.
"""

import shutil
from pathlib import Path

import gymnasium
import pytest

import mbrl
from mbrl.experiments import evaluate, train
from mbrl.models import Ensemble

RUN_PATH = Path(__file__).parent / "repeat-wrapper"


def make_environment():
    return gymnasium.wrappers.RepeatAction(gymnasium.make("Pendulum-v1", max_episode_steps=40), 4)


def train_run(output_directory, steps):
    model, options = Ensemble(3, 1, hidden=(8,)), {"value": False, "horizon": 2, "budget": 30}
    return train(make_environment(), model, steps=steps, out=output_directory, **options)


def test_run_is_evaluated_and_continued_on_its_environment(tmp_path):
    path = shutil.copytree(RUN_PATH, tmp_path / "run")
    assert len(evaluate(make_environment(), path, episodes=1).returns) == 1
    for steps in (20, 30):  # The second call reads the configuration that the first one wrote.
        assert [*map(len, train_run(path, steps).episodes)] == [10] * (steps // 10)


def test_run_is_refused_on_an_environment_with_another_step_duration():
    (env := make_environment()).unwrapped.dt = 0.1
    with pytest.raises(mbrl.InputError, match=r"predicts 0\.05 s ahead"):
        evaluate(env, RUN_PATH, episodes=1)


if __name__ == "__main__":
    train_run(RUN_PATH, 10)
