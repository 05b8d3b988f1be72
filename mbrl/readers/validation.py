"""Stage 3 of the reader: checks of transitions against the data, whatever the format."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mbrl.episodes import Episode
from mbrl.errors import InputError
from mbrl.readers.causality import detect_action_offset, find_interleaving_stride
from mbrl.readers.continuity import find_discontinuities
from mbrl.readers.findings import OPT_OUT_HINT, Finding
from mbrl.readers.padding import find_sentinel_rows, find_unwritten_rows
from mbrl.readers.plausibility import check_angle_units, check_resolution
from mbrl.readers.trajectory import Trajectory
from mbrl.spaces import Array, assemble_observation
from mbrl.spec import Spec

_CAUSES = {
    "unwritten_rows": "at rows of zeros that were never written",
    "sentinel": "at a repeated value far outside its feature's range, as in a sensor dropout",
    "discontinuity": "in which most features jump, as at an unmarked reset",
    "glitch": "at a value far from those of the adjacent rows, as in a cut or shifted cell",
}
_OFFSET_OUTCOMES: dict[str, tuple[Literal["repaired", "kept"], str]] = {
    "certain": (
        "repaired",
        "Moved the actions and rewards up by one row, because each observation already shows the "
        "effect of the action in its own row.",
    ),
    "possible": (
        "kept",
        "The actions explain the step into their row better than the step out of it. Unless a "
        "controller computed them from that step, they are logged one row late: move them up.",
    ),
}


@dataclass(frozen=True)
class ValidationResult:
    """The episodes that passed validation.

    Args:
        episodes: the input episodes, repaired and split at the dropped transitions.
        origins: for each of them, the index of its input episode and its first step there.
        findings: what was dropped, repaired or noticed. Empty for a clean log.
    """

    episodes: list[Episode]
    origins: list[tuple[int, int]]
    findings: list[Finding]


def format_location(episode_index: int, step: int) -> str:
    """Name an observation by its indices."""
    return f"episode {episode_index}, step {step}"


def validate_episodes(
    episodes: Sequence[Episode],
    spec: Spec,
    locate: Callable[[int, int], str] = format_location,
) -> ValidationResult:
    """Check that every transition is a step of the system.

    Args:
        episodes: the episodes of all files of one system.
        spec: the system, with its feature names and declared angles.
        locate: names the file and row of `episodes[episode_index].observations[step]`.

    Returns:
        The episodes without the transitions that are no steps, and the findings.

    Raises:
        InputError: if a fault affects the whole log and has no certain repair.
    """
    origins = [(index, 0) for index in range(len(episodes))]
    if not episodes or not spec.has_vector:
        return ValidationResult(list(episodes), origins, [])
    trajectory = Trajectory.from_episodes(episodes)
    findings: list[Finding] = []

    def drop_transitions(kind: str, rows: Array) -> None:
        if not len(rows):
            return
        trajectory.is_transition[rows] = False
        transitions = trajectory.locate_rows(rows)
        count = "1 transition" if len(rows) == 1 else f"{len(rows):,} transitions"
        location = f"{'from' if len(rows) == 1 else 'the first from'} {locate(*transitions[0])}"
        message = f"Dropped {count} {_CAUSES[kind]} ({location}). {OPT_OUT_HINT}"
        findings.append(Finding(kind, "dropped", len(rows), message, tuple(transitions)))

    drop_transitions("unwritten_rows", find_unwritten_rows(trajectory, spec))
    drop_transitions("sentinel", find_sentinel_rows(trajectory))
    if stride := find_interleaving_stride(trajectory):
        location = locate(int(np.diff(trajectory.starts).argmax()), 0)
        raise InputError(
            f"The rows from {location} alternate between {stride} environments: an observation "
            f"continues {stride} rows later, not in the next row. "
            "Name a column that identifies the environment with episode=, or store arrays "
            f"[steps, {stride}, ...]. {OPT_OUT_HINT}"
        )
    # Degrees that wrap would otherwise be taken for jumps.
    findings += check_angle_units(trajectory, spec)
    discontinuities = find_discontinuities(trajectory, spec)
    drop_transitions("discontinuity", discontinuities.jumps)
    drop_transitions("glitch", discontinuities.glitches)
    findings += check_resolution(trajectory, spec)

    offset = detect_action_offset(trajectory)
    if offset:
        outcome, message = _OFFSET_OUTCOMES[offset]
        count = int(trajectory.is_transition.sum())
        findings.append(Finding("action_offset", outcome, count, f"{message} {OPT_OUT_HINT}"))
    dropped = [transition for finding in findings for transition in finding.transitions]
    if not dropped and offset != "certain":
        return ValidationResult(list(episodes), origins, findings)
    return ValidationResult(*_split_episodes(episodes, dropped, offset == "certain"), findings)


def _split_episodes(
    episodes: Sequence[Episode], dropped: list[tuple[int, int]], has_late_actions: bool
) -> tuple[list[Episode], list[tuple[int, int]]]:
    """Split `episodes` at the `dropped` transitions, and return the parts with their origins."""
    dropped_steps = defaultdict(list)
    for episode_index, step in sorted(dropped):
        dropped_steps[episode_index].append(step)
    parts, origins = [], []
    for index, episode in enumerate(episodes):
        for previous, stop in itertools.pairwise([-1, *dropped_steps[index], len(episode)]):
            start, is_last = previous + 1, stop == len(episode)
            if has_late_actions:
                # The last action belongs to the row of the final observation, which has none.
                part = _slice_episode(episode, start, stop - is_last, 1, is_last=False)
            else:
                part = _slice_episode(episode, start, stop, 0, is_last=is_last)
            if part is not None:
                parts.append(part)
                origins.append((index, start))
    return parts, origins


def _slice_episode(
    episode: Episode, start: int, stop: int, offset: int, *, is_last: bool
) -> Episode | None:
    """Return the transitions `start:stop`, with the actions and rewards of `offset` rows later."""
    if stop <= start:
        return None
    if stop - start == len(episode):
        return episode
    observations = {name: x[start : stop + 1] for name, x in episode.observation_parts.items()}
    steps = slice(start + offset, stop + offset)
    return Episode(
        assemble_observation(observations, None),
        episode.actions[steps],
        None if episode.rewards is None else episode.rewards[steps],
        # A late termination flag is in the last row, as the late action is.
        episode.terminated
        and steps.stop == len(episode)
        and (is_last or not episode.has_final_observation),
        episode.has_final_observation or not is_last,
    )


def find_time_axis(observations: Array) -> int | None:
    """Return the axis, 0 or 1, along which `observations` [N, M, ...] are continuous.

    Returns:
        None if the data do not show it, as with noise or an axis of length 1.
    """
    if min(observations.shape[:2]) < 2:
        return None
    block = observations[:256, :256]
    block = block.reshape(*block.shape[:2], -1)[..., :256].astype(np.float64)
    # Along time, an entry is nearer to its neighbour than along the axis of episodes.
    with np.errstate(all="ignore"):
        steps = [np.abs(np.diff(block, axis=axis)) for axis in (0, 1)]
        means = [np.nansum(x, axis=(0, 1)) / np.isfinite(x).sum(axis=(0, 1)) for x in steps]
        log_ratios = np.log(means[0] / means[1])
    # A feature that is constant along an axis may be a goal or a clock, so it is no evidence.
    log_ratios = log_ratios[np.isfinite(log_ratios)]
    if not log_ratios.size or abs(log_ratios.mean()) < np.log(1.5) + 2 / np.sqrt(
        block[..., 0].size
    ):
        return None
    return int(log_ratios.mean() > 0)
