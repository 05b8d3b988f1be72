"""Kills, full disks and divergence lose at most the episode in progress."""

import errno
import itertools
import multiprocessing
import os
import signal
import time

import gymnasium
import numpy as np
import pytest
from fixtures.small_runs import (
    LOGS,
    SMALL_RUN,
    TASK,
    copy_format_1_run,
    make_small_ensemble,
    skip_figures,
)

import mbrl
from mbrl.experiments import explore, fit, study, train
from mbrl.loading import load_model
from mbrl.models import Ensemble
from mbrl.storage.run_directory import RunDirectory


def summarize_run(result):
    last_episode = RunDirectory(result.out).read_episodes()[-1]
    return [row["return"] for row in result.metrics], last_episode.actions


def run_train(out):
    return summarize_run(train(TASK, make_small_ensemble(), out=out, **SMALL_RUN))


def run_explore(out):
    return summarize_run(explore(TASK, make_small_ensemble(), out=out, **SMALL_RUN))


def run_fit(out):
    metrics = fit(LOGS, Ensemble(1, 1, hidden=(8,)), updates=150, out=out).metrics
    return metrics["held_out_error"], load_model(out).predict([[0]], [[1]]).mean.numpy()


def run_study(out):
    options = {"reward": lambda s, a, n: n[:, 0], "episode_steps": 5, "workers": 0, "budget": 6}
    result = study(TASK, {"custom": lambda s, a: s + a}, "cem", [2], 2, out=out, **options)
    return [row["return"] for row in result.rows]


@pytest.fixture(autouse=True)
def use_fast_checkpoints(monkeypatch):
    monkeypatch.setattr("mbrl.experiments.training.offline.CHECKPOINT_INTERVAL", 40)
    skip_figures(monkeypatch)


def run_until_disk_is_full(command, out, failing_write, monkeypatch):
    """Run `command` with a disk that is full from write number `failing_write` on."""
    write_numbers = itertools.count(1)

    def flush_file(_):
        if next(write_numbers) >= failing_write:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"{out}.*No space"):
        patch.setattr(os, "fsync", flush_file)
        command(out)
    assert not [*out.rglob(".partial*")]


@pytest.mark.parametrize("command", [run_train, run_explore, run_fit, run_study])
def test_killed_command_resumes_to_uninterrupted_result(command, tmp_path):
    expected, start_time = command(tmp_path / "first"), time.perf_counter()
    command(tmp_path / "timed")
    seconds, rng = time.perf_counter() - start_time, np.random.default_rng(0)
    for out in (tmp_path / "a", tmp_path / "b"):
        for signal_number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
            process = multiprocessing.get_context("fork").Process(target=command, args=(out,))
            process.start()
            time.sleep(rng.uniform(0.1, 0.5) * seconds)
            os.kill(process.pid, signal_number)
            process.join()
        np.testing.assert_equal(command(out), expected)


@pytest.mark.parametrize("command", [run_train, run_fit])
def test_full_disk_at_any_write_loses_no_checkpoint(command, tmp_path, monkeypatch):
    expected = command(tmp_path / "uninterrupted")
    for failing_write in range(1, 8):
        out = tmp_path / str(failing_write)
        run_until_disk_is_full(command, out, failing_write, monkeypatch)
        if failing_write > 3:
            objective = mbrl.Reward(lambda s, a, n: n[:, 0])
            mbrl.load(out, objective=objective, policy=None, action_bounds=(-1, 1))
        np.testing.assert_equal(command(out), expected)


def test_format_1_run_opens_and_resumes_after_interruption_at_any_write(tmp_path, monkeypatch):
    def resume_run(out):
        return summarize_run(train(TASK, steps=36, out=out))

    expected = resume_run(copy_format_1_run("value-latent", tmp_path))
    # The writes are the metrics, the episode, the checkpoint, the metrics, the config, the figure.
    for failing_write in range(2, 7):
        out = copy_format_1_run("value-latent", tmp_path / str(failing_write))
        run_until_disk_is_full(resume_run, out, failing_write, monkeypatch)
        assert np.isfinite(mbrl.load(out).act([1, 0, 0]))
        np.testing.assert_equal(resume_run(out), expected)


def test_resumed_fit_repeats_no_checkpointed_updates(tmp_path, monkeypatch):
    update_counts, original_fit = [], Ensemble.fit

    def count_updates(self, episodes, **options):
        update_counts.append(options["steps"])
        if len(update_counts) == 3:
            raise KeyboardInterrupt
        return original_fit(self, episodes, **options)

    monkeypatch.setattr(Ensemble, "fit", count_updates)
    with pytest.raises(KeyboardInterrupt):
        run_fit(tmp_path)
    run_fit(tmp_path), run_fit(tmp_path)
    assert update_counts == [40, 40, 40, 40, 30]


class ScaledPendulum(gymnasium.Wrapper):
    """Multiplies its observations by `factor` from its third episode on."""

    def __init__(self, factor):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.factor, self.episode_count = factor, 0

    def reset(self, **options):
        self.episode_count += 1
        return super().reset(**options)

    def step(self, action):
        observation, *rest = super().step(action)
        return observation * (self.factor if self.episode_count > 2 else 1), *rest


@pytest.mark.parametrize(("factor", "message"), [(np.nan, "nan"), (1, "diverged")])
def test_divergence_is_reported_and_keeps_last_checkpoint(factor, message, tmp_path, monkeypatch):
    env, original_fit = ScaledPendulum(factor), Ensemble.fit

    def fit_with_divergence(self, episodes, **options):
        if env.episode_count > 2:
            options["learning_rate"] = 1e30
        return original_fit(self, episodes, **options)

    monkeypatch.setattr(Ensemble, "fit", fit_with_divergence)
    with pytest.raises(mbrl.InputError, match=message):
        train(env, make_small_ensemble(), out=tmp_path, **SMALL_RUN)
    assert len(RunDirectory(tmp_path).read_checkpoint()[1]) == 2
    assert np.isfinite(mbrl.load(tmp_path).act([1, 0, 0]))
