from dataclasses import replace

import numpy as np
import pytest

import mbrl
from mbrl.readers.validation import validate_episodes


def run_validation(*episodes, angles=()):
    spec = replace(mbrl.Episodes(episodes).spec, angles=angles)
    return validate_episodes(episodes, spec)


def get_dropped_steps(result):
    return sorted(step for finding in result.findings for _, step in finding.transitions)


def simulate_cart(rng, step_count=80, actions=None, delay=0):
    """Return positions and velocities [T + 1, 2] and the forces [T, 1] of a damped cart."""
    actions = rng.uniform(-1, 1, (step_count, 1)) if actions is None else actions
    states = [np.array([rng.uniform(-3, 3), 0.0])]
    for (force,) in np.vstack([np.zeros((delay, 1)), actions])[: len(actions)]:
        velocity = 0.9 * states[-1][1] + 0.2 * force
        states.append(np.array([states[-1][0] + 0.05 * velocity, velocity]))
    return np.array(states), actions


def simulate_ball(rng, step_count=300):
    """Return the height, velocity and noisy contact force of a bouncing ball, and its thrust."""
    actions, states = rng.uniform(-1, 1, (step_count, 1)), [np.array([2.0, 0.0, 0.0])]
    for (thrust,) in actions:
        height, velocity, force = *states[-1][:2], 0.0
        for _ in range(10):
            velocity += 0.002 * (thrust - 9.8)
            height += 0.002 * velocity
            if height < 0 and velocity < 0:
                velocity, force = -0.7 * velocity, -85 * velocity
        states.append(np.array([height, velocity, force + 0.01 * rng.standard_normal()]))
    return np.array(states), actions


def join_rollouts(rollouts):
    states = np.vstack([states[:-1] for states, _ in rollouts])
    return mbrl.Episode(states, np.vstack([actions for _, actions in rollouts])[:-1])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("features", [[0], [0, 1]])
@pytest.mark.parametrize("step_count", [6, 40])
def test_joined_episodes_are_split_at_resets(rng, features, step_count):
    rollouts = [simulate_cart(rng, step_count) for _ in range(4)]
    rollouts = [
        (x[:, features] + [10 * i, 0][: len(features)], u) for i, (x, u) in enumerate(rollouts)
    ]
    result = run_validation(join_rollouts(rollouts))
    assert result.origins == [(0, index * step_count) for index in range(4)]
    for episode, (states, actions) in zip(result.episodes, rollouts, strict=True):
        assert np.array_equal(episode.observations, states[:-1])
        assert episode.actions == pytest.approx(actions[:-1])
    assert "validate=False" in result.findings[0].message


def test_reset_in_final_observation_drops_last_transition(rng):
    states, actions = simulate_cart(rng)
    states[-1] = [9, 0]
    assert get_dropped_steps(run_validation(mbrl.Episode(states, actions))) == [79]


def test_split_keeps_flags_of_last_part_only(rng):
    joined = join_rollouts(
        [(np.add(x, [10 * i, 0]), u) for i, (x, u) in enumerate([simulate_cart(rng)] * 2)]
    )
    episode = mbrl.Episode(
        np.vstack([joined.observations, joined.observations[-1]]),
        np.vstack([joined.actions, [0]]),
        np.arange(160),
        terminated=True,
        has_final_observation=False,
    )
    parts = run_validation(episode).episodes
    assert [(x.terminated, x.has_final_observation, x.rewards[-1]) for x in parts] == [
        (False, True, 78),
        (True, False, 159),
    ]


@pytest.mark.parametrize(
    ("row", "value", "expected"),
    [
        (30, [50.0, None], [29, 30]),
        (30, [None, 9999.0], [29, 30]),
        (30, [0.1, 5000.0], [29, 30]),
        (80, [50.0, None], [79]),
        (0, [50.0, None], [0]),
    ],
)
def test_corrupt_cells_drop_adjacent_transitions(rng, row, value, expected):
    states, actions = simulate_cart(rng)
    states[:, 0] += 5000
    states[row] = [old if new is None else new for old, new in zip(states[row], value, strict=True)]
    assert get_dropped_steps(run_validation(mbrl.Episode(states, actions))) == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [(slice(50, None), range(49, 80)), (slice(20, 30), range(19, 30)), (slice(10), range(10))],
)
def test_unwritten_rows_are_dropped(rng, rows, expected):
    states, actions = simulate_cart(rng)
    states[:, 0] += 8
    states[rows], actions[rows] = 0, 0
    assert get_dropped_steps(run_validation(mbrl.Episode(states, actions))) == list(expected)


