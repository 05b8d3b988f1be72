"""What the reader understood of a log."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from mbrl.readers.findings import Finding
from mbrl.terminal import escape_control_characters

MAX_WARNING_LINES = 12


@dataclass(frozen=True)
class FileSummary:
    """How one file or data set was read. The counts precede validation.

    Args:
        path: the file or directory. For files that were joined by time, the first of them.
        layout: the name of its layout.
        row_count, episode_count, transition_count: the rows read, and what they gave.
        time_step: in seconds if the unit is known, or else in the unit of the time column.
        columns: the column names of each field, such as `observations` or `reward`.
        unused_columns: all other column names.
        notes: interpretations that lose nothing and need no warning.
    """

    path: Path
    layout: str
    row_count: int
    episode_count: int
    transition_count: int
    time_step: float | None
    columns: dict[str, tuple[str, ...]]
    unused_columns: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def add_counts(self, other: Self) -> Self:
        """Return the summary of this table and `other`, another group or sheet of the file."""
        return replace(
            self,
            row_count=self.row_count + other.row_count,
            episode_count=self.episode_count + other.episode_count,
            transition_count=self.transition_count + other.transition_count,
            notes=tuple(dict.fromkeys(self.notes + other.notes)),
        )


@dataclass(frozen=True)
class LogSummary:
    """How all files were read.

    Args:
        files: one entry for each file or data set.
        findings: what was skipped, dropped, repaired or noticed. Empty for a clean log.
        has_declared_bounds: False if the action bounds are the range of the logged actions.
    """

    files: list[FileSummary]
    findings: list[Finding]
    has_declared_bounds: bool = False

    def format_warning(self) -> str:
        """Return the findings, one on each line, or `""` for a clean log."""
        return format_findings(self.findings)


def format_findings(findings: list[Finding]) -> str:
    """Return at most `MAX_WARNING_LINES` messages, including the first of each kind."""
    first_of_kind = {finding.kind: finding for finding in reversed(findings)}
    ranked = sorted(findings, key=lambda finding: first_of_kind[finding.kind] is not finding)
    lines = [finding.message for finding in ranked[:MAX_WARNING_LINES]]
    if omitted := ranked[MAX_WARNING_LINES:]:
        lines.append(f"`mbrl inspect` lists {len(omitted):,} more findings.")
    return "\n".join(map(escape_control_characters, lines))
