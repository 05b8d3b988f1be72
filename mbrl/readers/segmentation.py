"""Splitting rows into episodes. Whatever is not a transition is dropped and reported."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mbrl.episodes import Episode
from mbrl.errors import InputError
from mbrl.readers import alignment
from mbrl.readers.findings import Finding
from mbrl.readers.layouts import Layout
from mbrl.readers.rows import Rows, is_missing
from mbrl.readers.timing import check_steps, sort_rows
from mbrl.spaces import Array, Observation, assemble_observation
from mbrl.spec import Spec

RESET_RATIO = 3.0
"""How much longer than a typical step the mean step after an episode's end is, if it is a reset."""


@dataclass(frozen=True)
class Recording:
    """The episodes of one table or data set.

    Args:
        spec, episodes: the system and its episodes.
        time_step: in seconds if the unit is known, or else in the unit of the time column.
        locate: names the file and row of an observation, given its episode's index and its step.
        findings, notes: as in `LogSummary` and `FileSummary`.
    """

    spec: Spec
    episodes: list[Episode]
    time_step: float | None
    locate: Callable[[int, int], str]
    findings: list[Finding]
    notes: list[str]


def split_episodes(rows: Rows, layout: Layout) -> Recording:
    """Order and align `rows`, and split them at the ends of episodes, gaps and missing values."""
    if len(rows):
        rows = _align_rows(sort_rows(rows), layout)
    if not len(rows):
        rows.findings.append(Finding("no_rows", "dropped", 0, f"{rows.path}: no rows."))
        return Recording(rows.spec, [], None, lambda *_: "", rows.findings, rows.notes)
    _require_categories(rows)
    is_linked, is_final = _find_links(rows)
    # The time may jump after a row with no action, where an unmarked episode ends.
    step, time_faults = check_steps(rows, is_linked & ~is_missing(rows.actions))
    following = np.roll(rows.observations, -1, axis=0)
    terminated = rows.terminated

    if (next_observations := rows.next_observations) is None:
        next_observations, is_continued, is_observed = following, is_linked, is_linked
        is_candidate = is_linked | (_find_informative_ends(rows, is_linked) & ~is_final)
        # A termination in a row that starts no transition describes that row's observation.
        terminated = terminated | np.roll(terminated & ~is_candidate, -1)
        is_single = ~is_candidate & ~np.roll(is_linked, 1)
        rows.report_dropped(is_single, "episode", "of a single row")
    else:
        tolerances = [0 if name in rows.images else 1e-5 for name in rows.spec.observation_names]
        is_repeated = _compare_rows(next_observations, following, np.array(tolerances))
        is_observed = ~_find_overwritten_ends(rows, is_repeated)
        is_candidate = ~is_final & (is_observed | _find_informative_ends(rows, is_observed))
        is_continued = is_linked & is_repeated
        # The next row's time applies to a next observation only if that row repeats it.
        time_faults = {cause: is_fault & is_repeated for cause, is_fault in time_faults.items()}
    next_observations[~is_observed] = rows.observations[~is_observed]

    is_included = is_candidate
    for cause, is_fault in (_find_invalid_values(rows, next_observations) | time_faults).items():
        rows.report_dropped(is_included & is_fault, "transition", f"at {cause}")
        is_included = is_included & ~is_fault
    is_continued = is_continued & is_included & np.roll(is_included, -1)
    starts = np.flatnonzero(is_included & ~np.roll(is_continued, 1))
    lasts = np.flatnonzero(is_included & ~is_continued)

    seconds = step and rows.clock.convert_to_seconds(step)
    if step and not seconds and not rows.clock.declared_words:
        name = rows.clock.name
        rows.notes.append(f"{name!r} has no known unit. A name such as 'time_us' declares one.")
    spec, episodes = _build_episodes(
        rows, starts, lasts, next_observations[lasts], terminated[lasts], is_observed[lasts]
    )
    locations, last_row = rows.locations, len(rows) - 1
    return Recording(
        replace(spec, decision_seconds=seconds),
        episodes,
        seconds or step,
        lambda index, step: locations.format_row(min(int(starts[index]) + step, last_row)),
        rows.findings,
        rows.notes,
    )


