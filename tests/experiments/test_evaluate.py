"""`evaluate`: contexts, spaces, goals and success rates."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from fixtures.systems import Hairpin

import mbrl
from mbrl.experiments import evaluate
from mbrl.experiments.cli.main import main
from mbrl.experiments.collection.goal_result import GoalResult
from mbrl.experiments.evaluation.goal_metrics import GoalResults, Proportion


class GoalDictHairpin(Hairpin):
    """`Hairpin` with the observations of Gymnasium's goal environments."""

    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(("achieved_goal", "desired_goal"), Hairpin.observation_space)
    )
    goal = np.array([0.2, 0.9])

    def reset(self, **options):
        return {"achieved_goal": super().reset(**options)[0], "desired_goal": self.goal}, {}

    def step(self, action):
        state, *outcome, info = super().step(action)
        observation = {"achieved_goal": state, "desired_goal": self.goal}
        return observation, *outcome, {"is_success": info["success"]}


class DiscreteCameraLine(gymnasium.Env):
    """A position that moves by -1, 0 or 1 and is the reward, observed beside an image."""

    action_space = gymnasium.spaces.Discrete(3, start=-1)
    observation_space = gymnasium.spaces.Dict(
        camera=gymnasium.spaces.Box(0, 255, (6, 5, 3), np.uint8),
        x=gymnasium.spaces.Box(-9, 9, (1,)),
    )

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.position += int(action)
        image = np.full((6, 5, 3), 100 + self.position, np.uint8)
        observation = {"camera": image, "x": np.full(1, self.position, np.float32)}
        return observation, float(self.position), False, False, {}


class CameraLineModel(mbrl.Model):
    def start(self, observation):
        return observation["camera"][:, 0, 0, :1].float() - 100

    def step(self, state, action, noise):
        next_state = state + action[:, 2:] - action[:, :1]
        return mbrl.Step(next_state, next_state)


def predict_goal_dict_state(state, action):
    return torch.cat([Hairpin.move_point(state[:, :2], action), state[:, 2:]], dim=1)


def evaluate_goal(goal, episodes=1, **options):
    settings = {"episode_steps": 30, "horizon": 3, "budget": 60, "tolerance": 0.05, **options}
    return evaluate(Hairpin(), Hairpin.move_point, goal=goal, episodes=episodes, **settings)


def evaluate_camera_line(**options):
    settings = {"episodes": 1, "episode_steps": 4, "planner": "random-shooting", "horizon": 2}
    return evaluate(DiscreteCameraLine(), CameraLineModel(), **settings, **options)


@pytest.mark.parametrize(("target", "expected_return"), [(2, 1 + 2 + 2 + 2), (-1, -4)])
def test_context_sets_the_target_with_dict_observations(target, expected_return):
    def compute_reward(state, action, next_state, context):
        return -(next_state[:, 0] - context["target"]).abs()

    evaluation = evaluate_camera_line(reward=compute_reward, context={"target": target})
    assert evaluation.returns == [expected_return]
    assert evaluation.episodes[0].observations["camera"][-1, 0, 0, 0] == 100 + target
    assert evaluation.plot().axes[0].lines[0].get_ydata()[-1] == expected_return


def test_goal_is_reached_with_discrete_actions(tmp_path):
    evaluation = evaluate_camera_line(goal="x=3", tolerance=0.5, foresight=tmp_path / "a.gif")
    assert (evaluation.attempts[0].steps, evaluation.attempts[0].at_end) == (3, True)
    assert evaluation.plot().axes[0].lines[0].get_xdata().tolist() == [0, 1, 2, 3, 3]


