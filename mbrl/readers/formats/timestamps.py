"""Converting cells to dates, times of day and durations."""

import datetime

import numpy as np
import polars as pl

from mbrl.readers.formats.cells import CellError, mask_missing
from mbrl.spaces import Array

TIME_PATTERN = (
    r"^(?:[A-Za-z]{3,9},? )?(?:\d+:\d\d|\d{8}[T _]\d|\d+ days?\b|PT?\d[\d.]*[DHMS]"
    r"|\d{1,4}[-/. ]+(?:\d\d?|[A-Za-z]{3,9})[-/., ]+\d{1,4}(?:$|\D)"
    r"|[A-Za-z]{3,9}\.? +\d\d?,? \d)"
)
"""The start of a date, a time of day or a duration."""
_DATE_FORMATS = (
    *("%d-%m-%y", "%m-%d-%y", "%y-%m-%d", "%d.%m.%y", "%d-%b-%y", "%d %b %y"),
    *("%Y-%m-%d", "%Y.%m.%d", "%Y%m%d", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
    *("%d-%b-%Y", "%d %B %Y", "%B %d %Y"),
)
_CLOCK_FORMATS = (
    *(" %H:%M:%S%.f", " %H:%M:%S%.f%#z", " %H:%M", " %H:%M%#z", " %H%M%S%.f", " %H%M%S%.f%#z"),
    *(" %H-%M-%S%.f", " %I:%M:%S%.f %p", " %I:%M %p", ""),
)
_DATE_REPLACEMENTS = {
    r"^(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ": "",
    r"(?i)\b(sep|oct)t?[a-z]*": "$1",
    r" ?(Z|UTC|GMT)$": "+00:00",
    r"\B[T_]\B": " ",
    r",\s+|\s\s+": " ",
    r"/": "-",
    r"(:\d\d:\d\d)[,:]": "$1.",
}
_DURATION_PATTERNS = (
    r"^(?:(?<days>\d+) days?,? ?)?(?:(?<hours>\d+):(?<minutes>[0-5]\d)(?::(?<seconds>[0-5]\d"
    r"(?:\.\d+)?))?)?(?:\s?(?<period>(?i:[ap]m)))?$",
    r"^P(?:(?<days>\d+)D)?T?(?:(?<hours>\d+)H)?(?:(?<minutes>\d+)M)?(?:(?<seconds>[\d.]+)S)?$",
)
_MINUTES_PATTERN = r"^(?<minutes>\d+):(?<seconds>[0-5]\d(?:\.\d+)?)$"
_UNIT_SECONDS = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}
_FORMAT_ADVICE = "Write times as 2024-01-31 12:00:00, or as seconds."


def convert_times(cells: pl.Series, dates: pl.Series | None = None) -> Array | None:
    """Convert `cells` to timestamps or durations, with NaT for missing values.

    Args:
        cells: dates, times of day, durations or numbers [R], typed or as text.
        dates: the date [R] of each row, which is used if `cells` are times of day.

    Returns:
        datetime64[ns] or timedelta64[ns] values [R]. If `cells` are numbers, int64 values where
        float64 would round them all, and otherwise None.
    """
    if cells.dtype == pl.Time:
        cells = cells.dt.to_string("%T%.f")
    if cells.dtype.is_temporal():
        is_duration = cells.dtype == pl.Duration
        return cells.to_numpy().astype("timedelta64[ns]" if is_duration else "datetime64[ns]")
    if cells.dtype.is_integer():
        return _convert_large_integers(cells)
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return None
    cells = cells.cast(pl.String)
    sample = mask_missing(cells.drop_nulls().head(1_000)).drop_nulls()
    if sample.str.contains(TIME_PATTERN).sum() <= len(sample) / 4:
        return None if _convert_large_integers(sample) is None else _convert_large_integers(cells)
    text = mask_missing(cells)
    if _parse_durations(sample).null_count() > len(sample) / 2:
        return _select_reading(_parse_dates(text), text)
    durations = _parse_durations(text)
    _require_parsed(durations, text)
    if dates is None:
        period = np.timedelta64(1 if _is_in_minutes(text) else 24, "h")
        return _unwrap_clock(durations.to_numpy(), period)
    # Some loggers write the date only where it changes.
    date_text = mask_missing(dates.cast(pl.String)).forward_fill()
    readings = [days.dt.truncate("1d") + durations for days in _parse_dates(date_text)]
    return _select_reading(readings, text)


def _convert_large_integers(cells: pl.Series) -> Array | None:
    """Return `cells` as int64 if all are integers that float64 would round, such as nanoseconds."""
    values = cells.cast(pl.Int64, strict=False)
    return values.to_numpy() if (values > 2**53).fill_null(False).all() else None


def _require_parsed(values: pl.Series, text: pl.Series) -> None:
    if (is_invalid := values.is_null() & text.is_not_null()).any():
        raise CellError(text, is_invalid, f"is not a time. {_FORMAT_ADVICE}")


