"""`Task` as the base class of a user's own task."""

import numpy as np
import pytest
from gymnasium import spaces

import mbrl
from mbrl.tasks import Task

LINE = mbrl.Spec(("x",), ("push",), (-1.0,), (1.0,), action_repeat=2)


class LineTask(Task):
    """Adds the sum of its action to x, in an array that it reuses, and rewards x."""

    def _begin(self, seed, options):
        self.x = np.zeros(1)
        return self.x

    def _advance(self, action):
        self.x += np.sum(action)
        return self.x, self.x.item(), False, False


def test_subclass_gets_action_repeat_and_time_limit():
    task = LineTask("line", LINE, episode_steps=3)
    first_observation, _ = task.reset()
    assert task.step([1.0]) == (2, 1 + 2, False, False, {"steps": 2})
    assert task.step([1.0]) == (3, 3, False, True, {"steps": 1})
    assert first_observation == 0


@pytest.mark.parametrize(
    ("counts", "expected_space", "action", "expected_x"),
    [(3, spaces.Discrete(3), 2, 4), ([3, 2], spaces.MultiDiscrete([3, 2]), [2, 1], 6)],
)
def test_subclass_receives_discrete_actions_as_integers(counts, expected_space, action, expected_x):
    task = LineTask("line", LINE.with_discrete_actions(counts))
    task.reset()
    assert task.action_space == expected_space
    assert task.step(action)[0] == expected_x


def test_subclass_may_return_a_dict_with_an_image():
    class CameraTask(Task):
        def _begin(self, seed, options):
            return {"x": 0.5, "camera": np.full((2, 2, 1), 7, np.uint8)}

    task = CameraTask("camera", LINE.with_images({"camera": (2, 2, 1)}))
    observation, _ = task.reset()
    assert observation in task.observation_space
    assert (observation["vector"].tolist(), observation["camera"].max()) == ([0.5], 7)


def test_subclass_mistakes_are_named():
    with pytest.raises(mbrl.InputError, match="line has unbounded actions"):
        LineTask("line", mbrl.Spec(("x",), ("push",)))
    with pytest.raises(mbrl.InputError, match="must observe 2 features, but returned 1"):
        LineTask("line", mbrl.Spec(("x", "y"), ("push",), (-1,), (1,))).reset()
