"""Sources with different rates or jitter are aligned by time."""

import numpy as np
import polars as pl
import pytest
import scipy.io

from mbrl import Episodes, InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = {"observations": ["x"], "actions": ["u"]}


def write_table(path, **columns):
    pl.DataFrame(columns).write_csv(path)
    return path


def simulate_integrator(actions):
    return np.append(0, np.cumsum(0.1 * actions))[:-1]


def assert_integrator(episodes, gain=0.1):
    for episode in episodes:
        changes = np.diff(episode.observations[:, 0])
        np.testing.assert_allclose(changes, gain * episode.actions[:, 0], atol=1e-6)


DELAYS = {
    "uniform": lambda rng: rng.uniform(-0.35, 0.35, 600),
    "exponential": lambda rng: rng.exponential(0.25, 600),
    "rare": lambda rng: rng.normal(0, 0.01, 600) + 0.9 * np.pad(rng.random(598) < 0.12, 1),
    "accumulating": lambda rng: rng.uniform(-0.4, 0.4, 600).cumsum(),
}


@pytest.mark.parametrize("kind", DELAYS)
def test_jitter_keeps_every_transition_and_gaps_split(tmp_path, kind):
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, 600)
    columns = {
        "time": 0.02 * np.sort(np.arange(600) + DELAYS[kind](rng)),
        "x": simulate_integrator(actions),
        "u": actions,
    }
    episodes = Episodes.load(write_table(tmp_path / "log.csv", **columns), **NAMES)
    assert episodes.transitions == 599
    assert episodes.spec.decision_seconds == pytest.approx(0.02, rel=0.04)
    assert_integrator(episodes)
    columns = {name: np.delete(values, [300, 301, 302]) for name, values in columns.items()}
    with pytest.warns(UserWarning, match=r"dropped [12] transitions? at a gap.*line 30[01]"):
        assert_integrator(Episodes.load(write_table(tmp_path / "log.csv", **columns), **NAMES))


@pytest.mark.parametrize("arrival_period", [1.27, 2, 2.2, 4])
def test_samples_that_arrive_in_bursts_are_steps(tmp_path, arrival_period):
    actions = np.random.default_rng(0).uniform(-1, 1, 400)
    time = 0.02 * arrival_period * np.ceil(np.arange(400) / arrival_period)
    states = simulate_integrator(actions)
    episodes = Episodes.load(
        write_table(tmp_path / "a.csv", time=time, x=states, u=actions), **NAMES
    )
    write_table(tmp_path / "a.csv", time=time, x=states)
    write_table(tmp_path / "b.csv", time=time + 1e-4, u=actions)
    for loaded in (episodes, Episodes.load(tmp_path, **NAMES)):
        assert loaded.transitions == 399
        assert loaded.spec.decision_seconds == pytest.approx(0.02, rel=0.02)
        assert_integrator(loaded)


@pytest.mark.parametrize("offsets", [(0, 0), (0, 50)])
def test_repeated_or_interleaved_rows_are_no_bursts(tmp_path, offsets):
    time = np.arange(100).repeat(2)
    path = write_table(tmp_path / "log.csv", time=time, x=time + np.tile(offsets, 100), u=time)
    with pytest.raises(InputError, match="no regular step"):
        Episodes.load(path, **NAMES)


def test_uneven_samples_of_a_smooth_signal_are_resampled(tmp_path):
    time = np.random.default_rng(0).exponential(0.02, 500).clip(max=0.06).cumsum()
    path = write_table(tmp_path / "log.csv", time=time, x=3 * time, u=np.ones(500))
    episodes = Episodes.load(path, **NAMES)
    assert episodes.transitions == 499
    assert_integrator(episodes, 3 * episodes.spec.decision_seconds)


