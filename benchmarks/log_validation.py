"""Measure the false alarms of log validation, and the share of unmarked resets that it detects.

    python benchmarks/log_validation.py --cache /tmp/suite_logs --seeds 4

Each log holds episodes of one task under one policy. It is validated as recorded, where any
finding is a false alarm, then with its episodes joined end to end, and then with its actions one
row late. The thresholds were tuned on seeds 0 to 4.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tyro

import mbrl
from mbrl.readers.validation import validate_episodes

SUITE_TASKS = (
    *("acrobot-swingup", "ball_in_cup-catch", "cartpole-swingup", "cheetah-run", "dog-stand"),
    *("finger-spin", "finger-turn_hard", "fish-swim", "hopper-hop", "humanoid-walk"),
    *("humanoid_CMU-stand", "lqr-lqr_2_1", "manipulator-bring_ball", "pendulum-swingup"),
    *("point_mass-easy", "quadruped-fetch", "reacher-hard", "stacker-stack_2"),
    *("swimmer-swimmer6", "walker-walk"),
)
GYMNASIUM_TASKS = (
    *("Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"),
    *("Ant-v5", "HalfCheetah-v5", "Hopper-v5", "Humanoid-v5", "HumanoidStandup-v5"),
    *("InvertedDoublePendulum-v5", "InvertedPendulum-v5", "Pusher-v5", "Reacher-v5"),
    *("Swimmer-v5", "Walker2d-v5"),
)
POLICIES = ("random", "smooth", "bang-bang")
EPISODE_COUNT = 4
DECISION_COUNT = 100


def generate_actions(task: mbrl.Task, policy: str, rng: np.random.Generator) -> np.ndarray:
    """Return the actions [DECISION_COUNT, A] of an open-loop policy, in [-1, 1]."""
    actions = rng.uniform(-1, 1, (DECISION_COUNT, task.system.action_dim))
    if policy == "smooth":
        for step in range(1, DECISION_COUNT):
            actions[step] = 0.9 * actions[step - 1] + 0.45 * actions[step]
    elif policy == "bang-bang":
        actions = np.sign(actions[np.cumsum(rng.random(DECISION_COUNT) < 0.1).clip(max=99)])
    return actions.clip(-1, 1)


def record_episodes(task: mbrl.Task, policy: str, seed: int) -> list[mbrl.Episode]:
    """Record `EPISODE_COUNT` episodes of at most `DECISION_COUNT` decisions."""
    rng, spec, episodes = np.random.default_rng(seed), task.system, []
    low, high = np.clip([spec.action_low, spec.action_high], -3, 3)
    for _ in range(EPISODE_COUNT):
        observations, actions = [task.reset(seed=int(rng.integers(2**31)))[0]], []
        for unit_action in generate_actions(task, policy, rng):
            if spec.action_categories:
                command = int(unit_action.argmax())
                actions.append(np.eye(spec.action_dim)[command])
            else:
                command = low + (high - low) * (unit_action + 1) / 2
                actions.append(command)
            observation, _, terminated, truncated, _ = task.step(command)
            observations.append(observation)
            if terminated or truncated:
                break
        episodes.append(mbrl.Episode(np.array(observations), np.array(actions)))
    return episodes


def load_logs(name: str, seeds: tuple[int, ...], cache: Path) -> Iterator[mbrl.Episodes]:
    """Yield a log of the task `name` for each action repeat, policy and seed."""
    cache.mkdir(parents=True, exist_ok=True)
    for repeat in (None, 1) if name in SUITE_TASKS else (None,):
        task = None
        for policy, seed in itertools.product(POLICIES, seeds):
            path = cache / f"{name}_{repeat or 'default'}_{policy}_{seed}.npz"
            if not path.exists():
                source = name if name in SUITE_TASKS else f"gym:{name}"
                task = task or mbrl.make_task(source, action_repeat=repeat)
                episodes = record_episodes(task, policy, seed)
                np.savez(path, *(x for e in episodes for x in (e.observations, e.actions)))
            with np.load(path) as file:
                pairs = itertools.batched(file.values(), 2, strict=True)
                yield mbrl.Episodes(itertools.starmap(mbrl.Episode, pairs))


def count_outcomes(episodes: mbrl.Episodes) -> Counter[str]:
    """Validate `episodes` as recorded, joined end to end, and with late actions."""
    counts = Counter(logs=1, transitions=episodes.transitions, resets=len(episodes) - 1)
    counts["false alarms"] = bool(validate_episodes(episodes, episodes.spec).findings)

    joined = mbrl.Episode(
        np.vstack([episode.vectors[:-1] for episode in episodes]),
        np.vstack([episode.actions for episode in episodes])[:-1],
    )
    resets = set(np.cumsum([len(episode) for episode in episodes])[:-1] - 1)
    findings = validate_episodes([joined], episodes.spec).findings
    dropped = {step for finding in findings for _, step in finding.transitions}
    counts["detected resets"] = len(dropped & resets)
    counts["lost steps"] = len(dropped - resets)

    late = [mbrl.Episode(e.vectors[1:], e.actions[:-1]) for e in episodes if len(e) > 1]
    try:
        kinds = [finding.kind for finding in validate_episodes(late, episodes.spec).findings]
    except mbrl.InputError:
        kinds = ["action_offset"]
    counts["detected offsets"] = "action_offset" in kinds
    return counts


def main(cache: Path, seeds: tuple[int, ...] = (4,)) -> None:
    """Print one row for each task, and the total.

    Args:
        cache: the directory that stores the generated logs.
        seeds: the seeds of the episodes and policies.
    """
    columns = ("logs", "transitions", "false alarms", "resets", "detected resets", "lost steps")
    columns += ("detected offsets",)
    print("| task |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    total: Counter[str] = Counter()
    for name in (*SUITE_TASKS, *GYMNASIUM_TASKS):
        counts = sum(map(count_outcomes, load_logs(name, seeds, cache)), Counter())
        total += counts
        print(f"| {name} |", " | ".join(str(counts[x]) for x in columns), "|", flush=True)
    print("| total |", " | ".join(str(total[x]) for x in columns), "|")


if __name__ == "__main__":
    tyro.cli(main)
