"""Episodes from data sets that declare their own boundaries and spaces: Minari and runs."""

from dataclasses import replace

import numpy as np

from mbrl.episodes import Episode
from mbrl.readers.findings import Finding
from mbrl.readers.formats import LogTable
from mbrl.readers.segmentation import Recording
from mbrl.spaces import Array, assemble_observation


def read_stored_episodes(tables: list[LogTable], *, use_rewards: bool) -> Recording:
    """Build the episodes of the `tables` from `decode_dataset`, split at non-finite values."""
    path, spec = tables[0].path, tables[0].spec
    assert spec is not None
    episodes, origins = [], []
    dropped: dict[str, list[tuple[str, int]]] = {}
    for table in tables:
        for cause, indices in table.invalid_rows.items():
            dropped.setdefault(cause, []).append((table.name, len(indices)))
        parts = {name: table.read_numbers(name) for name in spec.observation_shapes}
        actions = table.read_numbers("actions")
        if not (length := len(actions)):
            continue
        has_rewards = use_rewards and "rewards" in table.column_names
        rewards = table.read_numbers("rewards") if has_rewards else None
        terminated = bool(table.read_numbers("terminations")[-1])
        has_final_observation = all(len(part) > length for part in parts.values())
        if not has_final_observation:
            parts = {name: x[np.r_[:length, length - 1]] for name, x in parts.items()}
        is_observed = np.all([_is_finite(part) for part in parts.values()], axis=0)
        is_included = is_observed[:-1] & is_observed[1:] & _is_finite(actions)
        if rewards is not None:
            is_included &= _is_finite(rewards)
        if not is_included.all():
            dropped.setdefault("a missing value", []).append(
                (table.name, int((~is_included).sum()))
            )
        if not has_final_observation and not terminated:
            is_included[-1] = False
            dropped.setdefault("a missing final observation", []).append((table.name, 1))
        edges = np.flatnonzero(np.diff(is_included, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            episode = Episode(
                assemble_observation(
                    {name: x[start : stop + 1] for name, x in parts.items()}, None
                ),
                actions[start:stop],
                None if rewards is None else rewards[start:stop],
            )
            if stop == length and terminated:
                episode = replace(
                    episode, terminated=True, has_final_observation=has_final_observation
                )
            episodes.append(episode)
            origins.append((table.name, start))

    findings = []
    for cause, losses in dropped.items():
        count = sum(count for _, count in losses)
        amount = f"{count:,} transition{'' if count == 1 else 's'}"
        message = f"{path}: dropped {amount} at {cause} (the first from {losses[0][0]})."
        findings.append(Finding(cause, "dropped", count, message))

    def format_location(index: int, step: int) -> str:
        return f"{path}, {origins[index][0]}, step {origins[index][1] + step}"

    return Recording(spec, episodes, spec.decision_seconds, format_location, findings, [])


def _is_finite(values: Array) -> Array:
    """Return the rows [T] of `values` [T, ...] whose entries are all finite in float32."""
    if values.dtype.kind != "f":
        return np.ones(len(values), bool)
    is_finite = np.abs(values) <= np.finfo(np.float32).max
    return np.asarray(is_finite.reshape(len(values), -1).all(axis=1))