def test_unwritten_episodes_are_dropped(rng):
    written = mbrl.Episode(*simulate_cart(rng))
    assert run_validation(written, mbrl.Episode(np.zeros((81, 2)), np.zeros((80, 1)))).episodes == [
        written
    ]


def generate_clean_logs(rng):
    """Yield names, states and actions of logs whose every transition is a step."""
    states, actions = simulate_cart(rng, 300)
    other_states, _ = simulate_cart(rng, 300)
    steps = np.arange(301)
    ball, thrusts = simulate_ball(rng)
    yield "impacts", ball[:, :2], thrusts
    yield "force peaks", ball, thrusts
    yield "impacts, velocity only", ball[:, 1:2], thrusts
    yield "impacts at a long step", ball[::5, :2], thrusts[::5]
    yield "one impact", ball[:45], thrusts[:44]
    for stop in range(30, 36):
        yield "final impact", ball[: stop + 1], thrusts[:stop]
    phase = 0.1 * steps + states[:, 0]
    yield "wrapping radians", phase[:, None] % (2 * np.pi), actions
    yield "wrapping degrees", np.degrees(phase[:, None]) % 360 - 180, actions
    quaternions = np.stack([np.cos(phase), *np.outer([0.6, 0.48, 0.64], np.sin(phase))], axis=1)
    yield "quaternion sign", quaternions * np.sign(quaternions[:, 1:2]), actions
    yield "one-hot", np.c_[states, np.eye(3)[steps // 50 % 3]], actions
    yield "switch", np.c_[steps // 70 % 2, steps % 97 == 5], actions
    yield "target", np.c_[states, rng.normal(size=(7, 3))[steps // 50]], actions
    yield "teleport", np.c_[states, other_states + [5, 0] * (steps[:, None] > 150)], actions
    yield "noise", rng.normal(size=(301, 3)), actions
    yield "heavy tails", np.c_[states, rng.standard_t(3, 301)], actions
    yield "integers", rng.integers(0, 3, (301, 2)), rng.integers(0, 2, (300, 1))
    yield "periodic", np.c_[steps % 3, steps % 2], steps[1:, None] % 3
    yield "fast oscillation", np.c_[np.sin(1.3 * steps), np.cos(1.3 * steps)], actions
    yield "short", np.array([[0.0], [0.1], [50.0]]), actions[:2]
    yield (
        "rest at 0",
        np.r_[np.zeros((20, 2)), states - states[0]],
        np.r_[np.zeros((20, 1)), actions],
    )
    doses = np.where(steps[1:, None] % 60 == 30, 5.0, 0) + 0.01 * actions
    yield "doses", np.r_[[[0.0]], doses.cumsum(axis=0)], doses
    setpoints = rng.uniform(-1, 1, (8, 1))[steps // 40]
    yield "fast actuator", setpoints + 0.001 * rng.normal(size=(301, 1)), setpoints[1:]
    yield "copied action", np.c_[states[:-1], actions], actions[:-1]
    for delay in (1, 3):
        yield "delay", *simulate_cart(rng, 300, delay=delay)
    for gains in ([0.8, 0, 0], [0.5, 0.2, 0], [0.2, 0.05, 0.1], [0.7, 0.1, 0.1]):
        levels, commands, integral = [1.0, 1.0], [], 0.0
        for noise in rng.normal(size=300):
            integral += levels[-1]
            commands.append(-np.dot(gains, [levels[-1], integral, levels[-1] - levels[-2]]))
            levels.append(0.9 * levels[-1] + commands[-1] + noise)
        yield f"PID {gains}", np.c_[levels[1:]], np.c_[commands]


@pytest.mark.parametrize("seed", range(3))
def test_clean_logs_have_no_findings(seed):
    results = [
        (name, run_validation(mbrl.Episode(states, actions)))
        for name, states, actions in generate_clean_logs(np.random.default_rng(seed))
    ]
    assert [(name, x.findings[0].kind) for name, x in results if x.findings] == []


@pytest.mark.parametrize("features", [[0], [0, 1]])
@pytest.mark.parametrize("hold_count", [1, 8])
def test_late_actions_and_rewards_are_moved_up(rng, features, hold_count):
    actions = rng.uniform(-1, 1, (200 // hold_count, 1)).repeat(hold_count, axis=0)
    states = simulate_cart(rng, actions=actions)[0][:, features]
    result = run_validation(mbrl.Episode(states[1:], actions[:-1], np.arange(199)))
    (episode,) = result.episodes
    assert [(x.kind, x.outcome) for x in result.findings] == [("action_offset", "repaired")]
    assert np.array_equal(episode.observations, states[1:-1])
    assert episode.actions == pytest.approx(actions[1:-1])
    assert episode.rewards.tolist() == list(range(1, 199))


def test_late_smooth_actions_are_reported(rng):
    actions = np.convolve(rng.normal(size=300), 0.8 ** np.arange(20), "valid")[:, None]
    states, _ = simulate_cart(rng, actions=actions)
    (finding,) = run_validation(mbrl.Episode(states[1:], actions[:-1])).findings
    assert (finding.kind, finding.outcome) == ("action_offset", "kept")


@pytest.mark.parametrize("environment_count", [2, 5, 16])
def test_interleaved_environments_are_refused(rng, environment_count):
    rollouts = [simulate_cart(rng) for _ in range(environment_count)]
    states, actions = (
        np.stack(x, axis=1)[:80].reshape(80 * environment_count, -1)
        for x in zip(*rollouts, strict=True)
    )
    with pytest.raises(
        mbrl.InputError, match=f"between {environment_count} environments.*episode="
    ):
        run_validation(mbrl.Episode(states, actions[:-1]))


def test_angles_in_degrees_are_refused_or_reported(rng):
    steps, actions = np.arange(1001)[:, None], rng.uniform(-1, 1, (1000, 1))
    for degrees in (90 * np.sin(0.3 * steps), steps % 360):
        with pytest.raises(mbrl.InputError, match="must be in radians"):
            run_validation(mbrl.Episode(degrees, actions), angles=(0,))
    slow = mbrl.Episode(45 * np.sin(0.02 * steps), actions)
    assert [x.kind for x in run_validation(slow, angles=(0,)).findings] == ["angle_units"]
    assert not run_validation(mbrl.Episode(0.3 * steps, actions), angles=(0,)).findings


def test_steps_lost_to_rounding_are_refused_or_reported(rng):
    actions = rng.uniform(0, 1, (300, 1))
    positions = np.r_[[[0.0]], 0.1 * actions.cumsum(axis=0)]
    assert not run_validation(mbrl.Episode(4e6 + positions, actions)).findings
    with pytest.raises(mbrl.InputError, match=r"resolution of 0\.25.*float32"):
        run_validation(mbrl.Episode((4e6 + positions).astype(np.float32), actions))
    (finding,) = run_validation(mbrl.Episode((47 + 1e-4 * positions).round(4), actions)).findings
    assert (finding.kind, finding.outcome) == ("rounding", "kept")


@pytest.mark.parametrize("name", ["hopper-hop", "pendulum-swingup", "gym:Hopper-v5"])
def test_simulated_contacts_pass_and_resets_are_detected(rng, name):
    task, rollouts = mbrl.make_task(name, action_repeat=1), []
    for seed in range(4):
        states, actions, is_done = [task.reset(seed=seed)[0]], [], False
        while not is_done and len(actions) < 60:
            actions.append(rng.uniform(-1, 1, task.system.action_dim))
            state, _, is_done, _, _ = task.step(actions[-1])
            states.append(state)
        rollouts.append((np.array(states), np.array(actions)))
    assert not run_validation(*(mbrl.Episode(*rollout) for rollout in rollouts)).findings
    resets = np.cumsum([len(actions) for _, actions in rollouts[:-1]]) - 1
    dropped = get_dropped_steps(run_validation(join_rollouts(rollouts)))
    assert set(dropped) <= set(resets)
    assert len(dropped) >= 2


def test_consecutive_parts_of_one_recording_have_no_findings(rng):
    states, actions = simulate_ball(rng)
    parts = [mbrl.Episode(states[i : i + 11, :2], actions[i : i + 10]) for i in range(0, 300, 10)]
    assert run_validation(*parts).findings == []


def test_resets_under_feedback_control_are_detected(rng):
    rollouts = []
    for _ in range(4):
        states, actions = [np.array([3.0, 0.0])], rng.normal(0, 0.3, (60, 1))
        for action in actions:
            angle, velocity = states[-1]
            action -= 3 * angle + 0.8 * velocity
            velocity += 0.05 * (3 * action[0] - 10 * np.sin(angle))
            states.append(np.array([angle + 0.05 * velocity, velocity]))
        rollouts.append((np.array(states), actions))
    assert get_dropped_steps(run_validation(join_rollouts(rollouts))) == [59, 119, 179]


@pytest.mark.parametrize(
    ("start", "stop", "value", "expected"),
    [(30, 33, -9999, range(29, 33)), (0, 20, 0, range(20)), (75, 81, 0, range(74, 80))],
)
def test_repeated_sentinel_values_are_dropped(rng, start, stop, value, expected):
    states, actions = simulate_cart(rng)
    states[:, 0] += 5e6
    states[start:stop, 0] = value
    assert get_dropped_steps(run_validation(mbrl.Episode(states, actions))) == list(expected)
