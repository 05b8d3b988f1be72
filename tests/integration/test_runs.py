import csv
import json
import shutil

import imageio.v3 as imageio
import numpy as np
import pytest

import mbrl
from mbrl.experiments import Schedule, evaluate, train
from mbrl.experiments.cli.main import main
from mbrl.storage.run_directory import RunDirectory

TASK = "cartpole-swingup"
SMALL_RUN = {
    "episode_steps": 100,
    "horizon": 3,
    "budget": 30,
    "schedule": Schedule(random_decisions=8, fit_every=8, updates=20),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(TASK, steps=300, out=tmp_path_factory.mktemp("run"), **SMALL_RUN)


@pytest.fixture
def run_directory(trained, tmp_path):
    return shutil.copytree(trained.out, tmp_path / "run")


def read_files(run_directory):
    files = (file for file in run_directory.rglob("*") if file.is_file() and file.name != ".lock")
    return {file: file.read_bytes() for file in files}


def test_train_command_learns_cartpole_swingup(tmp_path, capsys):
    assert main(["train", TASK, "--steps", "5000", "--out", str(tmp_path)]) == 0
    assert str(tmp_path / "learning_curve.png") in capsys.readouterr().out
    assert main(["run", TASK, "--model", str(tmp_path), "--episodes", "2", "--json"]) == 0
    # Random actions get about 150, and a pole that is not caught less than 500.
    assert min(json.loads(capsys.readouterr().out)["returns"]) > 700


def test_train_writes_metrics_config_and_learning_curve(trained):
    with (trained.out / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:4] == ["episode", "env_steps", "return", "seconds"]
    assert [row["env_steps"] for row in rows] == ["100", "200", "300"]
    config = json.loads((trained.out / "config.json").read_text())
    assert config["planner"]["settings"]["horizon"] == 3
    assert config["resolved"]["precision"] in ("float32", "bfloat16")
    assert config["resolved"]["budget"] <= 30
    assert imageio.imread(trained.out / "learning_curve.png").std() > 0


def test_load_reproduces_trained_controller_without_episodes(trained, run_directory):
    shutil.rmtree(run_directory / "episodes")
    loaded = mbrl.load(run_directory)
    task = mbrl.make_task(TASK, seed=0)
    as_dict = task.env.reset().observation
    trained.controller.reset()
    assert loaded.act(as_dict) == trained.controller.act(task.system.flatten(as_dict))
    assert loaded.action_repeat == task.action_repeat
    assert mbrl.load(run_directory, precision="bfloat16").precision == "bfloat16"


def test_continued_run_equals_uninterrupted_run(trained, tmp_path):
    train(TASK, steps=100, out=tmp_path, **SMALL_RUN)
    for _ in range(2):
        continued = train(TASK, steps=300, out=tmp_path, **SMALL_RUN)
        assert [row["return"] for row in continued.metrics] == [
            row["return"] for row in trained.metrics
        ]


def test_train_stops_at_steps_and_drops_truncated_decision():
    training = train(TASK, steps=135, **SMALL_RUN)
    assert [(row["env_steps"], row["complete"]) for row in training.metrics] == [
        (100, True),
        (135, False),
    ]
    assert [len(episode) for episode in training.episodes] == [100 // 10, 35 // 10]


def test_load_requires_user_defined_reward(tmp_path):
    def compute_push_reward(state, action, next_state):
        return action[:, 0]

    train(TASK, steps=100, out=tmp_path, reward=compute_push_reward, **SMALL_RUN)
    with pytest.raises(mbrl.InputError, match="objective="):
        mbrl.load(tmp_path)
    result = evaluate(TASK, tmp_path, episodes=1, episode_steps=80, reward=compute_push_reward)
    assert result.episodes[0].actions.mean() > 0.7


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_evaluate_writes_video(trained, tmp_path, suffix):
    try:
        mbrl.make_task(TASK).render()
    except mbrl.InputError:
        pytest.skip("no OpenGL backend is available")
    file = tmp_path / f"episode.{suffix}"
    evaluate(TASK, trained.out, episodes=1, episode_steps=24, video=file)
    frames = np.array(list(imageio.imiter(file)))
    assert frames.shape[:3] == (6, 240, 320)
    assert not np.array_equal(frames[0], frames[-1])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train cartpol --out {new}", "Unknown task 'cartpol'"),
        ("train {task} --steps 0 --out {new}", "steps must be"),
        ("train {task} --planner icem:betta=2 --out {new}", "'betta'"),
        ("train {task} --planner icem:beta=high --out {new}", "takes a float"),
        ("train {task} --model ensemble:member=7 --out {new}", "'member' of ensemble. Choose"),
        ("train {task} --model ensemble:members=many --out {new}", "an integer, not 'many'"),
        ("train {task} --config {new}.toml --out {new}", "new.toml does not exist"),
        ("train {task} --image-size 0 --out {new}", "--image-size must be at least 1, not 0"),
        ("train {task} --model ensemble:members=7 --out {run}", "members is 5, not 7"),
        ("explore {task} --out {run}", "its command is 'train', not 'explore'"),
        ("train {task} --reward nowhere.py:f --out {new}", "no file nowhere.py"),
        ("train {task} --seed 1 --episode-steps 100 --out {run}", "its seed is 0, not 1"),
        ("train {task} --out {run}/episodes", "not a run directory"),
        ("train {task} --out {run}/config.json", "is a file"),
        ("run {task} --model {run}/episodes", "no config.json"),
        ("run {task} --model {new}", "does not exist"),
        ("run {task} --model {run} --action-repeat 3", "action repeat of 10"),
        ("run cheetah-run --model {run}", "has 17 and 6"),
        ("run {task} --model {run} --video {run}/config.json", "video format"),
    ],
)
def test_invalid_command_names_cause_and_modifies_no_file(run_directory, capsys, command, message):
    before, new = read_files(run_directory), run_directory.with_name("new")
    assert main(command.format(task=TASK, run=run_directory, new=new).split()) == 2
    assert message in capsys.readouterr().err
    assert read_files(run_directory) == before
    assert not new.exists()


def test_error_in_user_file_reports_line(run_directory, capsys):
    (file := run_directory.with_name("user_reward.py")).write_text(
        "def reward(s, a, n):\n    return n[:, 9]\n"
    )
    assert main(["run", TASK, "--model", str(run_directory), "--reward", f"{file}:reward"]) == 2
    assert "user_reward.py, line 2, in reward: IndexError" in capsys.readouterr().err


def test_train_rejects_locked_directory(run_directory):
    with (
        RunDirectory(run_directory).lock_for_writing(),
        pytest.raises(mbrl.InputError, match="Another process"),
    ):
        train(TASK, steps=400, out=run_directory, **SMALL_RUN)
