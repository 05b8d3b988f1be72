"""`mbrl check`: a model's faults and, if it has none, the accuracy of its predictions."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torch import nn

from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.experiments.config.factories import (
    attach_spec,
    build_model,
    build_objective,
    build_task_and_model,
    is_run_directory,
)
from mbrl.experiments.config.options import Options
from mbrl.experiments.diagnostics.contract_checks import describe_inputs, find_faults
from mbrl.experiments.diagnostics.figures import FIGURES
from mbrl.experiments.diagnostics.open_loop import (
    OpenLoopPredictor,
    read_constant_context,
    seed_model_call,
)
from mbrl.experiments.diagnostics.prediction_metrics import PredictionMetrics, measure_predictions
from mbrl.experiments.diagnostics.report import find_previous_figures, write_check_report
from mbrl.experiments.diagnostics.summary import format_summary
from mbrl.experiments.diagnostics.validation_data import (
    can_control,
    collect_controlled_episodes,
    collect_random_episodes,
    select_logged_episodes,
)
from mbrl.experiments.user_code.importing import locate_user_error
from mbrl.model import Model
from mbrl.objectives.terms import NO_REWARD, Reward
from mbrl.spec import Spec
from mbrl.storage.run_directory import RunDirectory
from mbrl.tasks import is_mjcf_file
from mbrl.terminal import escape_control_characters
from mbrl.validation import require_between, require_choice, require_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULT_HORIZON, _MAX_HORIZON = 30, 1000


@dataclass(frozen=True)
class Check:
    """The result of `check`: a model's faults and, if it has none, its prediction metrics.

    Attributes:
        model: the name of the model.
        problems: one message for each fault, which names the function and the fix.
        trust: the prediction metrics. None if there are faults, which would invalidate them.
        verdict: a summary of `trust`, as paragraphs.
        unseen: whether the episodes were held out from training, or None if that is unknown.
        report: the path of the HTML report, if one was written.
    """

    model: str
    problems: list[str]
    trust: PredictionMetrics | None = None
    verdict: Sequence[str] = ()
    unseen: bool | None = None
    report: Path | None = None

    @property
    def ok(self) -> bool:
        """Whether no fault was found. A model without faults may still predict badly."""
        return not self.problems

    def plot(
        self, kind: Literal["error", "fans", "film", "calibration", "uncertainty"] = "error"
    ) -> Figure:
        """Plot one figure of the report.

        Args:
            kind: one of `trust.figures`. `"fans"` shows prediction intervals along an episode, and
                `"film"` shows predicted beside actual images.
        """
        require_choice("figure", kind, FIGURES)
        if self.trust is None:
            raise InputError(f"There is no figure until these faults are fixed: {self}")
        if kind not in self.trust.figures:
            message = f"kind must be one of {self.trust.figures} for {self.model}, not {kind!r}."
            if kind in ("calibration", "uncertainty") and not self.trust.is_latent:
                message += " The model is deterministic."
            raise InputError(message)
        return FIGURES[kind](self.trust)

    def __str__(self) -> str:
        lines = self.problems or [f"No faults were found in {self.model}.", *self.verdict]
        return escape_control_characters("\n".join(lines))

    def __repr__(self) -> str:
        return str(self)  # A notebook would otherwise print every array.


def check(
    model: Any,
    task: Any = None,
    data: Episodes | str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    *,
    horizon: int | None = None,
    tolerance: float = 0.5,
    episodes: int = 3,
    out: str | os.PathLike[str] | None = None,
    columns: dict[str, Any] | None = None,
    **options: Any,
) -> Check:
    """Check `model` for faults, and measure its open-loop predictions on a `task` or on `data`.

    Args:
        model: a run directory, `FILE.py:NAME`, a `Model`, a module, a dynamics function or, with a
            task, `"simulator"`.
        task: anything that `make_task` takes or returns, or `FILE.py:NAME`.
        data: episodes, or the paths of logs, in place of a task.
        horizon: the number of decisions to predict; by default 30, or the planner's if longer.
        tolerance: the largest trusted error, in standard deviations of each feature.
        episodes: the number of episodes to collect on the task. The model's controller collects
            them if there is a run directory, a `reward` or a `planner`; otherwise actions are
            random.
        out: a directory for `report.html` and its figures.
        columns: the keyword arguments of `Episodes.load`, if `data` names files.
        options: the fields of `Options`.

    Returns:
        The faults or, if there are none, the prediction metrics.
    """
    settings = Options(**options)
    _validate_arguments(task, data, horizon, tolerance, episodes, columns)
    output_directory = None if out is None else Path(out).expanduser()
    if output_directory:
        find_previous_figures(output_directory)  # Refuse a wrong directory before the work.
    run_path = model if is_run_directory(model) else settings.weights
    run = None if run_path is None else RunDirectory(run_path)

    if data is None:
        lacks_reward = is_mjcf_file(task) and settings.reward is None
        task_settings = replace(settings, reward=NO_REWARD) if lacks_reward else settings
        task, resolved_model = build_task_and_model(task, model, task_settings)
        validation = collect_random_episodes(task, episodes, settings.seed)
    else:
        resolved_model, logs = _load_model_and_logs(model, data, columns or {}, settings)
        validation = select_logged_episodes(logs, resolved_model)
    device, follows_environment = settings.torch_device, resolved_model.follows_environment
    if isinstance(resolved_model, nn.Module):
        resolved_model.to(device)
    predictor = OpenLoopPredictor(
        resolved_model,
        settings.seed,
        device,
        read_constant_context(settings.context, device),
        validation.restore_environment if follows_environment else None,
    )
    objective = build_objective(settings)
    reward = objective.fn if isinstance(objective, Reward) else None
    spec, problems = validation.episodes.spec, list[str]()
    with _record_errors(resolved_model, spec, problems), seed_model_call(settings.seed, device):
        problems += find_faults(predictor, reward, validation.episodes)

    result = Check(resolved_model.name, problems)
    if not problems:
        if (
            data is None
            and not follows_environment
            and can_control(task, resolved_model, run, settings)
        ):
            source = model if is_run_directory(model) else resolved_model
            validation = collect_controlled_episodes(task, source, episodes, settings)
        planner_horizon = validation.planner_horizon
        if planner_horizon is None and run is not None:
            planner_horizon = run.read_config().planner.settings.get("horizon")
        horizon = horizon or max(_DEFAULT_HORIZON, planner_horizon or 0)
        with _record_errors(resolved_model, spec, problems):
            metrics = measure_predictions(predictor, validation.episodes, horizon, tolerance)
        if not problems:
            summary = format_summary(metrics, validation.description, planner_horizon)
            result = replace(result, trust=metrics, verdict=summary, unseen=validation.is_held_out)
    if output_directory is None:
        return result
    subject = result.model if run is None else f"{result.model} of {run.path.resolve().name}"
    page = write_check_report(output_directory, subject, str(result).splitlines(), result.trust)
    return replace(result, report=page)


def _validate_arguments(
    task: Any,
    data: Any,
    horizon: int | None,
    tolerance: float,
    episodes: int,
    columns: dict[str, Any] | None,
) -> None:
    require_count(episodes=episodes)
    if horizon is not None:
        require_count(horizon=horizon)
        require_between(1, _MAX_HORIZON, horizon=horizon)
    if not 0 < tolerance < math.inf:
        raise InputError(f"tolerance must be a positive number, not {tolerance!r}.")
    if (task is None) == (data is None):
        actual = "neither" if task is None else "both"
        raise InputError(f"Pass either task (--task) or data (--data), not {actual}.")
    if columns and (data is None or isinstance(data, Episodes)):
        raise InputError(f"No log files are read, so {', '.join(columns)} would have no effect.")


def _load_model_and_logs(
    model: Any, data: Any, columns: dict[str, Any], options: Options
) -> tuple[Model, Episodes]:
    if model == "simulator" or getattr(model, "follows_environment", False):
        raise InputError(
            "The model reads the state of a live environment, which data does not contain. "
            "Check it on a task."
        )
    if options.hide or options.observe or options.pixels:
        raise InputError("hide, observe and pixels apply to a task, not to data.")
    if not isinstance(data, Episodes):
        data = Episodes.load(data, **columns, action_repeat=options.action_repeat or 1)
    if not data:
        raise InputError("data has no episodes.")
    resolved_model = attach_spec(build_model(options, model, data.spec), data.spec)
    assert resolved_model.spec is not None
    resolved_model.spec.require_match(data.spec, "the data")
    return resolved_model, data


@contextlib.contextmanager
def _record_errors(model: Model, spec: Spec, problems: list[str]) -> Iterator[None]:
    """Append an exception that `model` raises during the block to `problems`."""
    try:
        yield
    except InputError as error:
        problems.append(str(error))
    except Exception as error:
        cause = locate_user_error(error) or f"{type(error).__name__}: {error}"
        message = (
            f"An error came from {model.name}: {cause}. "
            f"It must accept {describe_inputs(spec)}, for any batch size B."
        )
        if model.decodes and spec.image_shapes:
            message += " A model that predicts latents from images must implement embed."
        elif model.decodes:
            message += " Wrap a NumPy function as FunctionModel(fn, numpy=True)."
        problems.append(message)
