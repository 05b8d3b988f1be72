import json
import re
import subprocess
import sys
import warnings
from datetime import datetime, timedelta

import gymnasium
import h5py
import minari
import numpy as np
import polars as pl
import pytest
from fixtures.environments import ConstantEnv, make_image_space
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

from mbrl import Episode, Episodes, InputError, Spec, make_task
from mbrl.experiments.collection.collector import stack_observations
from mbrl.readers.formats import MAX_BYTES
from mbrl.storage.run_config import Component, ControllerConfig, RunConfig
from mbrl.storage.run_directory import RunDirectory

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COLUMN_NAMES = {"observations": ["angle", "Speed"], "actions": ["torque"]}
TABLE = """\
episode,time,angle,speed,torque,reward,note
a,0.0,0.5,10,-1.5,1,x
a,0.5,1.5,11,2,2,x
a,1.0,2.5,12,,,x
b,0.0,-0.5,20,0.25,3,x
b,0.5,-1.5,21,,,x
"""


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "log.csv").write_bytes(text.encode())
        return Episodes.load(tmp_path / "log.csv", **options)

    return load


def make_timed_log(times, name="time", separator=","):
    """Make a table whose observation and action are the index of their row."""
    rows = [(name, "obs", "action"), *((time, i, i) for i, time in enumerate(times))]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def list_first_features(episodes):
    return [episode.observations[:, 0].tolist() for episode in episodes]


def get_contents(episodes):
    names = ("observations", "actions", "rewards", "terminated")
    values = [[np.asarray(getattr(x, name)).tolist() for name in names] for x in episodes]
    return episodes.spec, values


def test_table_loads_values_and_names(load):
    assert get_contents(load(TABLE, **COLUMN_NAMES, angles=["angle"], action_repeat=2)) == (
        Spec(("angle", "Speed"), ("torque",), (-1.5,), (2.0,), (0,), 2, 0.5),
        [
            [[[0.5, 10], [1.5, 11], [2.5, 12]], [[-1.5], [2]], [1, 2], False],
            [[[-0.5, 20], [-1.5, 21]], [[0.25]], [3], False],
        ],
    )


def select_lines(*order):
    return "".join(TABLE.splitlines(keepends=True)[line] for line in (0, *order))


EQUIVALENT_TABLES = {
    "semicolons": TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "decimal commas": TABLE.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d)\.(\d+)", r'"\1,\2"', TABLE),
    "capitals": TABLE.upper(),
    "title": 'Rig 7" angle,,\nspeed,fast\n\n' + TABLE,
    "empty rows": TABLE.replace("\n", "\n\n  \n,,,,,,\n"),
    "byte-order mark": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "carriage returns": TABLE.replace("\n", "\r"),
    "spaces": TABLE.replace(",", " , "),
    "comment header": "# " + TABLE,
    "minus signs": TABLE.replace("-", "\N{MINUS SIGN}"),
    "line breaks in notes": TABLE.replace("x", '"x,\ny"'),
    "exponents": re.sub(r"(\d)\.(\d),", r"\1\2E-01,", TABLE),
    "short rows": TABLE.replace(",,,x", ""),
    "interleaved": select_lines(1, 4, 2, 5, 3),
    "out of order": select_lines(3, 5, 1, 4, 2),
}


@pytest.mark.parametrize("form", EQUIVALENT_TABLES)
def test_table_dialects_load_identically(load, form):
    assert get_contents(load(EQUIVALENT_TABLES[form], **COLUMN_NAMES)) == get_contents(
        load(TABLE, **COLUMN_NAMES)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("11", "#DIV/0!"), "line 3, column 'speed': '#DIV/0!' is not a number"),
        ("Title\n\n" + TABLE.replace("x", '"x\ny"').replace("12", "12 rpm"), "line 8.*'12 rpm'"),
        (TABLE.replace("11", '"1,100"'), "line 3.*'1,100' can be read in more than one way"),
        (
            EQUIVALENT_TABLES["decimal commas"].replace("11", "1.100"),
            "line 3.*'1.100' can be read in more",
        ),
        (TABLE.replace("2,2,x", '2,2,"x'), "line 3, has a stray quote"),
        (TABLE.replace("a,0.5", ",0.5"), "line 3, column 'episode': '' names no episode"),
        (TABLE.replace("note", "angle"), "2 columns called 'angle'"),
        ("Title\n" + TABLE.replace("speed", "rpm"), "no column 'Speed'. It has 'episode', 'time'"),
        (TABLE.splitlines()[0], "no rows"),
        ("", "is empty"),
    ],
)
def test_ambiguous_table_is_refused_with_its_line(load, text, message):
    with pytest.raises(InputError, match=f"(?s)log.csv.*{message}"):
        load(text, **COLUMN_NAMES)