def _is_in_minutes(text: pl.Series) -> bool:
    """Return whether `12:30` is minutes and seconds, as it is beside `12:30.5` or `45:00`."""
    return text.str.contains(r"^(\d+:\d\d[.,]\d+|(2[5-9]|[3-5]\d):\d\d)$").any()


def _parse_durations(text: pl.Series) -> pl.Series:
    """Parse `13:05`, `1:05:00 PM`, `05:00.5`, `2 days 13:05:00` and `PT5M`. Others give null."""
    text = text.str.replace(r"(:\d\d),|(:\d\d:\d\d):", "$1$2.")
    seconds = pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
    for pattern in (_MINUTES_PATTERN,) * _is_in_minutes(text) + _DURATION_PATTERNS:
        parts = text.str.extract_groups(pattern).struct.unnest()
        terms = {unit: pl.col(unit).cast(pl.Float64) for unit in _UNIT_SECONDS if unit in parts}
        if "period" in parts:
            offset = 12 * (pl.col("period").str.to_lowercase() == "pm")
            terms["hours"] = (terms["hours"] % 12 + offset).fill_null(terms["hours"])
        total = pl.sum_horizontal(term * _UNIT_SECONDS[unit] for unit, term in terms.items())
        is_parsed = pl.any_horizontal(term.is_not_null() for term in terms.values())
        seconds = seconds.fill_null(parts.select(pl.when(is_parsed).then(total)).to_series())
        if seconds.null_count() == text.null_count():
            break
    return (seconds * 1e9).round().cast(pl.Int64).cast(pl.Duration("ns"))


def _unwrap_clock(durations: Array, period: np.timedelta64) -> Array:
    """Add `period` from each row where a clock passes the end of its day or hour."""
    rows = np.flatnonzero(~np.isnat(durations))
    steps = np.diff(durations[rows]) / period
    if not (steps > 0).any() or durations[rows].max() >= period:
        return durations
    # A stopwatch that restarts at 0 also decreases, but from far below the period.
    is_wrapped = (steps < -0.5) & (steps + 1 <= max(2 * np.median(steps[steps > 0]), 1 / 24))
    unwrapped = durations.copy()
    unwrapped[rows[1:]] += np.cumsum(is_wrapped) * period
    return unwrapped


def _parse_dates(text: pl.Series) -> list[pl.Series]:
    """Return the timestamps [R] of each date format that parses all of `text`."""
    normalized = text
    for pattern, replacement in _DATE_REPLACEMENTS.items():
        if normalized.str.contains(pattern).any():
            normalized = normalized.str.replace_all(pattern, replacement)
    sample = normalized.drop_nulls().head(3)
    formats = [x for x in _DATE_FORMATS if _parse_date_format(sample, x).is_not_null().any()]
    readings = [_parse_date_format(normalized, x) for x in formats or _DATE_FORMATS[:1]]
    best = min(readings, key=pl.Series.null_count)
    _require_parsed(best, text)
    return [reading for reading in readings if reading.null_count() == best.null_count()]


def _parse_date_format(text: pl.Series, date_format: str) -> pl.Series:
    """Parse with every clock format, because spreadsheets omit zero seconds and midnight."""
    times = pl.repeat(None, len(text), dtype=pl.Datetime("us", "UTC"), eager=True)
    for clock_format in _CLOCK_FORMATS:
        parsed = text.str.to_datetime(
            date_format + clock_format, time_unit="us", time_zone="UTC", strict=False
        )
        times, text = times.fill_null(parsed), text.set(parsed.is_not_null(), None)
        if text.is_null().all():
            break
    # This is the range of datetime64[ns]. It also excludes a two-digit year that %Y accepted.
    is_outside = ~times.dt.year().is_between(1678, 2261).fill_null(True)
    return times.set(is_outside, None).dt.cast_time_unit("ns")


def _select_reading(readings: list[pl.Series], text: pl.Series) -> Array:
    """Choose between day-first and month-first timestamps by the regularity of their steps.

    The steps on which the readings agree give the typical step. Where they differ, either one
    reading continues at that step, or both have a gap and the choice changes no transition.
    """
    # 13-01-24, 14-01-24 are not years apart.
    year = datetime.timedelta(days=365)
    readings = [x for x in readings if not (x.diff().abs() >= year).any()] or readings
    steps = [x.drop_nulls().diff().drop_nulls().cast(pl.Int64).to_numpy() for x in readings]
    is_shared = np.all([x == steps[0] for x in steps], axis=0)
    if is_shared.all():
        return readings[0].to_numpy()
    if not (shared_steps := np.abs(steps[0][is_shared & (steps[0] != 0)])).size:
        differs = readings[0].forward_fill().diff() != readings[1].forward_fill().diff()
        raise CellError(text, differs, f"may have the day or the month first. {_FORMAT_ADVICE}")
    max_step = 1.5 * np.median(shared_steps)
    costs = [((abs(x) > max_step).sum(), np.abs(x).sum(dtype=float)) for x in steps]
    return readings[costs.index(min(costs))].to_numpy()