def test_success_rates_use_wilson_interval_and_exclude_starts_at_the_goal():
    rate = Proportion.from_flags([True] * 81 + [False] * 182)  # Newcombe 1998, Table II.
    assert (rate.low, rate.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    cases = [(0.0, 0, True), (1.0, 4, True), (2.0, 8, False), (3.0, None, False)]
    results = GoalResults(GoalResult([], *case) for case in cases)
    assert (results.success.share, results.success_at_end.share) == (2 / 3, 1 / 3)
    assert results.steps_to_success == 6
    assert [distance_bin.success.share for distance_bin in results.group_by_distance()] == [1, 1, 0]


def test_goals_from_a_file_are_used_in_order(tmp_path):
    route = {"waypoints": [[0.2, 0.8], {"observation": [0.8, 0.8]}]}
    (file := tmp_path / "Goals.JSON").write_text(json.dumps([[0.1, 0.6], [0.8, 0.1], route]))
    near, blocked, routed = evaluate_goal(file, episodes=3, plot=tmp_path / "paths.png").attempts
    assert near.at_end and 5 <= near.steps <= 15
    assert not blocked.reached
    assert routed.at_end and routed.steps >= 20
    assert (tmp_path / "paths.png").exists()


def test_visited_goals_differ_from_the_start():
    evaluation = evaluate_goal("visited:observation[1]", episodes=5, episode_steps=8)
    results, random_results = evaluation.attempts, evaluation.random_attempts
    assert all(result.distance > 0.05 and result.goal[0] is None for result in results)
    assert [result.goal for result in results] == [result.goal for result in random_results]


def test_goal_environment_provides_goal_and_success():
    options = {"goal": "env", "episodes": 1, "episode_steps": 25, "horizon": 2}
    evaluation = evaluate(GoalDictHairpin(), predict_goal_dict_state, **options)
    assert evaluation.attempts[0].goal == pytest.approx([0.2, 0.9, None, None])
    assert evaluation.attempts[0].at_end and evaluation.returns[0] > 0


def test_visited_goal_omits_features_that_are_constant_within_episodes():
    class RandomGoalHairpin(GoalDictHairpin):
        def reset(self, **options):
            self.goal = np.random.default_rng(options["seed"]).uniform(0, 1, 2)
            return super().reset(**options)

    options = {"goal": "visited", "episodes": 3, "episode_steps": 20, "horizon": 2}
    results = evaluate(RandomGoalHairpin(), predict_goal_dict_state, **options).attempts
    assert all(result.reached and result.goal[2:] == [None, None] for result in results)


def test_start_at_the_environment_goal_is_excluded():
    class SolvedHairpin(Hairpin):
        def reset(self, **options):
            self.goal = super().reset(**options)[0]
            return self.goal, {"goal": self.goal}

    options = {"goal": "env", "episodes": 2, "episode_steps": 5, "horizon": 2}
    evaluation = evaluate(SolvedHairpin(), Hairpin.move_point, **options)
    assert evaluation.attempts.success is None
    assert evaluation.settings["goal"]["reached"] == "when the environment says so"


def test_ogbench_task_is_reproducible_and_restores_the_global_generator():
    task = mbrl.make_task("gym:ogbench:pointmaze-medium-v0")
    rng_state = np.random.get_state()[1].copy()  # noqa: NPY002
    starts = [(*task.reset(seed=seed)[0], *task.goal) for seed in (1, 2, 1)]
    assert starts[0] == starts[2] != starts[1]
    assert task.step(np.zeros(2))[4] == {"steps": 1, "success": False}
    assert (np.random.get_state()[1] == rng_state).all()  # noqa: NPY002


def test_mjcf_task_needs_no_reward_with_a_goal(capsys):
    robot = Path(__file__).parents[2] / "examples" / "arm.xml"
    joint = mbrl.make_task(robot, reward=mbrl.Goal()).observation_names[0]
    arguments = f"--goal {joint}=0.5 --tolerance 0.1 --episodes 1 --episode-steps 300 --horizon 8"
    assert main(["run", str(robot), "--model", "simulator", *arguments.split(), "--json"]) == 0
    goals = json.loads(capsys.readouterr().out)["goals"]
    assert goals["success_at_end"]["share"] == 1 and goals["random"]["success_at_end"]["share"] == 0


def test_run_command_prints_success_rates(capsys):
    arguments = (
        "--goal position=0.5,0.5 --tolerance 0.01 --episodes 1 --episode-steps 4 --horizon 2"
    )
    assert main(["run", "point_mass-easy", "--model", "simulator", *arguments.split()]) == 0
    assert "Success rate: 0% (0% to 79%) at any step" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({"wrist": "a"}, "joint wrist must be numbers"),
        ({"wrist": None}, "joint wrist is not finite"),
        ([[1, [2]], [1]], "must be numbers"),
        ({"waypoints": [{"wrist": 1}], "shoulder": 0}, "(?i)waypoints.*shoulder"),
    ],
)
def test_invalid_goal_file_raises_input_error(goal, message, tmp_path):
    (file := tmp_path / "goal.json").write_text(json.dumps(goal))
    with pytest.raises(mbrl.InputError, match=message):
        evaluate("reacher-easy", "simulator", goal=file, episode_steps=8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--goal to_target", "Cannot read the goal 'to_target'"),
        ("--goal to_target=0,0 to_target=1,1", "each name once"),
        ("--goal target=0,0", "observation feature or joint 'target'"),
        ("--goal to_target=0,0,0", "has shape [3], not [2]"),
        ("--goal missing.json", "missing.json is damaged or cannot be read"),
        ("--goal env", "no goal of its own"),
        ("--goal wrist=1 --tolerance -1", "tolerance must be one number above 0"),
        ("--tolerance 1", "with --goal"),
    ],
)
def test_invalid_goal_argument_exits_with_status_2(arguments, message, capsys):
    assert main(["run", "reacher-easy", "--model", "simulator", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