def test_row_with_extra_cells_is_dropped(load):
    with pytest.warns(UserWarning, match="dropped 2 transitions at a row with extra cells"):
        episodes = load(TABLE.replace("1.5,11", "1,5,11"), **COLUMN_NAMES)
    assert list_first_features(episodes) == [[-0.5, -1.5]]


def test_actions_that_are_missing_in_all_first_rows_move_up(load):
    with pytest.warns(UserWarning, match="holds the action and reward of the step before"):
        episodes = load("episode,obs,action,reward\n1,0,,\n1,1,5,7\n2,2,,\n2,3,6,8")
    assert get_contents(episodes)[1] == [
        [[[0], [1]], [[5]], [7], False],
        [[[2], [3]], [[6]], [8], False],
    ]


def test_fraction_after_many_integers_is_not_truncated(load):
    assert load("obs,action\n" + "1,1\n" * 40_000 + "0.4,\n")[0].observations[-1] == 0.4


def test_default_column_names_are_recognized(load):
    episodes = load("action,obs_10,obs_2,T,other\n1,2,3,0,a\n,4,5,2,b\n")
    assert episodes.spec == Spec(("obs_2", "obs_10"), ("action",), (1,), (1,), (), 1, 2)
    with pytest.raises(InputError, match=r"It has 'episode', 'time', 'angle'.*observations=\["):
        load(TABLE)
    assert list_first_features(load("T,action\n20,1\n19,1\n", observations="T")) == [[20, 19]]
    assert list_first_features(load(make_timed_log([3, 1, 7]), time="")) == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_bounds": (1, -1)}, "'torque' has 1.0 and -1.0"),
        ({"action_bounds": ([0, 0], [1, 1])}, "one for each of 'torque'"),
        ({"angles": ["tilt"]}, "Choose from: angle, Speed"),
        ({"actions": ["angle"]}, "'angle' is named twice"),
        ({"actions": ["ANGLE"]}, "one column for two"),
        ({"observations": [0.5]}, "by its name or index"),
        ({"reward": "cost"}, "no column 'cost'"),
    ],
)
def test_invalid_arguments_are_refused(load, options, message):
    with pytest.raises(InputError, match=message):
        load(TABLE, **COLUMN_NAMES | options)


def test_action_bounds_broadcast(load):
    spec = load("obs,act_0,act_1\n0,1,2\n1,,\n", action_bounds=(-3, [3, 4])).spec
    assert (spec.action_low, spec.action_high) == ((-3, -3), (3, 4))


@pytest.mark.parametrize(
    ("text", "expected", "terminated"),
    [
        ("obs,action,terminated\n0,1,0\n1,1,1\n2,,\n3,1,0\n4,1,0", [[0, 1, 2], [3, 4]], [1, 0]),
        ("obs,action,terminated\n0,1,no\n1,1,TRUE\n2,1,\n3,1,no", [[0, 1, 1], [2, 3]], [1, 0]),
        ("ep,obs,action,terminated\n1,0,1,1\n1,1,0,0\n2,2,1,0\n2,3,,1", [[0, 1], [2, 3]], [1, 1]),
        ("obs,action,truncated\n0,1,0\n1,1,1\n2,1,0\n3,1,0", [[0, 1], [2, 3]], [0, 0]),
        ("obs,action,done\n0,1,0\n1,1,1\n2,1,0\n3,1,1", [[0, 1], [2, 3]], [0, 0]),
    ],
)
def test_flags_end_episodes(load, text, expected, terminated):
    episodes = load(text)
    assert (list_first_features(episodes), [episode.terminated for episode in episodes]) == (
        expected,
        terminated,
    )