def _align_rows(rows: Rows, layout: Layout) -> Rows:
    """Return rows in which each holds an observation, the action applied then and its reward."""
    is_linked = _find_links(rows)[0]
    if alignment.has_sparse_columns(rows, is_linked):
        rows = alignment.align_sparse_columns(rows, is_linked)
    elif rows.next_observations is None:
        rows = _shift_late_fields(rows, is_linked, layout)
    if len(rows) and alignment.has_uneven_sampling(rows, _find_id_links(rows) & ~rows.ended):
        rows = alignment.resample_evenly(rows, _find_links(rows)[0])
    return rows


def _find_id_links(rows: Rows) -> Array:
    """Return whether each row's successor has the same id and is not marked as a first row."""
    is_linked = np.arange(len(rows)) < len(rows) - 1
    if rows.episode is not None:
        is_linked &= rows.episode == np.roll(rows.episode, -1)
    return is_linked if rows.first is None else is_linked & ~np.roll(rows.first, -1)


def _find_links(rows: Rows) -> tuple[Array, Array]:
    """Return whether the next row is in the same episode, and whether a row is only its end [R].

    The row after a flagged action starts a new episode, unless it holds the final observation.
    """
    is_linked = _find_id_links(rows)
    is_closing = np.zeros(len(rows), bool)
    if (is_flagged := rows.ended & is_linked).any():
        has_no_action = is_missing(rows.actions)
        is_flagged &= ~has_no_action
        precedes_no_action = np.roll(has_no_action, -1)
        if precedes_no_action[is_flagged].all() or _has_autoreset_rows(rows, is_flagged):
            is_closing = is_flagged
        else:
            is_closing = is_flagged & precedes_no_action & np.roll(rows.ended, -1)
            if rows.episode is not None and rows.next_observations is None:
                # Under an id that spans several episodes, the last row may start another one.
                is_last = is_flagged & ~np.roll(is_linked, -1)
                is_closing |= is_last & (is_last.sum() * 2 >= is_flagged.sum())
    is_final = np.roll(is_closing, 1)
    return (is_linked & ~rows.ended & ~is_final) | is_closing, is_final


def _measure_steps(rows: Rows, selection: Array) -> float:
    """Return the mean length of the selected steps, relative to that of unflagged steps."""
    is_typical = _find_id_links(rows) & ~rows.ended & ~np.roll(rows.ended, 1)

    def compute_mean_change(is_selected: Array) -> Array:
        indices = np.flatnonzero(is_selected)[:2000]
        targets = rows.observations[(indices + 1) % len(rows)]
        if rows.next_observations is not None:
            targets = rows.next_observations[indices]
        changes = np.abs(targets - rows.observations[indices])
        for angle in rows.spec.angles:
            changes[:, angle] = np.abs((changes[:, angle] + np.pi) % (2 * np.pi) - np.pi)
        return np.nan_to_num(changes, posinf=0).sum(axis=0) / max(len(indices), 1)

    typical, selected = compute_mean_change(is_typical), compute_mean_change(selection)
    # A feature that changes only at resets, such as a goal, gives a large but finite ratio.
    scale = typical + 0.01 * selected
    ratios = selected[scale > 0] / scale[scale > 0]
    return float(ratios.mean()) if is_typical.any() and len(ratios) else 1.0


def _has_autoreset_rows(rows: Rows, is_flagged: Array) -> bool:
    """Return whether each flagged row is followed by the step in which a vector environment resets.

    That step starts at the final observation, ignores its action, has reward 0 and sets no flag.
    """
    is_successor = np.roll(is_flagged, 1)
    if rows.ended[is_successor].any():
        return False
    ratio = 2.0
    if rows.rewards is not None:
        if np.nan_to_num(rows.rewards[is_successor]).any():
            return False
        # Distances between frame indices mean nothing, so for images the rewards must decide.
        if rows.images and (rows.rewards[~is_successor] != 0).mean() > 0.9:
            ratio = 0.5
    if rows.next_observations is not None and not np.allclose(
        rows.next_observations[is_flagged], rows.observations[is_successor], equal_nan=True
    ):
        return False
    is_measurable = is_successor & (_find_id_links(rows) | (rows.next_observations is not None))
    successor_length = _measure_steps(rows, is_measurable) if is_measurable.any() else 1.0
    return successor_length > ratio * _measure_steps(rows, is_flagged)


