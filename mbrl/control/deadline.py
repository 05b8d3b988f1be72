"""The time limit of a decision."""

import math
import time

import torch

from mbrl.errors import InputError

_SAFETY_FACTOR = 1.25
"""Work starts only if it would meet the deadline at this multiple of its previous duration."""


class Deadline:
    """Times successive decisions. The first iteration of a decision always runs.

    Attributes:
        missed_count: the number of decisions that took longer than `seconds`.
    """

    def __init__(self, seconds: float, device: torch.device) -> None:
        if not 0 < seconds < math.inf:
            raise InputError(f"deadline must be a number of seconds above 0, not {seconds!r}.")
        self.seconds, self.device = seconds, device
        self.missed_count = 0
        self._start_time = self._iteration_start_time = 0.0

    def start(self) -> None:
        """Mark the start of a decision."""
        self._start_time = self._iteration_start_time = time.perf_counter()

    def has_time_for(self, seconds: float) -> bool:
        """Return whether work that previously took `seconds` would end before the deadline."""
        return time.perf_counter() + _SAFETY_FACTOR * seconds <= self._start_time + self.seconds

    def can_iterate_again(self) -> bool:
        """Mark the end of an iteration, and return whether there is time for another as long."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        previous_time, self._iteration_start_time = self._iteration_start_time, time.perf_counter()
        return self.has_time_for(self._iteration_start_time - previous_time)

    def stop_timing(self) -> None:
        """Mark the end of a decision, and count it if it was late."""
        if time.perf_counter() > self._start_time + self.seconds:
            self.missed_count += 1
