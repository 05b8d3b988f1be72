"""No episode that any fit trained on counts as held out."""

import copy
import shutil

import numpy as np
import pytest
import torch
from fixtures.small_runs import LOGS, SMALL_RUN, TASK, copy_format_1_run

import mbrl
from mbrl.experiments import check, fit, train
from mbrl.experiments.diagnostics.validation_data import select_logged_episodes
from mbrl.models import Ensemble
from mbrl.storage.training_history import find_training_history

OPTIONS = {"updates": 1, "hold_out": 0.3}


@pytest.fixture(autouse=True)
def skip_saved_figures(monkeypatch):
    monkeypatch.setattr(
        "mbrl.experiments.training.checkpointing.Checkpointer.save_figure", lambda *_: None
    )


def make_model():
    return Ensemble(1, 1, members=2, hidden=(4,), particles=2)


def list_held_out(model, episodes=LOGS):
    return np.flatnonzero(find_training_history(model).find_held_out(episodes)).tolist()


def test_chain_of_fits_keeps_its_validation_episodes_after_a_run_is_deleted(tmp_path):
    expected = sorted(np.random.default_rng(0).permutation(10)[:3])
    fit(LOGS, make_model(), out=tmp_path / "0", **OPTIONS)
    for seed in (1, 2):
        previous = tmp_path / str(seed - 1)
        shutil.rmtree(previous / "episodes")
        result = fit(LOGS, previous, out=tmp_path / str(seed), seed=seed, **OPTIONS)
        shutil.rmtree(previous)
        assert result.metrics["held_out_error"] is not None
        assert list_held_out(result.model) == expected
    model = mbrl.load(tmp_path / "2", objective=mbrl.Track([0.0], [0]), action_bounds=(-1, 1)).model
    assert [*select_logged_episodes(LOGS, model).episodes] == [LOGS[int(i)] for i in expected]
    assert result.plot().get_supxlabel().endswith("Held-out data")


def test_copied_model_that_was_trained_on_everything_has_no_held_out_data():
    (model := make_model()).fit(LOGS, steps=1, hold_out=0)
    result = fit(LOGS, copy.deepcopy(model), **OPTIONS)
    assert result.metrics["held_out_error"] is None
    assert "there is no held-out episode" in result.plot().get_supxlabel()
    assert check(result.model, data=LOGS, horizon=1).unseen is False


class Linear(torch.nn.Linear):
    def forward(self, state, action):
        return super().forward(state) + action


def copy_state_dict(module):
    (duplicate := Linear(1, 1)).load_state_dict(module.state_dict())
    return duplicate


@pytest.mark.parametrize("transfer", [lambda module: module, copy.deepcopy, copy_state_dict])
def test_history_follows_a_module_and_its_copies_into_another_wrapper(transfer):
    fit(LOGS[:9], module := Linear(1, 1), updates=1, hold_out=0)
    assert list_held_out(fit(LOGS, transfer(module), **OPTIONS).model) == [9]
    assert find_training_history(Linear(1, 1)) is None


def test_duplicate_of_a_training_episode_is_not_held_out():
    logs = mbrl.Episodes([copy.copy(LOGS[0]) for _ in range(10)])
    assert make_model().fit(logs, steps=1).held_out_error is None


def test_episodes_of_online_run_are_not_held_out(tmp_path):
    options = SMALL_RUN | {"steps": 24, "value": False, "out": tmp_path}
    train(TASK, "ensemble:hidden=4", **options)
    assert fit(tmp_path, tmp_path, updates=1, hold_out=0.5).metrics["held_out_error"] is None


def test_format_1_run_without_episodes_has_an_unknown_history(tmp_path):
    run = copy_format_1_run("ensemble", tmp_path)
    logs = mbrl.Episodes.load(run)
    assert select_logged_episodes(logs, mbrl.load(run).model).is_held_out is False
    shutil.rmtree(run / "episodes")
    result = fit(logs, run, updates=1, hold_out=0.5)
    assert result.metrics["held_out_error"] is None
    assert select_logged_episodes(logs, result.model).is_held_out is None
