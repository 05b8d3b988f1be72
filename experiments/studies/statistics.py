"""Curves over the horizon, with confidence intervals and significance tests over seeds."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95

Row = dict[str, Any]
"""One finished trial: the columns of `results.csv` and, with a goal, its `GoalResult` as
`attempt`."""

ValuesBySeed = dict[int, float]


class Estimate(NamedTuple):
    """A mean over seeds and its confidence interval, which is NaN for a single seed."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        mean, low, high = map(format_number, self)
        return mean if math.isnan(self.low) else f"{mean} ({low} to {high})"


@dataclass(frozen=True)
class Curve:
    """The trials that differ only in horizon and seed.

    Attributes:
        model, planner: their names in the study.
        budget: the rollouts per decision or, if those are held equal, the model steps.
        rows: the trials.
        metric: the column that is compared, `"return"` or `"success"`.
    """

    model: str
    planner: str
    budget: int
    rows: list[Row]
    metric: str

    @cached_property
    def horizons(self) -> list[int]:
        """The horizons that have results, in ascending order."""
        return sorted({row["horizon"] for row in self.rows})

    def get_values(self, horizon: int, column: str | None = None) -> ValuesBySeed:
        """Return the metric, or another `column`, of each seed at `horizon`."""
        column = column or self.metric
        return {
            row["seed"]: row[column]
            for row in self.rows
            if row["horizon"] == horizon and row[column] is not None
        }

    def mean(self, horizon: int, column: str | None = None) -> float:
        """Return the mean of `get_values`, or NaN if there are none."""
        values = self.get_values(horizon, column)
        return float(np.mean(list(values.values()))) if values else math.nan

    @cached_property
    def estimates(self) -> dict[int, Estimate]:
        """The mean of the metric and its confidence interval, by horizon."""
        return {
            horizon: estimate_mean(self.get_values(horizon).values()) for horizon in self.horizons
        }

    @cached_property
    def best_horizon(self) -> int:
        """The horizon with the highest mean. A tie goes to the shortest."""
        return max(self.horizons, key=self.mean)

    @cached_property
    def worse_horizons(self) -> list[int]:
        """The horizons whose mean is significantly below the best.

        A bootstrap over few seeds underestimates the variance, and the best horizon is selected
        after seeing the data. So this is a t-test on the residual variance of a randomized block
        design (horizons by seeds), with Bonferroni's correction for all pairs of horizons.
        """
        columns = [self.get_values(horizon) for horizon in self.horizons]
        seeds = sorted(set.intersection(*map(set, columns)))
        if len(seeds) < 2 or len(columns) < 2:
            return []
        table = np.array([[column[seed] for column in columns] for seed in seeds])
        residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
        degrees_of_freedom = (len(seeds) - 1) * (len(columns) - 1)
        standard_error = math.sqrt(2 * np.square(residuals).sum() / degrees_of_freedom / len(seeds))
        differences = table[:, self.horizons.index(self.best_horizon)].mean() - table.mean(0)
        critical_value = _compute_critical_value(degrees_of_freedom, math.comb(len(columns), 2))
        return [
            horizon
            for horizon, difference in zip(self.horizons, differences, strict=True)
            if difference > standard_error * critical_value
        ]


def group_curves(rows: Iterable[Row], budget_column: str, metric: str) -> list[Curve]:
    """Group `rows` by model, planner and `budget_column` into curves of the column `metric`."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["model"], row["planner"], row[budget_column]].append(row)
    return [Curve(*key, group, metric) for key, group in groups.items()]


def estimate_mean(values: Collection[float]) -> Estimate:
    """Return the mean of `values`, with a percentile bootstrap interval from a fixed seed."""
    sample = np.array(list(values), float)
    if len(sample) < 2:
        return Estimate(float(sample[0]) if len(sample) else math.nan, math.nan, math.nan)
    low, high = stats.bootstrap(
        (sample,),
        np.mean,
        n_resamples=2000,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    mean = float(sample.mean())
    return Estimate(mean, min(float(low), mean), max(float(high), mean))


def compute_paired_differences(first: ValuesBySeed, second: ValuesBySeed) -> list[float]:
    """Return `first` minus `second` for each seed that both have."""
    return [first[seed] - second[seed] for seed in first if seed in second]


def is_significantly_positive(values: Collection[float]) -> bool:
    """Return whether a t-test finds the mean of `values` above 0."""
    sample = np.array(list(values), float)
    if len(sample) < 2:
        return False
    return bool(sample.mean() > stats.sem(sample) * _compute_critical_value(len(sample) - 1))


def format_number(value: float) -> str:
    """Format `value` with three significant digits, or with all digits before the point."""
    if math.isnan(value):
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value + 0.0:.3g}"


def _compute_critical_value(degrees_of_freedom: int, comparison_count: int = 1) -> float:
    """Return the number of standard errors above which a difference is significant."""
    return float(stats.t.isf((1 - CONFIDENCE) / 2 / comparison_count, degrees_of_freedom))