@pytest.mark.parametrize(
    ("times", "expected", "note"),
    [
        ([0, 1.04, 2, 5, 6, 7], [[0, 1, 2], [3, 4, 5]], r"1 transition at a gap.*\(from line 4\)"),
        ([0, 1, 2, 2, 3], [[0, 1, 2], [3, 4]], "1 transition at a gap or an uneven step in 'time'"),
        ([0, 1, "", 3, 4], [[0, 1], [3, 4]], "2 transitions at a missing value in 'time'"),
        ([0, 1, 2, 0, 1], [[0, 1, 2], [3, 4]], "1 transition at a restart of 'time'"),
    ],
)
def test_time_discontinuities_split_the_episode(load, times, expected, note):
    with pytest.warns(UserWarning, match=f"log.csv: dropped {note}") as caught:
        episodes = load(make_timed_log(times))
    assert (list_first_features(episodes), episodes.spec.decision_seconds) == (expected, 1)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([0, 1, 3, 7, 7.5, 15], "'time' has no regular step"),
        ([0, 0, 1, 1, 2, 2], "'time' has no regular step"),
        ([0, 0.01, 1, 1.01, 2, 2.01], "'time' has no regular step"),
        ([0, 1, 2, 3, 1.5, 2.5], "line 6: 'time' runs backwards"),
        (["01/02/2024", "02/02/2024", "03/02/2024"], "line 3.*'02/02/2024' may have the day or"),
        (["2024-01-01", "2024-01-02", "Total"], "line 4.*'Total' is not a time"),
        ([45355.5 + minute / 1440 for minute in range(4)], "seconds or a spreadsheet's date"),
    ],
)
def test_ambiguous_time_is_refused(load, times, message):
    with pytest.raises(InputError, match=message):
        load(make_timed_log(times))


TIMESTAMPS = [datetime(2024, 1, 31, 23, 59) + timedelta(seconds=30 * i) for i in range(4)]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%dT%H:%M:%S+01:00",
        "%Y/%m/%d %H:%M:%S,000",
        "%d.%m.%Y %H:%M:%S",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%d %b %Y %H:%M:%S",
    ],
)
def test_dates_convert_to_seconds(load, form):
    dated = load(
        make_timed_log([timestamp.strftime(form) for timestamp in TIMESTAMPS], separator=";")
    )
    assert get_contents(dated) == get_contents(load(make_timed_log([0, 30, 60, 90])))


@pytest.mark.parametrize(
    ("name", "times", "seconds"),
    [
        ("Time (ms)", [0, 20, 40], 0.02),
        ("step", [0, 1, 2], None),
        ("timestamp", [1.7e9 + i / 20 for i in range(21)], 0.05),
        ("timestamp", [1.7e12, 1.7e12 + 50], 0.05),
        ("timestamp", [1_700_000_000_123_456_789 + 10**7 * i for i in range(99)], 0.01),
        ("timestamp", [21_000_000, 21_010_000], None),
        ("timestamp", [1_700_000_000, 1_700_003_600], 3600),
        ("%time", [21_000_000, 31_000_000], 0.01),
        ("time", ["9:59:59.5", "10:00:00", "10:00:00.5"], 0.5),
        ("time", ["2024-03-31T01:30:00+01:00", "2024-03-31T03:30:00+02:00"], 3600),
    ],
)
def test_time_column_determines_decision_seconds(load, name, times, seconds):
    assert load(make_timed_log(times, name)).spec.decision_seconds == seconds


