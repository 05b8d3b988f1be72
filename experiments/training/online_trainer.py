"""The loop that collects episodes and updates the networks."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mbrl.episodes import Episode
from mbrl.experiments.collection.collector import (
    EpisodeBuffer,
    collect_episode,
    derive_episode_seed,
)
from mbrl.experiments.config.online_setup import OnlineSetup
from mbrl.experiments.training.callbacks import Callback
from mbrl.models import ReplayBuffer
from mbrl.models.actor_critic.imagination import compute_step_rewards
from mbrl.objectives.terms import Reward
from mbrl.spaces import Observation
from mbrl.storage.training_history import record_training_split


class OnlineTrainer:
    """Collects episodes, and fits the model, the bonus and the value to all of them.

    An episode depends only on the seed, the weights and the earlier episodes, so a resumed run
    continues exactly as an uninterrupted one would.

    Args:
        episodes, metrics: those of the run that is resumed. `metrics` is appended to.
    """

    def __init__(
        self,
        setup: OnlineSetup,
        episodes: Iterable[Episode],
        metrics: list[dict[str, Any]],
        callbacks: Sequence[Callback],
    ) -> None:
        self.setup, self.metrics, self.callbacks = setup, metrics, callbacks
        # A tensor's device has the index that `cuda` leaves out, as the model's device does.
        device = torch.empty(0, device=setup.options.torch_device).device
        self.buffer = ReplayBuffer(episodes, setup.config.spec, device)
        self._is_exploring = setup.config.command == "explore"
        self.uses_planner = not self._is_exploring or setup.bonus is not None
        last_row = metrics[-1] if metrics else {}
        self.env_steps: int = last_row.get("env_steps", 0)
        self._seconds: float = last_row.get("seconds", 0.0)
        self._fitted_decisions: int = last_row.get("fitted_decisions", 0)
        self._model_error: float | None = last_row.get("model_error")

    def train_episode(self, max_steps: int) -> dict[str, Any]:
        """Collect and learn one episode of at most `max_steps`, and return its row of metrics."""
        start_time, task, schedule = time.perf_counter(), self.setup.task, self.setup.schedule
        seed = derive_episode_seed(self.setup.options.seed, "train", len(self.metrics))
        rng = np.random.default_rng([seed, 2])
        index, first_decision, first_step = (
            len(self.buffer),
            self.buffer.transitions,
            self.env_steps,
        )

        def on_step(episode: EpisodeBuffer) -> None:
            self._record_steps(first_step + episode.steps)
            count = first_decision + len(episode.actions)
            has_grown = count >= (1 + schedule.growth) * self._fitted_decisions
            if has_grown and self._count_intervals(count) >= 1:
                self._store_episode(episode, index)
                self._update_networks(seed)

        self.setup.collector.reset(seed=seed)
        episode = collect_episode(
            task, lambda x: self._select_action(x, rng), seed, on_step, max_steps
        )
        self._record_steps(first_step + episode.steps)
        self._store_episode(episode, index)
        count, is_last = self.buffer.transitions, episode.steps == max_steps
        final_updates = min(schedule.final_updates or 0, 2 * count) if is_last else 0
        is_due = self._fitted_decisions or self._count_intervals(count) >= 1 or is_last
        if final_updates or (count > self._fitted_decisions and is_due):
            # This fit is the one that is saved. A longer one leaves fewer errors to exploit.
            extra_intervals = (count - first_decision) / schedule.fit_every
            self._update_networks(seed, extra_intervals + final_updates / schedule.updates)
        self._seconds = round(self._seconds + time.perf_counter() - start_time, 2)
        self.metrics.append(
            {
                "episode": len(self.metrics) + 1,
                "env_steps": self.env_steps,
                "return": episode.total,
                "seconds": self._seconds,
                "complete": not is_last or max_steps == task.episode_steps,
                "model_error": self._model_error,
                "fitted_decisions": self._fitted_decisions,
                "stored_episodes": len(self.buffer),
            }
        )
        return self.metrics[-1]

    def _record_steps(self, env_steps: int) -> None:
        self.env_steps = env_steps
        for callback in self.callbacks:
            callback.on_step(env_steps)

    def _count_intervals(self, decision_count: int) -> float:
        """Count the fit intervals between the last fit and `decision_count` decisions."""
        if self._fitted_decisions:
            return (decision_count - self._fitted_decisions) / self.setup.schedule.fit_every
        return decision_count / self.setup.schedule.random_decisions

    def _select_action(self, observation: Observation, rng: np.random.Generator) -> Any:
        """Return a random action before the first fit, and then the planner's with noise."""
        task, noise = self.setup.task, self.setup.schedule.action_noise
        if not (self._fitted_decisions and self.uses_planner):
            return task.action_space.sample()
        action = self.setup.collector.act(observation)
        if not noise:
            return action
        if task.system.action_categories:
            return task.action_space.sample() if rng.random() < noise else action
        assert task.system.action_bounds is not None
        low, high = task.system.action_bounds
        return rng.normal(action, noise * (high - low) / 2).clip(low, high)

    def _store_episode(self, running_episode: EpisodeBuffer, index: int) -> None:
        """Put `running_episode` into the replay buffer at `index`, in place of its prefix."""
        for episode in running_episode.to_episodes():
            store = self.buffer.extend_last if len(self.buffer) > index else self.buffer.append
            store(replace(episode, rewards=None) if self._is_exploring else episode)

    def _update_networks(self, episode_seed: int, extra_interval_count: float = 0.0) -> None:
        """Train all networks for the elapsed fit intervals, and the model for some extra ones."""
        setup, buffer, count = self.setup, self.buffer, self.buffer.transitions
        schedule, objective, seed = setup.schedule, setup.objective, episode_seed + count
        # A long random start gets at least half the updates of as many later decisions.
        minimum = (count - self._fitted_decisions) / schedule.fit_every / 2
        interval_count = max(self._count_intervals(count), minimum)
        model_updates = max(20, round((interval_count + extra_interval_count) * schedule.updates))
        value_updates = (
            max(10, round(interval_count * schedule.value_updates)) if setup.value else 0
        )

        arguments = setup.fit_arguments.copy()
        arguments.update(steps=model_updates, hold_out=0, seed=seed)
        if setup.options.precision != "auto":
            arguments["precision"] = setup.options.precision
        if setup.value and setup.model.learns_value:
            arguments["value"] = setup.value.value
        # A user's own `fit` does not record what it was trained on.
        record_training_split(setup.model, buffer, 0, np.random.default_rng(seed))
        self._model_error = setup.model.fit(buffer, **arguments).error
        if setup.bonus:
            function = objective.fn if isinstance(objective, Reward) else None
            setup.bonus.fit(buffer, compute_step_rewards(buffer, function, buffer.device), seed)
        if setup.value:
            assert isinstance(objective, Reward)
            setup.value.fit(
                setup.model,
                buffer,
                steps=value_updates,
                reward=objective,
                bonus=setup.bonus,
                seed=seed,
            )
        self._fitted_decisions = count
        setup.collector.schedule_warmup()
        metrics = {
            "episode": len(self.metrics) + 1,
            "env_steps": self.env_steps,
            "fitted_decisions": count,
            "model_error": self._model_error,
            "model_updates": model_updates,
            "value_updates": value_updates,
        }
        for callback in self.callbacks:
            callback.on_update(dict(metrics))
