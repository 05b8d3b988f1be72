"""Random episodes are written in every layout and format, and read back."""

import gzip

import gymnasium
import h5py
import numpy as np
import polars as pl
import pytest
import scipy.io

from mbrl import Episode, Episodes, InputError
from mbrl.readers.load import read_logs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def generate_episodes(seed, length=None):
    """Generate six episodes of an integrator, of which every second one terminates."""
    rng = np.random.default_rng(seed)
    episodes = []
    for index in range(6):
        actions = rng.uniform(-1, 1, (length or rng.integers(4, 12), 2)).astype(np.float32)
        changes = np.vstack([rng.uniform(-50, 50, 2), 0.1 * actions])
        rewards = rng.uniform(1, 2, len(actions))
        episodes.append(Episode(changes.cumsum(axis=0), actions, rewards, index % 2 == 0))
    return episodes


def list_transitions(episodes):
    """List (observation, action, reward, next observation or None, terminated), sorted."""
    return sorted(
        (
            x.observations[t].round(9).tolist(),
            x.actions[t].tolist(),
            float(x.rewards[t]),
            x.observations[t + 1].round(9).tolist()
            if t < len(x) - 1 or x.has_final_observation
            else None,
            x.terminated and t == len(x) - 1,
        )
        for x in episodes
        for t in range(len(x))
    )


def make_step_columns(episode, index):
    """Make the fields of an episode with one row for each action."""
    is_last = np.arange(len(episode)) == len(episode) - 1
    return {
        "obs": episode.observations[:-1],
        "next": episode.observations[1:],
        "action": episode.actions,
        "reward": episode.rewards,
        "first": is_last[::-1],
        "last": is_last,
        "terminated": is_last & episode.terminated,
        "mask": 1.0 - (is_last & episode.terminated),
        "truncated": is_last & (not episode.terminated),
        "id": np.full(len(episode), index),
        "time": np.arange(len(episode)) / 10,
    }


def make_observation_columns(episode, index, padding):
    """Make the fields of an episode with one row for each observation."""
    columns = {}
    for name, values in make_step_columns(episode, index).items():
        filler = np.full_like(values[:1], padding if name in ("action", "reward") else 0)
        columns[name] = np.concatenate([values, filler])
        columns[f"late_{name}"] = np.concatenate([filler, values])
    return columns | {
        "obs": episode.observations,
        "next": np.vstack([episode.observations[1:], episode.observations[:1] + 40]),
        "discount": 1.0 - columns["late_terminated"],
        "mask": 1.0 - columns["terminated"],
        "valid": 1.0 - columns["late_last"],
        "double_last": columns["last"] | columns["late_last"],
        "late_id": np.full(len(episode) + 1, index),
    }


def drop_final_observations(transitions, episodes):
    """Return what a log without final observations holds: of the last steps, the terminations."""
    finals = [episode.observations[-1].round(9).tolist() for episode in episodes]
    return [(*x[:3], None, True) if x[4] else x for x in transitions if x[4] or x[3] not in finals]


COMMON = "observations=obs actions=action rewards=reward"
DREAMER = "position=obs reward=late_reward is_first=first is_last=late_last"
# The columns as `name=field`, and the padding if there is a row for each observation.
LAYOUTS = {
    "D4RL": (f"{COMMON} terminals=terminated timeouts=truncated", None),
    "D4RL v2": (f"{COMMON} next_observations=next terminals=terminated timeouts=truncated", None),
    "OGBench": (f"{COMMON} next_observations=next terminals=last masks=mask", None),
    "OGBench compact": (f"{COMMON} terminals=double_last valids=valid masks=mask", 0.5),
    "Stable Baselines": (f"{COMMON} next_observations=next dones=last timeouts=truncated", None),
    "DreamerV2": (f"{DREAMER} action=late_action is_terminal=late_terminated", 0),
    "DreamerV1": ("x=obs action=late_action reward=late_reward discount=discount ep=late_id", 0),
    "DreamerV3": (f"{DREAMER} action=action is_terminal=late_terminated", 0),
    "autoreset": (f"{COMMON} terminations=terminated truncations=truncated", 0),
    "autoreset next": (
        f"{COMMON} next_observations=next terminations=terminated truncations=truncated",
        0,
    ),
    "stable-worldmodel": (
        "proprio=obs action=action reward=late_reward terminated=late_terminated "
        "episode_idx=late_id step_idx=time episode_len=id",
        np.nan,
    ),
    "table": ("trial_id=id t=time obs=obs obs_next=next act=action reward=reward "
              "terminal=terminated", None),
}  # fmt: skip


