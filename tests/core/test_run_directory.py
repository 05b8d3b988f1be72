"""Reading and writing the files of a run, and migrating those of format version 1."""

import json
from pathlib import Path

import numpy as np
import pytest
from fixtures.small_runs import copy_format_1_run
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import mbrl
from mbrl.storage.run_directory import RunDirectory


@pytest.fixture
def run(tmp_path):
    return RunDirectory(copy_format_1_run("ensemble", tmp_path))


def update_config(run, key, **changes):
    config = json.loads(run.config_file.read_text())
    run.config_file.write_text(json.dumps(config | {key: config[key] | changes}))


def test_load_rejects_weights_of_another_dtype(run):
    run.weights_file.write_bytes(run.weights_file.read_bytes().replace(b'"F32"', b'"I32"', 1))
    with pytest.raises(mbrl.InputError, match=r"model\.safetensors"):
        mbrl.load(run.path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "episodes/000001.npz"])
@pytest.mark.parametrize("damage", ["truncated", "emptied", "one byte"])
def test_error_names_damaged_file(name, damage, run):
    data = bytearray((run.path / name).read_bytes())
    data[len(data) * 4 // 5 if name.endswith("tensors") else len(data) // 4] ^= 0xFF
    length = {"truncated": len(data) // 2, "emptied": 0, "one byte": len(data)}[damage]
    (run.path / name).write_bytes(data[:length])
    with pytest.raises(mbrl.InputError, match=f"{name} is damaged"):
        mbrl.load(run.path), run.read_episodes()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": ', '"format_version": 3', "has format version 3"),
        ('"class": "Ensemble"', '"class": "importlib"', "unknown model"),
        ('"members": 2', '"members": 2000000000', "1,000"),
        ('"precision": "auto"', '"precision": "autn"', "autn"),
        ('"decision_seconds": 0.05', '"decision_seconds": "x"', "damaged"),
        ('"spec"', '"specs"', "lacks spec"),
    ],
)
def test_error_names_invalid_config_value(old, new, message, version, run):
    if version == 2:
        run.write_config(run.read_config())
    run.config_file.write_text(run.config_file.read_text().replace(old, new))
    with pytest.raises(mbrl.InputError, match=f"config.json.*{message}"):
        mbrl.load(run.path)


def test_read_episodes_never_unpickles(run, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    np.savez(run.path / "episodes/000001.npz", lengths=np.array([Marker()]))
    with pytest.raises(mbrl.InputError, match=r"000001\.npz"):
        mbrl.Episodes.load(run.path)
    assert not (tmp_path / "ran").exists()


def test_config_round_trips_with_images_and_discrete_actions(run):
    spec = mbrl.Spec(("x", "y"), ()).with_images({"arm/camera": (4, 6, 3)})
    config = replace(run.read_config(), spec=spec.with_discrete_actions([3, 2]))
    assert config.spec.features  # Cached properties must not be stored.
    run.write_config(config)
    assert run.read_config() == config


@given(
    st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3), min_size=1),
    st.booleans(),
    st.booleans(),
)
def test_episodes_round_trip(tmp_path_factory, lengths_by_file, has_rewards, has_images):
    run, rng, stored = RunDirectory(tmp_path_factory.mktemp("run")), np.random.default_rng(0), []

    def make_episode(length):
        observations = rng.normal(size=(length + 1, 2))
        if has_images:
            images = rng.integers(256, size=(length + 1, 2, 3, 1), dtype=np.uint8)
            observations = {"arm/camera": images, "vector": observations}
        rewards = rng.normal(size=length) if has_rewards else None
        return mbrl.Episode(observations, rng.normal(size=(length, 1)), rewards, length % 2 == 0)

    for lengths in lengths_by_file:
        episodes = [*map(make_episode, lengths)]
        run.write_episodes(episodes, first_index=len(stored))
        stored += episodes
    run.write_checkpoint({}, [{"stored_episodes": len(stored)}])
    # A kill before the checkpoint leaves an episode file that the checkpoint does not count.
    run.write_episodes(stored[:1], first_index=len(stored))
    np.testing.assert_equal([*map(vars, run.read_episodes())], [*map(vars, stored)])


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["x", "pelvis_vel", "speed"], None), (["x", "shovel", "xDot"], ("shovel",))],
)
def test_migration_lists_velocities_only_where_detection_changed(names, expected, run):
    update_config(run, "spec", observation_names=names)
    assert run.read_config().spec.velocities == expected


@pytest.mark.parametrize(
    ("changes", "history"),
    [({}, 0), ({"hidden": ["v"]}, 0), ({"hidden": ["v"], "angles": [0]}, 1)],
)
def test_migration_fills_in_blur_and_history(changes, history, tmp_path):
    run = RunDirectory(copy_format_1_run("value-latent", tmp_path))
    update_config(run, "spec", **changes)
    settings = run.read_config().model.settings
    assert (settings["blur"], settings["history"]) == (0.0, history)


def test_migration_marks_images_of_online_runs_as_rendered(tmp_path):
    assert RunDirectory(copy_format_1_run("pixels-rssm", tmp_path)).read_config().spec.is_rendered