@given(
    st.lists(
        st.tuples(
            st.integers(0, 2),
            st.sampled_from(["", "", "", "", "obs", "action", "reward", "time", "row"]),
        ),
        max_size=40,
    )
)
def test_exactly_the_valid_transitions_are_loaded(tmp_path_factory, samples):
    # A long episode without faults determines the time step.
    rows, counts, faults = [], [0, 0, 0, 0], {}
    for episode, fault in [(3, "")] * 40 + samples:
        value = 100 * episode + counts[episode]
        row = {"episode": episode, "time": counts[episode] / 10}
        row |= {"obs": value, "action": -value, "reward": 2 * value}
        counts[episode] += 1
        faults[value] = fault
        if fault != "row":
            rows.append({name: None if name == fault else x for name, x in row.items()})
    path = tmp_path_factory.mktemp("log") / "log.csv"
    pl.DataFrame(rows).write_csv(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        episodes = Episodes.load(path)
    actual = [
        tuple(step)
        for episode in episodes
        for step in np.c_[
            episode.observations[:-1], episode.actions, episode.rewards, episode.observations[1:]
        ]
    ]
    valid_values = [
        x for x in faults if not faults[x] and faults.get(x + 1) in ("", "action", "reward")
    ]
    assert sorted(actual) == [(x, -x, 2 * x, x + 1) for x in sorted(valid_values)]
    pairs = len(rows) - len({row["episode"] for row in rows})
    reported = re.findall(r"dropped (\d+) transition", "".join(str(w.message) for w in caught))
    assert len(caught) <= 1 and sum(map(int, reported)) == pairs - len(actual)


def test_files_are_read_in_natural_order_and_never_joined(tmp_path):
    for number in (10, 2, 1):
        (tmp_path / f"run{number}.CSV").write_text(f"t,obs,action\n0,{number},0\n1,0,1\n")
    assert list_first_features(Episodes.load(tmp_path)) == [[1, 0], [2, 0], [10, 0]]
    assert list_first_features(Episodes.load([tmp_path / "run2.CSV", str(tmp_path)]))[:2] == [
        [2, 0],
        [1, 0],
    ]
    (tmp_path / "slow.csv").write_text(make_timed_log([0, 2, 4]))
    with pytest.raises(InputError, match=r"step of 1, but .*slow.csv has 2"):
        Episodes.load(tmp_path)
    (tmp_path / "slow.csv").write_text("obs_0,obs_1,action\n0,0,0\n1,1,1")
    with pytest.raises(InputError, match=r"slow.csv has 'obs_0', 'obs_1'"):
        Episodes.load(tmp_path)


def test_parquet_loads_like_csv_and_with_list_columns(load, tmp_path):
    path = tmp_path / "log [1].parquet"
    pl.read_csv(TABLE.encode()).write_parquet(path)
    assert get_contents(Episodes.load(path, **COLUMN_NAMES)) == get_contents(
        load(TABLE, **COLUMN_NAMES)
    )
    vectors = {"q": [[0, 1], [2, 3], [4, 5], [6, 7]], "action": [[1.0], [2.0], [3.0], None]}
    pl.DataFrame({"timestamp": TIMESTAMPS, **vectors}).reverse().write_parquet(path)
    assert get_contents(Episodes.load(path, observations=["q"])) == (
        Spec(("q[0]", "q[1]"), ("action",), (1,), (3,), decision_seconds=30),
        [[vectors["q"], vectors["action"][:3], None, False]],
    )


@pytest.fixture(params=["npz", "hdf5"])
def load_arrays(request, tmp_path):
    def load_arrays(options=None, **arrays):
        path = tmp_path / f"log.{request.param}"
        if request.param == "npz":
            np.savez(path, **arrays)
        else:
            with h5py.File(path, "w") as file:
                file.update(arrays)
        return Episodes.load(path, **options or {})

    return load_arrays


ARRAYS = {"observations": np.arange(6.0)[:, None] * [1, -1], "actions": np.arange(6.0)[:, None]}


def test_d4rl_layout_splits_at_terminals_and_timeouts(load_arrays):
    d4rl = ARRAYS | {"rewards": np.arange(6), "terminals": np.eye(6)[1], "timeouts": np.eye(6)[3]}
    episodes = load_arrays(**d4rl)
    assert episodes.spec.observation_names == ("observation[0]", "observation[1]")
    assert list_first_features(episodes) == [[0, 1, 1], [2, 3], [4, 5]]
    assert [episode.has_final_observation for episode in episodes] == [False, True, True]
    assert episodes[0].rewards.tolist() == [0, 1]
    assert [episode.terminated for episode in episodes] == [True, False, False]
    # The last step starts at a state other than the end of the step before it.
    next_observations = np.array([1, 10, 3, 30, 40, 50])[:, None] * [1, -1]
    episodes = load_arrays(**d4rl, next_observations=next_observations)
    assert list_first_features(episodes) == [[0, 1, 10], [2, 3, 30], [4, 40], [5, 50]]
    assert [episode.rewards.tolist() for episode in episodes] == [[0, 1], [2, 3], [4], [5]]
    assert [episode.terminated for episode in episodes] == [True, False, False, False]


def test_transition_over_a_time_gap_is_dropped(load_arrays):
    next_observations = ARRAYS["observations"] + [1, -1]
    with pytest.warns(UserWarning, match=r"1 transition at a gap.*\(from row 2\)"):
        episodes = load_arrays(
            **ARRAYS, next_observations=next_observations, time=[0, 1, 2, 4, 5, 6]
        )
    assert list_first_features(episodes) == [[0, 1, 2], [3, 4, 5, 6]]


def test_ogbench_terminals_are_not_terminations(load_arrays):
    episodes = load_arrays(**ARRAYS, terminals=np.array([0, 0, 1, 0, 0, 1], bool))
    assert list_first_features(episodes) == [[0, 1, 2], [3, 4, 5]]
    assert not any(episode.terminated for episode in episodes) and not episodes.has_rewards


def test_arrays_may_have_an_episode_axis(load_arrays):
    episode = load_arrays(observations=np.arange(3), actions=np.ones((2, 1)), terminated=True)
    assert get_contents(episode)[1] == [[[[0], [1], [2]], [[1], [1]], None, True]]
    batch = load_arrays(observations=np.arange(6).reshape(2, 3, 1), actions=np.ones((2, 2, 1)))
    assert list_first_features(batch) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(InputError, match=r"'actions' has shape \(3, 1\).* 6 rows"):
        load_arrays(**ARRAYS | {"actions": np.ones((3, 1))})
    with pytest.raises(InputError, match="An image of 'observations' must be uint8"):
        load_arrays(**ARRAYS | {"observations": np.ones((6, 4, 4, 3))})


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "log.npz", **ARRAYS | {"actions": np.array([{}] * 6)})
    with pytest.raises(InputError, match=r"log.npz.*Object arrays cannot be loaded"):
        Episodes.load(tmp_path / "log.npz")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz", "h5", "xlsx"])