def write_log(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".mat":
        scipy.io.savemat(path, arrays)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif path.suffix == ".parquet":
        pl.DataFrame(arrays).write_parquet(path)
    else:
        columns = {}
        for name, values in arrays.items():
            is_vector = values.ndim == 2
            columns |= (
                {f"{name}_{i}": values[:, i] for i in (0, 1)} if is_vector else {name: values}
            )
        data = pl.DataFrame(columns).write_csv(separator="\t" if path.suffix == ".tsv" else ",")
        path.write_bytes(gzip.compress(data.encode()) if path.suffix == ".gz" else data.encode())
    return path


def make_arrays(episodes, layout):
    mapping, padding = LAYOUTS[layout]
    parts = [
        make_step_columns(x, i) if padding is None else make_observation_columns(x, i, padding)
        for i, x in enumerate(episodes)
    ]
    pairs = (pair.split("=") for pair in mapping.split())
    return {name: np.concatenate([part[key] for part in parts]) for name, key in pairs}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_format_gives_the_same_transitions(tmp_path, layout):
    for seed, suffix in enumerate(("npz", "h5", "mat", "parquet", "csv", "tsv", "csv.gz")):
        episodes = generate_episodes(seed)
        expected = list_transitions(episodes)
        if layout == "D4RL":
            expected = drop_final_observations(expected, episodes)
        arrays = make_arrays(episodes, layout)
        options = {}
        if "sv" in suffix:  # Text tables have one column for each entry of a vector.
            if layout == "DreamerV1":
                continue
            if layout == "stable-worldmodel":
                options["observations"] = ["proprio_0", "proprio_1"]
        loaded = Episodes.load(write_log(tmp_path / f"log.{suffix}", arrays), **options)
        assert (len(loaded), list_transitions(loaded)) == (6, expected), suffix


@pytest.mark.parametrize("layout", ["D4RL v2", "Stable Baselines", "autoreset", "autoreset next"])
@pytest.mark.parametrize("environment_count", [1, 3])
@pytest.mark.parametrize("time_axis", [0, 1])
def test_either_axis_may_be_the_time(tmp_path, layout, environment_count, time_axis):
    episodes = generate_episodes(0, length=20)
    arrays = {
        name: np.moveaxis(x.reshape(environment_count, -1, *x.shape[1:]), 1, time_axis)
        for name, x in make_arrays(episodes, layout).items()
    }
    loaded = Episodes.load(write_log(tmp_path / "log.npz", arrays))
    assert (len(loaded), list_transitions(loaded)) == (6, list_transitions(episodes))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("has_next_observations", [False, True])
def test_resets_of_a_vector_environment_are_no_transitions(tmp_path, mode, has_next_observations):
    envs = gymnasium.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": mode})
    envs.action_space.seed(0)
    observations, rows = envs.reset(seed=0)[0], []
    for _ in range(150):
        actions = envs.action_space.sample()
        following, *outcome, _ = envs.step(actions)
        rows.append((observations, actions, *outcome, following))
        observations = following
    names = ["obs", "actions", "rewards", "terminations", "truncations", "next_obs"]
    arrays = {
        name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }
    if not has_next_observations:
        del arrays["next_obs"]
    episodes = Episodes.load(write_log(tmp_path / "log.npz", arrays), action_categories=2)
    terminated = [episode for episode in episodes if episode.terminated]
    assert len(terminated) == arrays["terminations"].sum()
    assert {x.has_final_observation for x in terminated if x.rewards.all()} >= {mode == "NextStep"}
    for episode in episodes:
        states = episode.observations[: len(episode) + episode.has_final_observation]
        np.testing.assert_allclose(np.diff(states[:, 0]), 0.02 * states[:-1, 1], atol=1e-6)


def test_stable_worldmodel_lengths_split_episodes(tmp_path):
    episodes = generate_episodes(0)
    arrays = make_arrays(episodes, "stable-worldmodel")
    lengths = np.bincount(arrays.pop("episode_idx"))
    arrays |= {"ep_len": lengths, "ep_offset": lengths.cumsum() - lengths}
    loaded = Episodes.load(write_log(tmp_path / "log.h5", arrays))
    assert list_transitions(loaded) == list_transitions(episodes)
    arrays["ep_len"] += 1
    with pytest.raises(InputError, match="'ep_len' must sum to"):
        Episodes.load(write_log(tmp_path / "log.h5", arrays))


def test_robomimic_groups_are_episodes(tmp_path):
    episodes = [Episode(x.observations, x.actions, x.rewards) for x in generate_episodes(0)]
    arrays = {"mask/train": np.array([b"demo_0"])}
    for index, episode in enumerate(episodes):
        group = {"actions": episode.actions, "rewards": episode.rewards, "states": episode.actions}
        group["dones"] = np.arange(len(episode)) >= len(episode) - 3
        for name, values in zip("xy", episode.observations.T, strict=True):
            group |= {f"obs/{name}": values[:-1], f"next_obs/{name}": values[1:]}
        arrays |= {f"data/demo_{index}/{name}": values for name, values in group.items()}
    path = write_log(tmp_path / "demo.h5", arrays)
    for names in (None, ["x", "y"], ["obs"], ["obs/x", "obs/y"]):
        loaded, summary = read_logs(path, observations=names)
        assert (len(loaded), list_transitions(loaded)) == (6, list_transitions(episodes))
        assert [(x.layout, x.episode_count) for x in summary.files] == [("robomimic", 6)]
        assert not summary.findings


def test_lerobot_root_directory_keeps_a_sparse_final_reward(tmp_path):
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta" / "info.json").write_text("{}")
    for index, episode in enumerate(generate_episodes(0)):
        columns = make_step_columns(episode, index)
        names = {"observation.state": "obs", "action": "action", "timestamp": "time"}
        names |= {"episode_index": "id", "next.reward": "last", "next.done": "last"}
        (directory := tmp_path / "data" / f"chunk-{index // 3:03}").mkdir(
            parents=True, exist_ok=True
        )
        write_log(directory / f"{index}.parquet", {name: columns[x] for name, x in names.items()})
    episodes = Episodes.load(tmp_path)
    assert episodes.spec.decision_seconds == 0.1
    outcomes = [(x.rewards.sum(), x.has_final_observation, x.terminated) for x in episodes]
    assert outcomes == [(1, False, False)] * 6


def test_shuffled_table_uses_its_next_observations(tmp_path):
    episodes = generate_episodes(0)
    arrays = make_arrays(episodes, "D4RL v2")
    order = np.random.default_rng(0).permutation(len(arrays["actions"]))
    loaded = Episodes.load(
        write_log(tmp_path / "log.csv", {k: x[order] for k, x in arrays.items()})
    )
    assert list_transitions(loaded) == list_transitions(episodes)


def test_large_coordinates_keep_their_resolution(tmp_path):
    observations = 4e6 + np.array([0.01, 0.02, 0.5, 0.51])
    arrays = {"obs": observations, "next_obs": observations + 0.01, "action": np.ones(4)}
    episodes = Episodes.load(write_log(tmp_path / "log.csv", arrays))
    offsets = [(x.observations[:, 0] - 4e6).round(6).tolist() for x in episodes]
    assert offsets == [[0.01, 0.02, 0.03], [0.5, 0.51, 0.52]]


@pytest.mark.parametrize("names", ["Trial No", "episodeIdx", "run_id", "rollout", "run,episode"])
def test_id_columns_split_episodes(tmp_path, names):
    constant = ",0" * names.count(",")
    rows = [f"{index // 2}{constant},{index},0" for index in range(4)]
    (tmp_path / "log.csv").write_text("\n".join([f"{names},obs,action", *rows]))
    episodes = Episodes.load(tmp_path / "log.csv")
    assert [x.observations[:, 0].tolist() for x in episodes] == [[0, 1], [2, 3]]


def test_columns_are_selected_by_index(tmp_path):
    (tmp_path / "log.csv").write_text("0,5,1\n0.5,6,2\n")
    episodes = Episodes.load(tmp_path / "log.csv", observations=[2], actions=["1"], time=0)
    assert (episodes.spec.observation_names, episodes.spec.decision_seconds) == (("column_2",), 0.5)
    assert (episodes[0].observations.tolist(), episodes[0].actions.tolist()) == ([[1], [2]], [[5]])


@pytest.mark.parametrize("header", ["q_deg,u", "q (°),u", "q,u\ndeg,V"])
def test_declared_degrees_become_radians(tmp_path, header):
    (tmp_path / "log.csv").write_text(f"{header}\n90,0\n180,1\n")
    with pytest.warns(UserWarning, match="from degrees to radians"):
        episodes = Episodes.load(tmp_path / "log.csv", observations=[0], actions=["u"], angles=[0])
    assert episodes[0].observations[:, 0] == pytest.approx([np.pi / 2, np.pi])


def test_every_file_of_a_directory_is_read_or_reported(tmp_path):
    (tmp_path / "old").mkdir()
    for name in ("a.csv", "b.txt", "c.json", ".d.csv", "old/e.csv"):
        (tmp_path / name).write_text("obs,action\n0,0\n1,1\n")
    (tmp_path / "f.csv").write_text("voltage,current\n0,0\n")
    (tmp_path / "g.txt").write_text("")
    with pytest.warns(UserWarning, match="Skipped") as caught:
        assert len(Episodes.load(tmp_path)) == 2
    for name in ("c.json", ".d.csv", "old", "f.csv", "g.txt"):
        assert str(tmp_path / name) in str(caught[0].message)


def test_flag_or_blank_column_with_an_id_name_is_no_id(tmp_path):
    rows = [f"{index // 5 % 2},,{index},0" for index in range(20)]
    (tmp_path / "log.csv").write_text("\n".join(["run,env,obs,action", *rows]))
    assert [len(episode) for episode in Episodes.load(tmp_path / "log.csv")] == [19]
