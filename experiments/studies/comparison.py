"""Finished trials, grouped into the curves and regret breakdowns that reports show."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from mbrl.experiments.studies.regret_decomposition import RegretBreakdown, decompose_regret
from mbrl.experiments.studies.statistics import Curve, Row, ValuesBySeed, group_curves


@dataclass(frozen=True, repr=False)
class Comparison:
    """The data of a study. `Study` documents its fields, and adds conclusions and figures."""

    settings: dict[str, Any]
    cells: list[Row]
    failures: dict[str, str]

    @property
    def rows(self) -> list[Row]:
        """The requested trials, as in `results.csv`."""
        return [row for row in self.cells if row["role"] == "asked"]

    @property
    def metric(self) -> str:
        """The column that is compared: `"success"` with a goal or a threshold, or `"return"`."""
        has_success = self.settings["goals"] or self.settings["success"] is not None
        return "success" if has_success else "return"

    @property
    def budget_unit(self) -> str:
        """What the budgets count: `"rollouts"` or `"model steps"`."""
        return "rollouts" if self.settings["unit"] == "budget" else "model steps"

    @cached_property
    def compared_rows(self) -> list[Row]:
        """All trials except those that began at their goal."""
        return [row for row in self.cells if row.get("steps_to_success") != 0]

    @cached_property
    def curves(self) -> list[Curve]:
        """The metric against the horizon, for each model, planner and budget."""
        return self._group_curves("asked")

    @property
    def random(self) -> ValuesBySeed:
        """The metric of random actions, by seed."""
        rows = (row for row in self.compared_rows if row["role"] == "random")
        return {row["seed"]: row[self.metric] for row in rows}

    @cached_property
    def losses(self) -> list[RegretBreakdown]:
        """With `explain`, the regret of each curve and horizon, split by cause."""
        references = self._group_curves("reference")
        learned_reward_curves = {
            _get_curve_key(curve): curve for curve in self._group_curves("learned reward")
        }
        return [
            breakdown
            for curve in self.curves
            for breakdown in decompose_regret(
                curve,
                [reference for reference in references if reference.planner == curve.planner],
                learned_reward_curves.get(_get_curve_key(curve)),
            )
        ]

    def select_breakdowns(self, curve: Curve) -> list[RegretBreakdown]:
        """Return the elements of `losses` that belong to `curve`."""
        key = _get_curve_key(curve)
        return [breakdown for breakdown in self.losses if _get_curve_key(breakdown) == key]

    def format_title(
        self, curve: Curve | RegretBreakdown, omit: Literal["model", "planner"] | None = None
    ) -> str:
        """Name the model and planner of `curve`, except `omit`, and its budget if that is swept."""
        names = [getattr(curve, field) for field in ("model", "planner") if field != omit]
        if len(self.settings["efforts"]) > 1:
            names.append(f"{curve.budget} {self.budget_unit}")
        return ", ".join(names)

    def _group_curves(self, role: str) -> list[Curve]:
        rows = (row for row in self.compared_rows if row["role"] == role)
        return group_curves(rows, self.settings["unit"], self.metric)


def _get_curve_key(curve: Curve | RegretBreakdown) -> tuple[str, str, int]:
    return curve.model, curve.planner, curve.budget