@pytest.mark.parametrize("is_one_table", [False, True])
@pytest.mark.parametrize(("state_stride", "command_stride"), [(1, 1), (1, 5), (4, 1)])
def test_topics_are_joined_by_time(tmp_path, is_one_table, state_stride, command_stride):
    commands = np.random.default_rng(0).uniform(-1, 1, 200 // command_stride)
    states = simulate_integrator(commands.repeat(command_stride))
    stamps = 1_700_000_000_000_000_001 + 4_000_000 * np.arange(200)
    tables = [
        pl.DataFrame({"%time": stamps, "x": states})[::state_stride],
        pl.DataFrame({"%time": stamps[::command_stride] + 100_000, "u": commands}),
    ]
    if is_one_table:
        tables = [pl.concat(tables, how="diagonal").sort("%time")]
    for index, table in enumerate(tables):
        table.write_csv(tmp_path / f"{index}.csv")
    episodes = Episodes.load(tmp_path, **NAMES)
    assert episodes.transitions == 200 // state_stride - 1
    assert episodes.spec.decision_seconds == 0.004 * state_stride
    assert_integrator(episodes, 0.1 * state_stride)


def test_angles_are_interpolated_along_the_shorter_arc(tmp_path):
    time = np.arange(40.0)
    heading_time = np.arange(-0.25, 40, 0.5)
    write_table(tmp_path / "a.csv", time=time, x=time, u=np.ones(40))
    write_table(tmp_path / "b.csv", time=heading_time, yaw=np.angle(np.exp(1j * heading_time)))
    episodes = Episodes.load(tmp_path, observations=["yaw", "x"], actions=["u"], angles=["yaw"])
    expected = np.c_[np.angle(np.exp(1j * time)), time]
    np.testing.assert_allclose(episodes[0].observations, expected, atol=1e-9)


def test_gap_in_a_periodic_command_splits_but_an_event_holds(tmp_path):
    time = np.arange(60.0)
    write_table(tmp_path / "state.csv", time=time, x=0.1 * time)
    write_table(tmp_path / "command.csv", time=np.delete(time, range(20, 30)), u=np.ones(50))
    with pytest.warns(UserWarning, match="10 transitions at a missing value in 'u'"):
        assert [len(x) for x in Episodes.load(tmp_path, **NAMES)] == [20, 29]
    write_table(tmp_path / "command.csv", time=[0, 2, 30, 31, 45], u=[1, 2, 3, 4, 5])
    (episode,) = Episodes.load(tmp_path, **NAMES, validate=False)
    assert episode.actions[:, 0].tolist() == np.repeat([1, 2, 3, 4, 5], [2, 28, 1, 14, 14]).tolist()


def test_flights_with_overlapping_clocks_are_joined_separately(tmp_path):
    stamps = 5_000_000 + 4_000 * np.arange(50)
    for flight in (1, 2):
        actions = np.random.default_rng(flight).uniform(-1, 1, 50)
        states = simulate_integrator(actions)
        times = {"timestamp": stamps, "timestamp_sample": stamps}
        write_table(tmp_path / f"{flight}_rates_0.csv", **times, value=states)
        write_table(tmp_path / f"{flight}_motors_0.csv", timestamp=stamps + 50, value=actions)
    episodes = Episodes.load(tmp_path, observations=["rates/value"], actions=["motors/value"])
    assert ([len(x) for x in episodes], episodes.spec.decision_seconds) == ([49, 49], 0.004)
    assert_integrator(episodes)


def test_topics_that_cannot_be_joined_are_refused(tmp_path):
    write_table(tmp_path / "state.csv", time=[0, 1], x=[0, 1])
    write_table(tmp_path / "command.csv", time=[5, 6], u=[0, 1])
    with pytest.raises(InputError, match="times do not overlap"):
        Episodes.load(tmp_path, **NAMES)
    write_table(tmp_path / "state2.csv", time=[5, 6], x=[0, 1])
    with pytest.raises(InputError, match="1 with 'u' and 2 with 'x'"):
        Episodes.load(tmp_path, **NAMES)


def test_date_and_time_columns_are_combined(tmp_path):
    dates = ["2024-03-04", "2024-03-05", "2024-03-05", "2024-03-05", "2024-03-12"]
    times = ["23:00:00", "00:00:00", "01:00:00", "02:00:00", "03:00:00"]
    path = write_table(tmp_path / "log.csv", Date=dates, Time=times, x=range(5), u=[0] * 5)
    with pytest.warns(UserWarning, match="1 transition at a gap"):
        episodes = Episodes.load(path, **NAMES)
    assert (episodes.transitions, episodes.spec.decision_seconds) == (3, 3600)


def test_randomly_missing_values_are_not_a_slower_rate(tmp_path):
    is_known = np.random.default_rng(0).random(200) < 0.5
    time = np.arange(200.0)
    path = write_table(tmp_path / "log.csv", time=time, x=np.where(is_known, time, np.nan), u=time)
    with pytest.warns(UserWarning, match="a missing value in 'x'"):
        episodes = Episodes.load(path, **NAMES)
    expected_count = (is_known[:-1] & is_known[1:]).sum()
    assert (episodes.transitions, episodes.spec.decision_seconds) == (expected_count, 1)


def test_rows_without_actions_may_end_episodes_of_one_step(tmp_path):
    path = write_table(tmp_path / "log.csv", time=[0, 1] * 9, x=[0, 1] * 9, u=[1, None] * 9)
    with pytest.warns(UserWarning, match="8 transitions at a missing value in 'u'"):
        assert [len(episode) for episode in Episodes.load(path, **NAMES)] == [1] * 9


@pytest.mark.parametrize(("frequency", "resolution"), [(30, 0.01), (40, 0.01), (20, 1 / 64)])
def test_rounded_timestamps_keep_every_transition(tmp_path, frequency, resolution):
    actions = np.random.default_rng(0).uniform(-1, 1, 300)
    time = resolution * np.round(np.arange(300) / frequency / resolution)
    columns = {"time": time, "x": simulate_integrator(actions), "u": actions}
    episodes = Episodes.load(write_table(tmp_path / "log.csv", **columns), **NAMES)
    assert episodes.transitions == 299
    assert episodes.spec.decision_seconds == pytest.approx(1 / frequency, rel=0.002)
    columns = {name: np.delete(values, 100) for name, values in columns.items()}
    with pytest.warns(UserWarning, match="dropped 1 transition at a gap"):
        assert_integrator(Episodes.load(write_table(tmp_path / "log.csv", **columns), **NAMES))


def test_errors_give_durations_between_dates_in_seconds(tmp_path):
    time = [f"2024-01-31 12:00:{second:02}" for second in (0, 1, 4, 11, 30)]
    with pytest.raises(InputError, match="from 1 s to 19 s"):
        Episodes.load(write_table(tmp_path / "log.csv", time=time, x=range(5), u=range(5)), **NAMES)


def test_indexed_columns_are_selected_by_their_common_name(tmp_path):
    columns = {"millis": [0, 20, 40], "x[0]": [1, 2, 3], "x[1]": [4, 5, 6], "u": [7, 8, 9]}
    episodes = Episodes.load(write_table(tmp_path / "log.csv", **columns), **NAMES)
    assert episodes[0].observations.tolist() == [[1, 4], [2, 5], [3, 6]]
    assert episodes.spec.decision_seconds == 0.02


@pytest.mark.parametrize(
    "names",
    [
        NAMES,
        {"observations": ["rig.x"], "actions": ["rig.u"]},
        {"observations": ["data[0]", "data[1]"], "actions": ["data[2]"]},
    ],
)
def test_matlab_matrices_are_transposed_or_indexed(tmp_path, names):
    actions = np.random.default_rng(0).uniform(-1, 1, 40)
    states = simulate_integrator(actions)[:, None] * [1, 2]
    variables = {"x": states.T, "u": actions[:-1], "data": np.c_[states, actions]}
    scipy.io.savemat(tmp_path / "log.mat", variables | {"rig": {"x": states, "u": actions}})
    (episode,) = Episodes.load(tmp_path / "log.mat", **names)
    np.testing.assert_array_equal(episode.observations, states)
    np.testing.assert_allclose(episode.actions[:, 0], actions[:-1], atol=1e-6)


def test_matrices_with_an_ambiguous_first_axis_are_refused(tmp_path):
    np.savez(tmp_path / "log.npz", x=np.ones((3, 41)), u=np.ones((3, 40)))
    with pytest.raises(InputError, match=r"\[features, steps\] or \[episodes, steps\]"):
        Episodes.load(tmp_path / "log.npz", **NAMES)
