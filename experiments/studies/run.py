"""`study`: run the trials that are not cached, and report on all of them."""

import contextlib
import functools
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from mbrl.errors import InputError
from mbrl.experiments.config.options import Options
from mbrl.experiments.parallel.executors import Failure, JobExecutor, open_executor
from mbrl.experiments.reporting.progress import show_progress
from mbrl.experiments.studies.cache_keys import compute_trial_keys, hash_models
from mbrl.experiments.studies.grid import MAX_TRIAL_COUNT, Grid, expand_sweeps, read_counts
from mbrl.experiments.studies.report import write_report
from mbrl.experiments.studies.results import Study
from mbrl.experiments.studies.statistics import Row
from mbrl.experiments.studies.study_context import (
    StudyContext,
    build_study_context,
    convert_to_named_items,
)
from mbrl.experiments.studies.study_directory import StudyDirectory
from mbrl.experiments.studies.trial import Trial, TrialResult, estimate_trial_seconds, run_trial
from mbrl.inputs import read_device
from mbrl.loading import describe_planner
from mbrl.planner import Planner
from mbrl.runtime.pytree import map_tensors
from mbrl.validation import require_count


def study(
    task: Any,
    models: Any = "simulator",
    planners: Any = "icem",
    horizons: Iterable[int] = (2, 5, 10, 20, 40),
    seeds: int = 5,
    *,
    budget: int | Iterable[int] | None = None,
    model_steps: int | Iterable[int] | None = None,
    explain: bool = False,
    reference: int | None = None,
    success: float | None = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    cluster: Any = None,
    **options: Any,
) -> Study:
    """Run one trial, an episode, for each model, planner, budget, horizon and seed.

    Args:
        task: anything that `make_task` takes or returns, or `FILE.py:NAME`.
        models: one model as `evaluate` takes it, a list of them, or a dict by name. They may
            observe differently: `pixels` applies to those that have no spec of their own.
        planners: likewise, as `Options.planner` takes them. `icem:beta=0/2` sweeps a setting.
        horizons: the lengths of a plan, in decisions.
        seeds: the number of seeds, counted up from `seed`. A seed gives every trial the same
            initial state and goal.
        budget: the maximum number of rollouts per decision, for all planners. Several are a sweep.
        model_steps: in place of `budget`, the maximum of rollouts times horizon per decision.
        explain: also run the trials that split the regret into myopia, search and model error.
        reference: the simulator's larger budget for `explain`, in the same unit.
        success: compare the fraction of episodes that reach this return, in place of the mean
            return. With a `goal`, the default is the fraction that reach the goal.
        out: a directory for the report, in which each trial is cached as soon as it finishes.
        workers: the number of local processes; by default one per core. 0 runs in this process.
        cluster: a Dask scheduler's address, a cluster or a client, in place of `workers`.
        options: the fields of `Options`, except `planner` and `horizon`.

    Returns:
        The trials with their analysis. Failed trials are listed in it, and raise no exception.
    """
    shared_options = Options(**options)
    require_count(seeds=seeds)
    if shared_options.planner is not None or shared_options.horizon is not None:
        raise InputError("study takes planners= and horizons=, not planner= or horizon=.")
    if cluster is None:
        read_device(shared_options.device)
    if seeds > MAX_TRIAL_COUNT:
        raise InputError(f"seeds must be at most {MAX_TRIAL_COUNT:,}, not {seeds:,}.")
    budgets, step_budgets = read_counts("budget", budget), read_counts("model_steps", model_steps)
    if budgets and step_budgets:
        raise InputError("Pass either --budget or --model-steps, not both.")
    if reference is not None and not explain:
        raise InputError("--reference is the larger budget of --explain, so it needs --explain.")
    if success is not None and not math.isfinite(success):
        raise InputError(f"success must be a finite return, not {success}.")
    if not (horizons := read_counts("horizon", horizons)):
        raise InputError("A study needs at least one horizon.")
    grid = Grid(
        planners=expand_sweeps(convert_to_named_items("planner", planners)),
        horizons=horizons,
        seeds=range(shared_options.seed, shared_options.seed + seeds),
        unit="model_steps" if step_budgets else "budget",
        budgets=budgets or step_budgets,
        explain=explain,
        reference_budget=next(iter(read_counts("reference", reference)), None),
    )
    context = build_study_context(task, models, shared_options)
    trials = grid.list_trials(context)
    model_hashes = hash_models(context)
    keyed_trials = list(zip(compute_trial_keys(context, trials, model_hashes), trials, strict=True))
    settings = _describe_settings(context, grid, trials, model_hashes, success)
    directory = None if out is None else StudyDirectory(out)
    with (
        open_executor(workers, cluster) as executor,
        directory.lock_for_writing(settings) if directory else contextlib.nullcontext(),
    ):
        return _run_study(executor, context, keyed_trials, settings, directory)


