"""Tests of `describe_code`, `is_same_code` and `compute_content_hash`."""

import functools
import hashlib
import inspect
import json
import random
import runpy
import sys
import threading

import numpy as np
import pytest
import torch

import mbrl
from mbrl.experiments.user_code.hashing import compute_content_hash, describe_code, is_same_code
from mbrl.models import Ensemble, FunctionModel
from mbrl.planners import CEM
from mbrl.spec import Spec

SPEC = Spec.from_dimensions(2, 1)
SCRIPT = """
import pathlib
GAIN, LIMIT, STEPS = 1.0, 5000.0, 10
def scale_action(action):
    return GAIN * action * float(pathlib.Path(__file__).with_suffix(".txt").read_text())
def compute_unused():
    return 1
arguments = dict(code=lambda s, a: (s + scale_action(a)).clamp(max=LIMIT), steps=STEPS + 1)
other = lambda s, a: s
"""
both_modes = pytest.mark.parametrize("include_weights", [False, True], ids=["run", "study"])


def is_same_pair(first, second, spec=SPEC, **options):
    stored = json.loads(json.dumps(describe_code(first, spec, **options), allow_nan=False))
    return is_same_code(stored, describe_code(second, spec, **options))


@both_modes
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("import pathlib", "# A comment.\n\nimport pathlib", True),
        ("steps=STEPS + 1", "steps=STEPS + 200", True),
        ("5000.0, 10", "5000.0, 20", True),
        ("return 1", "return 2", True),
        ("= 1.0,", "= 1.001,", False),
        ("5000.0", "5001.0", False),  # No probe input reaches this limit.
        ("GAIN * action", "GAIN + action", False),
        ("s + scale", "s - scale", False),
    ],
)
def test_only_edits_that_reach_the_code_change_it(old, new, expected, include_weights, tmp_path):
    descriptions = []
    for name, text in (("first", SCRIPT), ("second", SCRIPT.replace(old, new))):
        (path := tmp_path / "script.py").write_text(text + f"# The {name} version.\n")
        path.with_suffix(".txt").write_text("1")
        code = runpy.run_path(str(path), run_name="__main__")["arguments"]["code"]
        descriptions.append(describe_code(code, SPEC, include_weights=include_weights))
    assert descriptions[0]["outputs"] is not None
    assert is_same_code(*descriptions) == expected


@both_modes
def test_edited_data_file_changes_every_kind_of_code(include_weights, tmp_path):
    path = tmp_path / "gain.txt"

    def predict_state(state, action):
        return state + float(path.read_text()) * action

    def compute_reward(state, action, next_state, context):
        return float(path.read_text()) * (next_state[:, 0] - context["target"]).abs()

    class ImageModel(mbrl.Model):
        def embed(self, image):
            return image.float().mean((1, 2)) / 255

        def step(self, state, action, noise):
            assert action.sum(1).eq(1).all() and action.amax(1).eq(1).all()
            next_state = predict_state(state, action)
            return mbrl.Step(next_state, next_state)

    class ScaledPlanner(CEM):
        def plan(self, search):
            return float(path.read_text()) * super().plan(search)

    noisy = FunctionModel(lambda s, a, noise: predict_state(s, a) + noise, noise_dim=2)
    for code, spec, context in (
        (predict_state, SPEC, None),
        (lambda s, a: predict_state(s, a).log() + torch.randn(2), SPEC, None),
        (FunctionModel(predict_state, numpy=True), SPEC, None),
        (noisy, SPEC, None),
        (compute_reward, SPEC, None),
        (mbrl.Reward(compute_reward).discounted(0.9), SPEC, {"target": 2.0}),
        (ImageModel, SPEC.with_pixels((12, 20, 3)).with_discrete_actions(3), None),
        (ScaledPlanner(horizon=2, population=12), SPEC, None),
    ):
        descriptions = []
        for gain in ("0.5", "0.5", "0.6"):
            path.write_text(gain)
            description = describe_code(
                code, spec, context=context, include_weights=include_weights
            )
            descriptions.append(json.loads(json.dumps(description, allow_nan=False)))
        assert [is_same_code(descriptions[0], x) for x in descriptions[1:]] == [True, False], code


