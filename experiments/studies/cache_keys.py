"""The key of a trial: a hash of everything that its result depends on, and of no name."""

from typing import Any

from mbrl.experiments.studies.study_context import StudyContext
from mbrl.experiments.studies.trial import Trial
from mbrl.experiments.user_code.hashing import compute_content_hash, describe_code
from mbrl.experiments.user_code.serialization import is_user_module
from mbrl.experiments.user_code.task_identity import probe_task
from mbrl.planner import Planner
from mbrl.spec import Spec
from mbrl.storage.run_directory import get_package_versions
from mbrl.tasks import Task
from mbrl.tasks.copying import copy_task
from mbrl.tasks.dm_control_task import DmControlTask
from mbrl.tasks.layers import get_own_attributes, list_layers


def hash_models(study: StudyContext) -> dict[str | None, str]:
    """Hash the code, weights and behaviour of each model, with its critic.

    Returns:
        The hashes by name. That of the simulator of reference trials is under None.
    """
    hashes: dict[str | None, str] = {}
    for name in (None, *study.models):
        model, critic = study.models.get(name or ""), study.critics.get(name or "")
        hashes[name] = compute_content_hash(
            _hash_code(study, model, _get_spec(study, name)), critic
        )
    return hashes


def compute_trial_keys(
    study: StudyContext, trials: list[Trial], model_hashes: dict[str | None, str]
) -> list[str]:
    """Return the key of each of `trials`, given the result of `hash_models`."""
    options = study.options
    task_hash = compute_content_hash(
        _hash_task(study.task), study.toolkit_hash, get_package_versions(), study.goal_sampler
    )
    options_hash = compute_content_hash(
        options.device, options.precision, options.compile, study.context_values
    )
    specs = {name: _get_spec(study, name) for name in model_hashes}
    objective_hashes = {spec: _hash_code(study, options.reward, spec) for spec in {*specs.values()}}
    planners = {id(trial.planner): trial.planner for trial in trials if trial.planner}
    planner_hashes = {key: _hash_planner(study, planner) for key, planner in planners.items()}

    def describe_controller(trial: Trial) -> tuple[object, ...] | None:
        if trial.planner is None:
            return None
        return (
            options_hash,
            objective_hashes[specs[trial.model_name]],
            model_hashes[trial.model_name],
            planner_hashes[id(trial.planner)],
            trial.role == "learned reward",
        )

    return [
        compute_content_hash(task_hash, trial.seed, describe_controller(trial)) for trial in trials
    ]


def _get_spec(study: StudyContext, model_name: str | None) -> Spec:
    model = study.models.get(model_name or "")
    return model.spec if model and model.spec else study.task.full_spec


def _hash_code(study: StudyContext, code: Any, spec: Spec) -> str | None:
    description = describe_code(code, spec, context=study.options.context, include_weights=True)
    if description is None:
        return None
    file_hashes = sorted(description["files"].values())
    return compute_content_hash(description["source"], description["outputs"], file_hashes)


def _hash_planner(study: StudyContext, planner: Planner) -> str | None:
    # A built-in planner consists of its settings and the toolkit's source, so it needs no probe.
    if is_user_module(type(planner).__module__):
        return _hash_code(study, planner, study.task.full_spec)
    return compute_content_hash(planner)


def _hash_task(task: Task) -> str:
    """Hash the code and the settings of `task`, and its response to seeded random actions."""
    clone = copy_task(task)
    clone.reset(seed=0)  # This state does not depend on earlier episodes.
    clone.action_space.seed(0)
    content: object = clone
    if isinstance(clone, DmControlTask):  # Its physics data is left out, since that holds timers.
        env = clone.unwrapped_env
        reward = [getattr(clone, name, None) for name in ("reward_function", "context")]
        rules = (type(env), env.task, type(env.physics), env.physics.model.ptr, reward)
        layers = [
            (type(x), get_own_attributes(x)) for x in (*list_layers(clone.env)[:-1], env.physics)
        ]
        content = (clone.system, clone.episode_steps, rules, layers, env.control_timestep())
    else:  # Only a MuJoCo file's reward reads the context.
        clone.context = None
    return compute_content_hash(content, probe_task(task))