def _run_study(
    executor: JobExecutor,
    context: StudyContext,
    keyed_trials: list[tuple[str, Trial]],
    settings: dict[str, Any],
    directory: StudyDirectory | None,
) -> Study:
    """Run the trials that `directory` has not cached, and write its tables and report."""
    results: dict[str, TrialResult] = {}
    pending: dict[str, list[Trial]] = defaultdict(list)  # Trials with the same key run once.
    for key, trial in keyed_trials:
        if directory and (cached := directory.read_result(key)):
            results[key] = cached
        else:
            pending[key].append(trial)
    reused_count = len(results)

    def build_rows() -> list[Row]:
        finished = ((key, trial) for key, trial in keyed_trials if key in results)
        return [_build_row(settings, trial, key, results[key]) for key, trial in finished]

    if directory:
        directory.write_rows(build_rows())
    failures = {}
    for key, result in _run_trials(executor, context, pending, reused_count):
        title = str(pending[key][0])
        if isinstance(result, Failure):
            failures[title] = result.message
            continue
        results[key] = result
        if directory:
            directory.write_result(key, title, result)
            for trial in pending[key]:
                directory.append_row(_build_row(settings, trial, key, result))

    run_count, path = len(results) - reused_count, directory.path if directory else None
    completed = Study(settings, build_rows(), failures, run_count, reused_count, path)
    if directory:
        directory.write_rows(completed.cells)
        write_report(completed, directory.path)
    return completed


def _run_trials(
    executor: JobExecutor,
    context: StudyContext,
    pending: dict[str, list[Trial]],
    reused_count: int,
) -> Iterator[tuple[str, TrialResult | Failure]]:
    """Run the first trial of each key in `pending`, and yield the keys with their results."""
    if not pending:
        return
    keys = {id(duplicates[0]): key for key, duplicates in pending.items()}
    # Within a seed the longest trials run first, so that no worker is left with one at the end.
    trials = sorted(
        (duplicates[0] for duplicates in pending.values()),
        key=lambda trial: (trial.seed, -trial.model_steps),
    )
    with show_progress(context.task.name, len(trials), context.options.progress) as update_progress:
        if context.options.progress:
            update_progress(0, f"Trials: {len(trials)} to run, {reused_count} cached.")
            if not executor.worker_count:
                update_progress(0, "Waiting for the cluster's first worker.")
            update_progress(0, _describe_duration(executor, context, trials))
        completions = executor.run(functools.partial(run_trial, context), trials)
        for count, (trial, result) in enumerate(completions, 1):
            yield keys[id(trial)], result
            summary = f"FAILED: {result.message}" if isinstance(result, Failure) else result
            update_progress(count, f"{count}/{len(trials)} {trial}: {summary}")