def test_damaged_file_is_named_in_the_error(tmp_path, suffix):
    (tmp_path / f"log.{suffix}").write_bytes(np.random.default_rng(0).bytes(500))
    with pytest.raises(InputError, match=f"log.{suffix}"):
        Episodes.load(tmp_path / f"log.{suffix}")


@pytest.mark.parametrize("virtual", [False, True])
def test_hdf5_links_to_other_files_are_refused(tmp_path, virtual):
    (other := tmp_path / "other").write_bytes(bytes(48))
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file["actions"] = ARRAYS["actions"]
        if virtual:
            layout = h5py.VirtualLayout((6,), "f8")
            layout[:] = h5py.VirtualSource(tmp_path / "gone.h5", "observations", (6,))
            file.create_virtual_dataset("observations", layout)
        else:
            file.create_dataset("observations", (6,), "f8", external=[(other, 0, 48)])
    with pytest.raises(InputError, match=r"log\.h5: 'observations' is virtual or external"):
        Episodes.load(tmp_path / "log.h5")


def test_oversized_file_is_refused_before_reading(tmp_path):
    with (tmp_path / "log.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with h5py.File(tmp_path / "log.h5", "w") as file:
        for name in ARRAYS:
            file.create_dataset(name, (10**10, 2), "f4", chunks=True)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="the limit for one file is 8 GiB"):
            Episodes.load(path)
        path.unlink()


