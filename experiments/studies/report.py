"""The conclusions of a study in words, and its `report.html`."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from mbrl.experiments.evaluation.goal_metrics import GoalResults
from mbrl.experiments.reporting.html import Section, Table, write_page
from mbrl.experiments.studies.comparison import Comparison
from mbrl.experiments.studies.figures import (
    plot_budgets,
    plot_horizons,
    plot_planning_time,
    plot_predictions,
    plot_regret,
)
from mbrl.experiments.studies.regret_decomposition import CAUSE_LABELS, RegretBreakdown
from mbrl.experiments.studies.statistics import (
    CONFIDENCE,
    Curve,
    compute_paired_differences,
    estimate_mean,
    format_number,
    is_significantly_positive,
)

_FIGURE_NAMES = ("horizons", "planning_time", "budgets", "predictions", "losses")
_REGRET_METHOD = (
    "Each regret is the difference between two controllers, from the same initial states. Myopia: "
    "the best result on the simulator at any horizon, minus the best at this horizon or a shorter "
    "one, both with up to the reference budget. Search: the latter, minus the simulator at this "
    "horizon and this budget. Reward error: that, minus the simulator's dynamics with the model's "
    "per-step rewards, if the planner maximizes learned rewards. Model error: that, minus the "
    "model itself.",
    "The regrets sum to the difference from the best result on the simulator. That result is a "
    "maximum of noisy means, which slightly overstates the first two, and is itself below the "
    "optimum. A negative regret is a gain, since errors can cancel. A cause is named only if a "
    "paired t-test finds its regret above 0.",
)


def format_conclusions(study: Comparison) -> list[str]:
    """Return one paragraph for each curve: its best horizon, and the causes of its regret."""
    if study.cells and not study.compared_rows:
        return ["Every episode began at its goal. Lower --tolerance, or choose another goal."]
    return [
        f"{study.format_title(curve)}: {_format_conclusion(study, curve)}" for curve in study.curves
    ]


def write_report(study: Comparison, directory: Path) -> None:
    """Write `report.html` and its figures to `directory`."""
    sections = list(_build_sections(study))
    old_files = [directory / f"{x}.{suffix}" for x in _FIGURE_NAMES for suffix in ("png", "pdf")]
    write_page(directory, f"Planning horizons on {study.settings['task']}", sections, old_files)


def _format_conclusion(study: Comparison, curve: Curve) -> str:
    sentences = list(_describe_horizons(curve, study.settings["decision_seconds"]))
    advantages = compute_paired_differences(curve.get_values(curve.best_horizon), study.random)
    if len(advantages) > 1 and not is_significantly_positive(advantages):
        sentences.append("Even the best result is not significantly better than random actions.")
    return " ".join((*sentences, *_describe_causes(study.select_breakdowns(curve))))


def _describe_horizons(curve: Curve, decision_seconds: float | None) -> Iterator[str]:
    best, horizons, worse = curve.best_horizon, curve.horizons, curve.worse_horizons
    label = f"{best} ({best * decision_seconds:.3g} s)" if decision_seconds else str(best)
    metric = "success rate" if curve.metric == "success" else "mean return"
    result = f"{metric} of {curve.estimates[best]}"
    if len(horizons) == 1:
        yield f"Only horizon {label} has results, with a {result}."
        return
    if not worse:
        yield "The horizons do not differ significantly."
        yield f"Horizon {label} leads with a {result}, which may be due to chance: add seeds."
        return
    yield f"The recommended horizon is {label}, with a {result}."
    yield f"It is significantly better than {_format_horizons(worse)}."
    if tied := [horizon for horizon in horizons if horizon != best and horizon not in worse]:
        suffix = f"; {tied[0]} is the cheapest of these" if tied[0] < best else ""
        yield f"Its lead over {_format_horizons(tied)} is not significant{suffix}."
    if best == horizons[-1]:
        yield "It is the longest that was tried, so a longer one may do better."
    elif best == horizons[0] > 1:
        yield "It is the shortest that was tried, so a shorter one may do better."


def _describe_causes(breakdowns: list[RegretBreakdown]) -> Iterator[str]:
    for cause, group in itertools.groupby(breakdowns, key=lambda breakdown: breakdown.cause):
        horizons = _format_horizons(breakdown.horizon for breakdown in group)
        if cause:
            yield f"At {horizons}, the largest regret is due to {CAUSE_LABELS[cause]}."
        else:
            yield f"At {horizons}, the largest regret is not significant."


def _format_horizons(horizons: Iterable[int]) -> str:
    *others, last = map(str, horizons)
    return f"horizons {', '.join(others)} and {last}" if others else f"horizon {last}"


def _build_sections(study: Comparison) -> Iterator[Section]:
    yield Section("Conclusions", format_conclusions(study) or ["No trial finished."])
    if study.failures:
        yield Section(
            "Failed trials",
            ["These are excluded from all results below. The same command retries them."],
            Table(("Trial", "Error"), list(study.failures.items())),
        )
    if study.curves:
        yield from _build_result_sections(study)
        yield _build_regret_section(study)
    yield Section(
        "Settings",
        [
            "A seed gives every trial the same initial state. A horizon is significantly worse if "
            "a t-test on the differences within seeds says so, at the 5% level over all pairs of "
            "horizons. The confidence intervals are bootstrapped over seeds, and are too narrow "
            "with fewer than about ten."
        ],
        _build_settings_table(study),
    )


def _build_result_sections(study: Comparison) -> Iterator[Section]:
    metric, horizons = study.metric.capitalize(), study.settings["horizons"]
    seed_count = len(study.settings["seeds"])
    table_rows = [
        (
            study.format_title(curve),
            *(_format_interval(curve.estimates.get(horizon, "failed")) for horizon in horizons),
        )
        for curve in study.curves
    ]
    yield Section(
        f"{metric} against horizon",
        [
            f"Means over {seed_count} seeds, with {CONFIDENCE:.0%} bootstrap confidence intervals."
            if seed_count > 1
            else "There is one seed, so there are no confidence intervals.",
            f"Random actions reach {estimate_mean(study.random.values())}.",
        ],
        Table(("Horizon", *map(str, horizons)), table_rows),
        plot_horizons(study),
        "horizons",
    )
    if study.settings["goals"]:
        yield _build_goal_section(study)
    yield Section(
        f"{metric} against planning time",
        [
            "Each point is labelled with its horizon. The time is the median of a trial's "
            "decisions, on one thread of the worker that ran it. Other load on that machine "
            "increases it."
        ],
        figure=plot_planning_time(study),
        name="planning_time",
    )
    caption = "Each point is the best horizon for its budget, and is labelled with that horizon."
    if len(study.settings["efforts"]) == 1:
        caption += " Pass several values to --budget to see curves."
    yield Section(f"{metric} against budget", [caption], figure=plot_budgets(study), name="budgets")
    if any(row["predicted"] is not None for row in study.rows):
        yield Section(
            "Predicted against realized reward",
            [
                "Each point is labelled with its horizon. It shows the mean per-step reward that "
                "the selected plans predicted, against the same objective on the real steps that "
                "followed.",
                "Above the line, the model overestimates the reward: the planner exploits its "
                "errors. The simulator shows how much of the difference is due to replanning at "
                "each step, which departs from the plan.",
            ],
            figure=plot_predictions(study),
            name="predictions",
        )


def _build_regret_section(study: Comparison) -> Section:
    heading, breakdowns = "Regret by cause", study.losses
    if not breakdowns:
        hint = "--explain runs the trials that separate myopia, search and model error."
        return Section(heading, [hint])
    causes = [cause for cause in CAUSE_LABELS if any(cause in x.by_seed for x in breakdowns)]
    table_rows = []
    for breakdown in breakdowns:
        estimates = {cause: estimate_mean(values) for cause, values in breakdown.by_seed.items()}
        table_rows.append(
            (
                study.format_title(breakdown),
                breakdown.horizon,
                *(_format_interval(estimates.get(cause, "")) for cause in causes),
                CAUSE_LABELS[breakdown.cause] if breakdown.cause else "not significant",
            )
        )
    header = ("", "Horizon", *(CAUSE_LABELS[cause].capitalize() for cause in causes), "Largest")
    reference = f"The reference budget is {study.settings['reference']} {study.budget_unit}."
    return Section(
        heading,
        [*_REGRET_METHOD, reference],
        Table(header, table_rows),
        plot_regret(study),
        "losses",
    )


def _build_goal_section(study: Comparison) -> Section:
    groups = [
        (
            study.format_title(curve),
            str(horizon),
            [x for x in curve.rows if x["horizon"] == horizon],
        )
        for curve in study.curves
        for horizon in curve.horizons
    ]
    groups.append(("random actions", "", [x for x in study.compared_rows if x["role"] == "random"]))
    table_rows = []
    for title, horizon_label, rows in groups:
        if results := GoalResults(row["attempt"] for row in rows):
            rates = map(_format_interval, (results.success, results.success_at_end))
            by_distance = ", ".join(f"{x.success.share:.0%}" for x in results.group_by_distance())
            table_rows.append(
                (title, horizon_label, *rates, results.steps_to_success or "", by_distance)
            )
    excluded_count = len(study.cells) - len(study.compared_rows)
    return Section(
        "Reaching the goal",
        [
            "Success rates have 95% Wilson intervals. Steps are the median over the successful "
            "episodes. The last column splits the episodes into thirds by the goal's distance.",
            f"Trials that began at their goal and are excluded: {excluded_count}.",
        ],
        Table(("", "Horizon", "At any time", "At the end", "Steps", "Near to far"), table_rows),
    )


def _build_settings_table(study: Comparison) -> Table:
    settings = study.settings
    seeds, seconds = settings["seeds"], settings["decision_seconds"]
    duration = f" ({seconds:g} s)" if seconds else ""
    rows = [
        ("Episode", f"{settings['episode_steps']} environment steps"),
        ("Action repeat", f"{settings['action_repeat']}{duration}"),
        ("Seeds", f"{seeds[0]} to {seeds[-1]}"),
        ("Budget", f"{', '.join(map(str, settings['efforts']))} {study.budget_unit} per decision"),
    ]
    if goals := settings["goals"]:
        rows += [("Goal", goals["source"]), ("Goal reward", goals["reward"])]
        rows.append(("Reached", goals["reached"]))
    if settings["success"] is not None:
        rows.append(("Success", f"a return of at least {format_number(settings['success'])}"))
    if context := settings.get("context"):
        rows.append(("Context", ", ".join(f"{key}={value}" for key, value in context.items())))
    rows += [(name, f"hash {model_hash}") for name, model_hash in settings["models"].items()]
    for name, planner in settings["planners"].items():
        arguments = ", ".join(f"{key}={value}" for key, value in planner["settings"].items())
        rows.append((name, f"{planner['class']}({arguments})"))
    return Table(("Setting", "Value"), rows)


def _format_interval(value: object) -> str:
    """Format `value` so that a narrow column breaks before its interval, and not within it."""
    return str(value).replace(" to ", "\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}")