def _describe_duration(executor: JobExecutor, context: StudyContext, trials: list[Trial]) -> str:
    """Time one typical trial of each curve briefly, and scale that by the others' model steps."""

    def get_curve_key(trial: Trial) -> object:
        return trial.role, trial.model_name, trial.planner_name, trial.budget

    def select_typical_trial(group: list[Trial]) -> Trial:
        mean_steps = statistics.fmean(trial.model_steps for trial in group)
        return min(group, key=lambda trial: abs(trial.model_steps - mean_steps))

    groups: dict[object, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.planner:
            groups[get_curve_key(trial)].append(trial)
    typical_trials = [select_typical_trial(group) for group in groups.values()]
    timings = executor.run(functools.partial(estimate_trial_seconds, context), typical_trials)
    durations = [
        seconds * trial.model_steps / timed_trial.model_steps
        for timed_trial, seconds in timings
        if not isinstance(seconds, Failure)
        for trial in groups[get_curve_key(timed_trial)]
    ]
    worker_count = max(1, executor.worker_count)
    total_seconds = max(1, sum(durations) / worker_count, *durations)
    if total_seconds >= 7200:
        duration = f"{total_seconds / 3600:,.0f} hours"
    elif total_seconds >= 120:
        duration = f"{total_seconds / 60:.0f} minutes"
    else:
        duration = f"{total_seconds:.0f} s"
    noun = "worker" if worker_count == 1 else "workers"
    return f"This will take about {duration} on {worker_count} {noun}."


def _describe_settings(
    context: StudyContext,
    grid: Grid,
    trials: list[Trial],
    model_hashes: dict[str | None, str],
    success: float | None,
) -> dict[str, Any]:
    """Return the settings that `study.json` holds."""
    task, options = context.task, context.options
    planners = {trial.planner_name: trial.planner for trial in trials if trial.planner}
    return {
        "task": task.name,
        "action_repeat": task.action_repeat,
        "decision_seconds": task.system.decision_seconds,
        "episode_steps": task.episode_steps,
        "models": {name: model_hashes[name] for name in context.models},
        "planners": {name: _describe_swept_planner(x) for name, x in planners.items()},
        "horizons": grid.horizons,
        "seeds": list(grid.seeds),
        "unit": grid.unit,
        "efforts": sorted({trial.budget or 0 for trial in trials if trial.role == "asked"}),
        "reference": max(trial.budget or 0 for trial in trials) if grid.explain else None,
        "success": success,
        "goals": context.goal_sampler and context.goal_sampler.settings,
        "context": map_tensors(lambda row: row[0].tolist(), context.context_values),
        "device": str(options.device),
        "precision": options.precision,
        "compile": options.compile,
    }


def _describe_swept_planner(planner: Planner) -> dict[str, Any]:
    """Describe `planner` with the keys of `study.json`, without the settings that trials vary."""
    description: dict[str, Any] = msgspec.to_builtins(describe_planner(planner))
    for name in ("horizon", "population"):
        description["settings"].pop(name, None)
    return {"own" if key == "user_defined" else key: value for key, value in description.items()}


def _build_row(settings: dict[str, Any], trial: Trial, key: str, result: TrialResult) -> Row:
    threshold, decision_seconds = settings["success"], settings["decision_seconds"]
    row: Row = {
        "task": settings["task"],
        "model": "simulator" if trial.role == "reference" else trial.model_name,
        "planner": trial.planner_name,
        "seed": trial.seed,
        "return": result.episode_return,
        "success": None if threshold is None else int(result.episode_return >= threshold),
        "env_steps": result.steps,
        "role": trial.role,
        "cell": key,
    }
    if goal_result := result.goal_result:
        row |= {
            "goal_distance": goal_result.distance,
            "steps_to_success": goal_result.steps,
            "success_at_end": int(goal_result.at_end),
            "attempt": goal_result,
        }
        if threshold is None:
            row["success"] = int(goal_result.reached)
    if trial.planner is None or trial.budget is None:
        return row
    horizon, counts_model_steps = trial.planner.horizon, settings["unit"] == "model_steps"
    return row | {
        "horizon": horizon,
        "budget": trial.budget // horizon if counts_model_steps else trial.budget,
        "rollouts": trial.planner.budget,
        "model_steps": trial.budget if counts_model_steps else trial.budget * horizon,
        "horizon_seconds": decision_seconds and round(decision_seconds * horizon, 9),
        "seconds_per_decision": result.seconds_per_decision,
        "predicted": result.predicted,
        "realized": result.realized,
    }