def test_minari_loads_by_id_or_path_without_its_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    box = gymnasium.spaces.Box
    buffers = [
        EpisodeBuffer(
            observations={"pose": np.arange(6.0).reshape(3, 2), "goal": np.full((3, 1), 9.0)},
            actions=np.array([[0.5], [1.0]]),
            rewards=[1.0, 2.0],
            terminations=[False, terminated],
            truncations=[False, not terminated],
        )
        for terminated in (True, False)
    ]
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            "rig/test-v0",
            buffers,
            observation_space=gymnasium.spaces.Dict(
                {"goal": box(-9, 9, (1,)), "pose": box(-9, 9, (2,))}
            ),
            action_space=box(-2, 3, (1,)),
        )
    directory = tmp_path / "rig" / "test-v0"
    for path in ("rig/test-v0", directory):
        assert get_contents(Episodes.load(path)) == (
            Spec(("goal", "pose[0]", "pose[1]"), ("action",), (-2,), (3,)),
            [[[[9, 0, 1], [9, 2, 3], [9, 4, 5]], [[0.5], [1]], [1, 2], end] for end in (1, 0)],
        )
    assert list_first_features(Episodes.load(directory, observations=["pose"])) == [[0, 2, 4]] * 2
    with pytest.raises(InputError, match="no file, directory or local Minari data set"):
        Episodes.load("rig/test-v1")
    metadata = json.loads((directory / "data" / "metadata.json").read_text())
    # Importing the environment that the data set names would fail.
    missing_env = gymnasium.envs.registration.EnvSpec("Rig-v0", "no_such_module:Rig")
    metadata["env_spec"] = metadata["eval_env_spec"] = missing_env.to_json()
    (directory / "data" / "metadata.json").write_text(json.dumps(metadata))
    assert len(Episodes.load(directory)) == 2
    (directory / "data" / "metadata.json").write_text(json.dumps(metadata)[:60])
    with pytest.raises(InputError, match=r"metadata\.json is damaged"):
        Episodes.load("rig/test-v0")
    del metadata["action_space"]
    (directory / "data" / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="does not state its spaces"):
        Episodes.load(directory)


def write_run(directory, spec, episodes, stored_episode_count):
    run, component = RunDirectory(directory), Component("unused")
    components = dict.fromkeys(("model", "objective", "planner"), component)
    controller = ControllerConfig(0, "cpu", "auto", "auto")
    run.write_config(
        RunConfig(command="train", seed=0, spec=spec, controller=controller, **components)
    )
    for index, episode in enumerate(episodes):
        run.write_episodes([episode], index)
    run.write_checkpoint({}, [{"stored_episodes": stored_episode_count}])


def test_run_directory_loads_dict_observations_and_discrete_actions(tmp_path):
    spec = Spec(("x", "y"), ()).with_discrete_actions(3).with_images({"camera": (2, 2, 1)})
    images = np.arange(8, dtype=np.uint8).reshape(2, 2, 2, 1)
    observations = {"camera": images, "vector": np.array([[1, 2], [3, 4]])}
    write_run(tmp_path, spec, Episodes([Episode(observations, [2], [1])], spec), 1)
    episodes = Episodes.load(tmp_path, action_categories=3)
    assert (episodes.spec, episodes[0].actions.tolist()) == (spec, [[0, 0, 1]])
    np.testing.assert_equal(episodes[0].observations, observations)
    for names, expected in [
        (["camera"], images),
        (["y", "x"], [[2, 1], [4, 3]]),
        (["camera", "y"], {"camera": images, "vector": [[2], [4]]}),
    ]:
        np.testing.assert_equal(
            Episodes.load(tmp_path, observations=names)[0].observations, expected
        )
    with pytest.raises(InputError, match=r"action_categories is \[2\], but .* \[3\] values"):
        Episodes.load(tmp_path, action_categories=2)


def test_run_directory_loads_the_episodes_of_its_checkpoint(tmp_path):
    spec = Spec(("x", "tilt"), ("u",), (-1,), (1,), (1,), 4, 0.04)
    episodes = [Episode([[i, 1], [2, 3]], [[0.5]], [1], terminated=i == 0) for i in range(3)]
    write_run(tmp_path, spec, episodes, 2)
    assert get_contents(Episodes.load(tmp_path)) == get_contents(Episodes(episodes[:2], spec))
    assert Episodes.load(tmp_path, observations=["tilt"]).spec.angles == (0,)
    with pytest.raises(InputError, match="action repeat of 4, not 2"):
        Episodes.load(tmp_path, action_repeat=2)