def _find_overwritten_ends(rows: Rows, is_repeated: Array) -> Array:
    """Return the last rows [R] of episodes whose next observation is that after the reset."""
    is_suspect = rows.ended & is_repeated & _find_id_links(rows)
    if not is_suspect.any() or _measure_steps(rows, is_suspect) < RESET_RATIO:
        return np.zeros(len(rows), bool)
    rows.notes.append("The next observation of an episode's last row is the reset, and is unused.")
    return rows.ended if 2 * is_suspect.sum() > rows.ended.sum() else is_suspect


def _find_informative_ends(rows: Rows, is_observed: Array) -> Array:
    """Return the steps [R] that count without a next observation: terminations, sparse rewards."""
    is_informative = rows.terminated
    if (rewards := rows.rewards) is not None:
        if is_observed.sum() > 1 and not np.nan_to_num(rewards[is_observed]).any():
            is_informative = is_informative | (rewards != 0)
        is_informative = is_informative & ~np.isnan(rewards)
    return is_informative & ~is_missing(rows.actions)


def _shift_late_fields(rows: Rows, is_linked: Array, layout: Layout) -> Rows:
    """Move actions and rewards up by one row if each row holds those that led to it.

    The evidence is the position of the padding: in every first row, and not in every last row.
    """
    is_first = is_linked & ~np.roll(is_linked, 1)
    is_last = ~is_linked & np.roll(is_linked, 1)
    if rows.first is not None:  # The file may be a chunk that starts and stops within episodes.
        is_first &= rows.first
        is_last[-1] &= rows.ended[-1] or rows.first[0]
    if not layout.is_padded and is_first.sum() < 2:
        return rows

    def is_padding(values: Array) -> bool:
        return bool((np.isnan(values) | ((values == 0) & layout.is_padded)).all())

    def shift_up(values: Array) -> Array:
        shifted = np.roll(values, -1, axis=0).astype(np.result_type(np.float32, values))
        shifted[~is_linked] = np.nan
        return shifted

    actions, rewards, late_fields = rows.actions, rows.rewards, []
    ends_padded = is_padding(actions[is_last])
    starts_padded = is_first.any() and is_padding(actions[is_first])
    # A controller may well start with the action 0, but then its first step has a reward.
    if starts_padded and not np.isnan(actions[is_first]).all():
        starts_padded = rewards is not None and is_padding(rewards[is_first])
    if starts_padded and not ends_padded:
        actions, late_fields = shift_up(actions), ["action"]
    elif ends_padded and layout.is_padded:
        actions = np.where(is_last[:, None], np.nan, actions)
    if rewards is not None and is_padding(rewards[is_first]):
        is_expected = (
            late_fields or not layout.is_padded or (ends_padded and layout.has_late_rewards)
        )
        if is_expected and not (is_last.any() and np.isnan(rewards[is_last]).any()):
            rewards, late_fields = shift_up(rewards), [*late_fields, "reward"]
    if late_fields:
        text = f"Each row holds the {' and '.join(late_fields)} of the step before it."
        if layout.is_padded:
            rows.notes.append(text)
        else:
            message = f"{rows.path}: moved values up by one row, as first rows have none. {text}"
            rows.findings.append(
                Finding("action_offset", "repaired", int(is_linked.sum()), message)
            )
    return replace(rows, actions=actions, rewards=rewards)