def test_settings_of_builtin_objectives_are_compared():
    reference = np.zeros((2000, 1))
    edited = reference.copy()
    edited[1500] = 1
    for build_objective, first, second in (
        (mbrl.Reward().discounted, 0.9, 0.8),
        (mbrl.Reward().cvar, 0.2, 0.5),
        (mbrl.Terminal(lambda state: state[:, 9]).discounted, 0.9, 0.8),  # Every probe raises.
        (mbrl.Terminal(lambda state: state[:, 9]).cvar, 0.2, 0.5),
        (lambda weight: mbrl.Reward() - weight * mbrl.ActionChange(), 0.1, 0.2),
        (lambda rows: mbrl.Track(rows, [0]), reference, edited),
    ):
        assert is_same_pair(build_objective(first), build_objective(first))
        assert not is_same_pair(build_objective(first), build_objective(second))


def test_weights_identify_a_model_only_in_a_study():
    class Linear(torch.nn.Linear):
        def __init__(self):
            super().__init__(2, 2)

        def forward(self, state, action):
            return super().forward(state) + action

    for build_model in (Linear, lambda: FunctionModel(Linear()), lambda: Ensemble(2, 1)):
        first, second = build_model(), build_model()
        next(second.parameters()).data += 0.01
        assert is_same_pair(first, second)
        assert is_same_pair(first, first, include_weights=True)
        assert not is_same_pair(first, second, include_weights=True)
    assert is_same_pair(Linear, Linear)


def test_probing_has_no_side_effects():
    batch_sizes, private_rng = [], np.random.default_rng()

    def predict_state(state, action):
        batch_sizes.append(len(state))
        noise = random.random() + np.random.rand() + private_rng.random()  # noqa: NPY002
        return state + torch.randn(2) + noise

    def read_states():
        numpy_state = np.random.get_state()  # noqa: NPY002
        states = random.getstate(), numpy_state, private_rng.bit_generator.state
        return compute_content_hash(states, torch.get_rng_state(), batch_sizes)

    expected = read_states()
    stored = describe_code(predict_state, SPEC)
    assert read_states() == expected
    predict_state(torch.zeros(1, 2), None)
    assert is_same_code(stored, describe_code(predict_state, SPEC))
    assert describe_code(lambda state, action: sys.exit(1), SPEC)["outputs"] is None


def test_outputs_are_compared_with_a_tolerance():
    stored = describe_code(lambda state, action: state + action, SPEC)
    for factor, expected in ((1 + 1e-6, True), (1 + 1e-3, False)):
        outputs = [[factor * value for value in group] for group in stored["outputs"]]
        assert is_same_code(stored, stored | {"outputs": outputs}) == expected


def test_format_1_strings_are_compared_by_name_and_text():
    def predict_state(state, action):
        return state

    text_hash = hashlib.sha256(inspect.getsource(predict_state).encode()).hexdigest()[:8]
    current = describe_code(predict_state, SPEC)
    assert is_same_code(f"predict_state {text_hash}", current)
    assert not is_same_code("predict_state 00000000", current)
    assert not is_same_code(None, current)
    assert is_same_code("rssm", describe_code("rssm", SPEC))
    assert not is_same_code("rssm", describe_code("ensemble", SPEC))
    assert is_same_code(None, describe_code(None, SPEC))


def test_content_hash_covers_imported_modules_and_closures(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lazily_imported.py").write_text("GAIN = 1")

    def predict_state(state, action):
        import lazily_imported

        return lazily_imported.GAIN * state

    def build_closure(gain):
        return torch.no_grad()(lambda: gain)

    def hash_function():
        return compute_content_hash(describe_code(predict_state, SPEC, include_weights=True))

    original = hash_function()
    assert hash_function() == original
    sys.modules["lazily_imported"].GAIN = 2
    assert hash_function() != original

    ones = compute_content_hash(build_closure(torch.ones(2)))
    assert ones == compute_content_hash(build_closure(torch.ones(2)))
    assert ones != compute_content_hash(build_closure(1))
    cached = [compute_content_hash(functools.cache(build_closure(gain))) for gain in (1, 1, 2)]
    assert cached[0] == cached[1] != cached[2]


def test_content_hash_distinguishes_structure_and_unknown_objects():
    hashes = [compute_content_hash(x) for x in ({"a", "b"}, {"b", "a"}, ("ab",), ("a", "b"))]
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 3
    lock = threading.Lock()
    assert compute_content_hash(lock) != compute_content_hash(lock)
