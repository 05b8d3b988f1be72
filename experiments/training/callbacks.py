"""Notifications from online training."""

from collections.abc import Callable
from typing import Any


class Callback:
    """The base class of the `callbacks` of `train` and `explore`. Override any of its methods.

    An exception that a method raises stops the run, which can be resumed from its last episode.
    """

    def on_step(self, env_steps: int) -> None:
        """Receive the run's number of environment steps after each decision."""

    def on_update(self, metrics: dict[str, Any]) -> None:
        """Receive the result of each fit of the networks.

        Args:
            metrics: `episode` (from 1), `env_steps`, `fitted_decisions`, `model_error`, and the
                numbers of `model_updates` and `value_updates` in this fit.
        """

    def on_episode(self, metrics: dict[str, Any]) -> None:
        """Receive the result of each new episode, after its checkpoint is saved.

        Args:
            metrics: the episode's row of `metrics.csv`.
        """


class ProgressCallback(Callback):
    """Advances a progress bar, and prints a line for each episode."""

    def __init__(self, update_progress: Callable[..., None]) -> None:
        self._update_progress = update_progress

    def on_step(self, env_steps: int) -> None:
        self._update_progress(env_steps)

    def on_episode(self, metrics: dict[str, Any]) -> None:
        line = "episode {episode}: {env_steps} steps, return {return:.1f}".format(**metrics)
        self._update_progress(metrics["env_steps"], line)
