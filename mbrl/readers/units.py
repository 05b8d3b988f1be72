"""Units of time and of angles, from a column's name, a units row or the values."""

from dataclasses import dataclass

import numpy as np

from mbrl.errors import InputError
from mbrl.readers.names import split_words

_TIME_UNITS = {
    "s sec secs seconds": 1.0,
    "ms msec msecs millis milliseconds": 1e-3,
    "us \N{GREEK SMALL LETTER MU}s usec micros microseconds": 1e-6,
    "ns nsec nanos nanoseconds": 1e-9,
    "min minute minutes": 60.0,
    "h hr hour hours": 3600.0,
    "day days": 86400.0,
    "step steps timestep frame tick ticks index idx sample count counter i k n": None,
}
_SECONDS = {word: seconds for words, seconds in _TIME_UNITS.items() for word in words.split()}
_UNIX_SECONDS = (946_684_800, 2_524_608_000)  # The years 2000 to 2050.
_SPREADSHEET_DAYS = (36_526, 54_789)  # The same years.


@dataclass(frozen=True)
class Clock:
    """The time column of a table.

    Args:
        name: the column's name.
        unit: its declared unit, or `""`.
        origin: the logged value at time 0. As an `int` it keeps nanosecond stamps exact.
        is_integer: whether all logged values are whole numbers.
        is_dated: whether they are dates or times of day.
    """

    name: str
    unit: str = ""
    origin: int = 0
    is_integer: bool = False
    is_dated: bool = False

    @property
    def declared_words(self) -> list[str]:
        """The words of the name and the unit that denote a unit. The last takes precedence."""
        return [word for word in split_words(f"{self.name} {self.unit}") if word in _SECONDS]

    def format_duration(self, duration: float) -> str:
        """Format `duration` in the logged unit, or in seconds if the column holds dates."""
        return f"{duration * 1e-9:g} s" if self.is_dated else f"{duration:g}"

    def convert_to_seconds(self, step: float) -> float | None:
        """Return the time `step` in seconds, or None if the unit is unknown."""
        if words := self.declared_words:
            return (seconds := _SECONDS[words[-1]]) and seconds * step
        for seconds in (1.0, 1e-3, 1e-6, 1e-9):
            is_unix_time = _UNIX_SECONDS[0] <= self.origin * seconds <= _UNIX_SECONDS[1]
            if is_unix_time and _is_plausible_step(step * seconds):
                return step * seconds
        is_day = _SPREADSHEET_DAYS[0] <= self.origin <= _SPREADSHEET_DAYS[1]
        steps_per_hour = 1 / (24 * step)
        if is_day and abs(steps_per_hour - round(steps_per_hour)) < 1e-3 * steps_per_hour:
            raise InputError(
                f"Values near {self.origin} in {self.name!r} may be seconds or a spreadsheet's "
                "date. Write times as 2024-01-31 12:00:00, or put the unit in the column's name: "
                "time_s, time_days."
            )
        # Embedded systems stamp their samples with a count of milliseconds or microseconds.
        is_tick_count = self.is_integer and (
            step >= 5 if "stamp" in self.name.casefold() else not _is_plausible_step(step)
        )
        return None if is_tick_count or self.origin > 1e11 else step


def _is_plausible_step(seconds: float) -> bool:
    """Return whether `seconds` is under 1,000 or a whole number of quarter hours."""
    return seconds < 1000 or bool(np.isclose(seconds / 900, round(seconds / 900), 1e-3))


def is_in_degrees(column_name: str, unit: str) -> bool:
    """Return whether the name or the unit of an angle's column declares degrees."""
    text = f"{column_name} {unit}".replace("\N{DEGREE SIGN}", " deg ")
    return not {"deg", "degs", "degree", "degrees"}.isdisjoint(split_words(text))
