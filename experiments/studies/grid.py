"""The expansion of a sweep over models, planners, budgets, horizons and seeds into trials."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from mbrl.errors import InputError
from mbrl.experiments.config.factories import build_objective, build_planner
from mbrl.experiments.config.options import Options
from mbrl.experiments.studies.study_context import StudyContext
from mbrl.experiments.studies.trial import Role, Trial, build_trial_controller
from mbrl.experiments.user_code.importing import instantiate, is_code_reference
from mbrl.planner import Planner
from mbrl.planners import RandomShooting
from mbrl.validation import require_count

DEFAULT_BUDGET = 100
MAX_TRIAL_COUNT = 100_000
_MIN_REFERENCE_BUDGET = 200


@dataclass(frozen=True)
class Grid:
    """The values that a study sweeps.

    Attributes:
        planners: by name, each as `Options.planner` takes it.
        horizons: in decisions.
        seeds: one trial of each configuration runs with each.
        unit: whether `budgets` count the rollouts or the model steps of a decision.
        budgets: if empty, a planner keeps a population that it was given, or has `DEFAULT_BUDGET`.
        explain: whether to add the trials that decompose the regret.
        reference_budget: the simulator's larger budget, against which search regret is measured.
    """

    planners: dict[str, Any]
    horizons: list[int]
    seeds: range
    unit: Literal["budget", "model_steps"]
    budgets: list[int]
    explain: bool
    reference_budget: int | None

    def list_trials(self, study: StudyContext) -> list[Trial]:
        """List the trials seed by seed, so that an interrupted study has complete seeds."""
        axes = (study.models, self.planners, self.horizons, self.budgets or [0], self.seeds)
        if (trial_count := math.prod(map(len, axes))) > MAX_TRIAL_COUNT:
            raise InputError(
                f"This study has {trial_count:,} trials; at most {MAX_TRIAL_COUNT:,} are allowed."
            )
        if self.explain:
            _require_explainable(study)
        templates = list(self._iterate_configurations(study))
        # Building each controller now reports incompatible parts and excessive sizes before any
        # trial runs. It uses the CPU, because only a cluster's workers may have the device.
        local_study = replace(study, options=replace(study.options, device="cpu"))
        for trial in templates:
            if trial.planner is not None:
                build_trial_controller(local_study, trial)
        return [replace(trial, seed=seed) for seed in self.seeds for trial in templates]

    def _iterate_configurations(self, study: StudyContext) -> Iterator[Trial]:
        """Yield the trials of seed 0."""
        planners = {name: self._build_planner(source) for name, source in self.planners.items()}
        budgets = {
            name: self.budgets
            or [DEFAULT_BUDGET if _has_default_population(source) else planners[name].budget]
            for name, source in self.planners.items()
        }
        reference_budget = self._resolve_reference_budget(max(map(max, budgets.values())))

        def sweep_horizons(
            role: Role, model_name: str | None, planner_name: str, budget: int
        ) -> Iterator[Trial]:
            for horizon in self.horizons:
                rollout_count = budget // horizon if self.unit == "model_steps" else budget
                if rollout_count < 1:
                    raise InputError(f"model_steps={budget} allows no plan of horizon {horizon}.")
                planner = replace(planners[planner_name], horizon=horizon)
                if self.budgets or budget != planner.budget:
                    planner = planner.with_budget(rollout_count)
                yield Trial(role, 0, model_name, planner_name, budget, planner)

        uses_model_rewards = "rewards" in build_objective(study.options).needs
        yield Trial("random", 0)
        for (model_name, model), planner_name in itertools.product(study.models.items(), planners):
            for budget in budgets[planner_name]:
                yield from sweep_horizons("asked", model_name, planner_name, budget)
                if self.explain and uses_model_rewards and model is not None:
                    yield from sweep_horizons("learned reward", model_name, planner_name, budget)
        for planner_name in planners if self.explain else ():
            for budget in (*budgets[planner_name], reference_budget):
                yield from sweep_horizons("reference", None, planner_name, budget)

    def _resolve_reference_budget(self, max_budget: int) -> int:
        if self.reference_budget is None:  # Four times a very small budget would still be small.
            return max(4 * max_budget, _MIN_REFERENCE_BUDGET)
        if self.reference_budget <= max_budget:
            raise InputError(f"reference must be above {max_budget}, not {self.reference_budget}.")
        return self.reference_budget

    def _build_planner(self, source: Any) -> Planner:
        if _is_planner_name(source):
            if "horizon=" in source:
                raise InputError(f"A study sets the horizon itself. Remove it from {source}.")
            if self.budgets and not _has_default_population(source):
                raise InputError(f"The budget sets the population. Remove it from {source}.")
        elif not isinstance(source, str):
            source = instantiate(source)
        # Each planner starts from its class's defaults, and not from a preset of a model or task.
        planner = build_planner(Options(planner=source), RandomShooting())
        if not planner.searches:
            raise InputError(
                "A policy alone has no horizon to study. Use `mbrl run --planner policy`."
            )
        return planner


def expand_sweeps(planners: dict[str, Any]) -> dict[str, Any]:
    """Expand swept settings: `icem:beta=0/2` becomes `icem:beta=0` and `icem:beta=2`."""
    expanded = {}
    for name, source in planners.items():
        if not (_is_planner_name(source) and "/" in source):
            expanded[name] = source
            continue
        kind, _, settings_text = source.partition(":")
        settings = (setting.partition("=") for setting in settings_text.split(","))
        choices = [[f"{key}={value}" for value in values.split("/")] for key, _, values in settings]
        if math.prod(map(len, choices)) > MAX_TRIAL_COUNT:
            raise InputError(f"{source} expands to more than {MAX_TRIAL_COUNT:,} planners.")
        for choice in map(",".join, itertools.product(*choices)):
            expanded[f"{kind if name == source else name}:{choice}"] = f"{kind}:{choice}"
    return expanded


def read_counts(name: str, value: int | Iterable[int] | None) -> list[int]:
    """Convert the argument `name`, which holds None, one or several counts, to a sorted set."""
    if value is None:
        return []
    values = value if isinstance(value, Iterable) else [value]
    counts = list(itertools.islice(values, MAX_TRIAL_COUNT + 1))
    if len(counts) > MAX_TRIAL_COUNT:
        raise InputError(
            f"A study has at most {MAX_TRIAL_COUNT:,} trials, but {name} has more values than that."
        )
    for count in counts:
        require_count(1, **{name: count})
    return sorted(set(map(int, counts)))


def _require_explainable(study: StudyContext) -> None:
    """Raise `InputError` unless each model differs from the simulator only in its predictions."""
    if study.critics:
        raise InputError(
            "--explain compares with the simulator, which has no value function. Remove either "
            f"--explain or +value from {', '.join(study.critics)}."
        )
    for name, model in study.models.items():
        if model and model.spec and (model.spec.hidden or model.spec.image_shapes):
            raise InputError(
                f"--explain needs models that observe the simulator's full state, but {name} "
                f"observes {'images' if model.spec.image_shapes else 'a part of it'}."
            )


def _is_planner_name(source: Any) -> bool:
    return isinstance(source, str) and not is_code_reference(source)


def _has_default_population(source: Any) -> bool:
    return _is_planner_name(source) and "population=" not in source