def _compare_rows(first: Array, second: Array, tolerances: Array) -> Array:
    """Return the rows [R] that are equal up to a fraction of the change between two rows."""
    with np.errstate(invalid="ignore"):
        # A tolerance relative to the values alone would hide every step of a large coordinate.
        scales = np.minimum(np.abs(second), 1e3 * np.abs(second - np.roll(second, 1, axis=0)))
        return np.asarray((np.abs(first - second) <= tolerances * np.nan_to_num(scales)).all(1))


def _find_invalid_values(rows: Rows, next_observations: Array) -> dict[str, Array]:
    """Return by cause the rows [R] whose transition lacks a value that is finite in float32."""
    causes = {}
    for index, cause in enumerate(rows.defect_causes, 1):
        is_defect = np.asarray(rows.defects == index)
        causes[cause] = is_defect | (np.roll(is_defect, -1) & (rows.next_observations is None))
    limit = np.finfo(np.float32).max
    columns = [
        (rows.spec.observation_names, rows.observations),
        (rows.spec.observation_names, next_observations),
        (rows.spec.action_names, rows.actions),
    ]
    for names, values in columns:
        is_invalid = ~((values >= -limit) & (values <= limit))
        for index in np.flatnonzero(is_invalid.any(axis=0)).tolist():
            cause = f"a missing value in {names[index]!r}"
            causes[cause] = causes.get(cause, False) | is_invalid[:, index]
    if rows.rewards is not None:
        causes["a missing reward"] = ~(np.abs(rows.rewards) <= limit)
    return causes


def _require_categories(rows: Rows) -> None:
    """Raise `InputError` if a discrete action is neither missing nor one of its categories."""
    if (categories := rows.spec.action_categories) is None:
        return
    for name, values, count, low in zip(
        rows.spec.action_names, rows.actions.T, categories.counts, categories.offsets, strict=True
    ):
        is_invalid = np.isfinite(values) & ~np.isin(values, np.arange(low, low + count))
        if is_invalid.any():
            row = np.argmax(is_invalid)
            raise InputError(
                f"{rows.locations.format_row(row)}: with {count} action_categories, {name!r} must "
                f"be an integer from {low} to {low + count - 1}, not {values[row]:g}."
            )


def _build_episodes(
    rows: Rows,
    starts: Array,
    lasts: Array,
    final_observations: Array,
    terminated: Array,
    has_final_observation: Array,
) -> tuple[Spec, list[Episode]]:
    """Build the spec and the N episodes whose transitions are the rows `starts` to `lasts` [N]."""
    spec, actions, names = rows.spec, rows.actions, rows.spec.observation_names
    if categories := spec.action_categories:
        actions = np.where(np.isfinite(actions), actions, categories.offsets)
        actions = categories.encode(actions.reshape(-1, *categories.shape))
        spec = spec.with_discrete_actions(categories)
    with np.errstate(over="ignore"):  # Rows that overflow were dropped.
        actions = actions.astype(np.float32)
        rewards = None if rows.rewards is None else rows.rewards.astype(np.float32)
    # With the final observations inserted, every episode's observations are one slice.
    values = np.insert(rows.observations, lasts + 1, final_observations, axis=0)
    vector_indices = [index for index, name in enumerate(names) if name not in rows.images]
    if rows.images:
        spec = replace(
            spec,
            observation_names=tuple(names[index] for index in vector_indices),
            angles=tuple(vector_indices.index(angle) for angle in spec.angles),
        ).with_images({name: frames.shape[1:] for name, frames in rows.images.items()})

    def insert_images(part: Array) -> Observation:
        images = {
            name: x[part[:, names.index(name)].astype(int)] for name, x in rows.images.items()
        }
        return assemble_observation(images, part[:, vector_indices] if vector_indices else None)

    episodes = []
    columns = (x.tolist() for x in (starts, lasts + 1, terminated, has_final_observation))
    for index, (start, stop, is_terminated, has_final) in enumerate(zip(*columns, strict=True)):
        part = values[start + index : stop + index + 1]
        episodes.append(
            Episode.from_checked(
                insert_images(part) if rows.images else part,
                actions[start:stop],
                None if rewards is None else rewards[start:stop],
                is_terminated,
                has_final,
            )
        )
    return spec, episodes