def test_loading_a_table_imports_no_large_library(tmp_path):
    (tmp_path / "log.csv").write_text(make_timed_log([0, 1]))
    modules = {"torch", "mujoco", "matplotlib", "h5py", "minari"}
    code = (
        f"import mbrl, sys; mbrl.Episodes.load('log.csv'); assert not {modules} & {{*sys.modules}}"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_action_categories_encode_integer_columns(load, load_arrays):
    episodes = load("obs,action\n0,2\n1,0\n2,\n", action_categories=3)
    assert episodes.spec == Spec(("observation",), ()).with_discrete_actions(3)
    assert episodes[0].actions.tolist() == [[0, 0, 1], [1, 0, 0]]
    arrays = {"observations": np.arange(3), "actions": np.array([[2, 0], [0, 1]])}
    episodes = load_arrays({"action_categories": [3, 2]}, **arrays)
    assert episodes[0].actions.tolist() == [[0, 0, 1, 1, 0], [1, 0, 0, 0, 1]]
    assert load_arrays({"action_categories": 3}, **arrays).spec.action_categories.counts == (3, 3)


@pytest.mark.parametrize(
    ("action", "options", "message"),
    [
        (3, {}, "line 3: with 3 action_categories, 'action' .* 0 to 2, not 3"),
        (0.5, {}, "from 0 to 2, not 0.5"),
        (-1, {}, "from 0 to 2, not -1"),
        (1, {"action_categories": [3, 2]}, "2 counts, but .* 1 action columns"),
        (1, {"action_categories": 0}, "action_categories must be"),
        (1, {"action_bounds": (0, 1)}, "Discrete actions take no action_bounds"),
    ],
)
def test_invalid_discrete_actions_are_refused(load, action, options, message):
    with pytest.raises(InputError, match=message):
        load(f"obs,action\n0,2\n1,{action}\n2,\n", **{"action_categories": 3} | options)


def test_arrays_hold_images_of_any_size_beside_vectors(load_arrays):
    frames = np.random.default_rng(0).integers(256, size=(7, 5, 9, 1), dtype=np.uint8)
    episodes = load_arrays(observations=frames, actions=ARRAYS["actions"])
    assert episodes.spec.image == (5, 9, 1)
    assert np.array_equal(episodes[0].observations, frames)

    x = np.arange(7.0)
    arrays = {"camera": frames[:-1], "next_camera": frames[1:], "x": x[:-1], "next_x": x[1:]}
    episodes = load_arrays({"observations": ["camera", "x"]}, actions=ARRAYS["actions"], **arrays)
    assert (episodes.spec.observation_names, len(episodes)) == (("x",), 1)
    np.testing.assert_equal(episodes[0].observations, {"camera": frames, "vector": x[:, None]})


NESTED_SPACE = spaces.Dict(
    x=spaces.Box(-9, 9, (2, 2)),
    gear=spaces.Discrete(3),
    arm=spaces.Dict(z=spaces.Box(-9, 9), modes=spaces.MultiDiscrete([2, 3], start=[1, 0])),
)


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (NESTED_SPACE, spaces.Discrete(3, start=-1)),
        (spaces.Tuple([spaces.Discrete(4), spaces.Box(-9, 9)]), spaces.MultiDiscrete([3, 2])),
        (spaces.Discrete(5), spaces.Box(-1, 2, (2,))),
        (make_image_space(4, 6, 3), spaces.Discrete(2)),
        (spaces.Dict(x=spaces.Box(-9, 9), camera=make_image_space(4, 6, 3)), spaces.Box(-1, 1)),
    ],
)
def test_minari_converts_spaces_as_tasks_do(tmp_path, monkeypatch, observation_space, action_space):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    observation_space.seed(0), action_space.seed(0)
    observations = [observation_space.sample() for _ in range(4)]
    actions = np.array([action_space.sample() for _ in range(3)])
    buffer = EpisodeBuffer(
        observations=concatenate(
            observation_space, observations, create_empty_array(observation_space, 4)
        ),
        actions=actions,
        rewards=[0.0] * 3,
        terminations=[False] * 3,
        truncations=[False, False, True],
    )
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            "spaces-v0", [buffer], observation_space=observation_space, action_space=action_space
        )
    episodes = Episodes.load("spaces-v0")
    tasks = [make_task(ConstantEnv(observation_space, x, action_space)) for x in observations]
    assert episodes.spec == tasks[0].system
    categories = episodes.spec.action_categories
    assert np.array_equal(
        episodes[0].actions, categories.encode(actions) if categories else actions
    )
    expected = stack_observations([task.reset()[0] for task in tasks])
    np.testing.assert_equal(episodes[0].observations, expected)


def test_last_line_may_omit_its_action(load):
    assert list_first_features(load("obs,action\n0,1\n1,1\n2\n")) == [[0, 1, 2]]
