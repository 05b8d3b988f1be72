"""The conformance checks accept the built-in planners and reject faulty ones."""

from dataclasses import dataclass

import pytest
import torch
from fixtures.systems import SEARCHES

import mbrl
from mbrl import battery
from mbrl.planners import SamplingPlanner


@pytest.mark.parametrize("planner_class", SEARCHES)
@pytest.mark.parametrize("check", battery.CHECKS)
def test_built_in_planner_passes_check(planner_class, check):
    check(planner_class())


def test_battery_rejects_global_rng():
    @dataclass(frozen=True, kw_only=True)
    class UnseededPlanner(SamplingPlanner):
        def propose(self, search, noise, iteration):
            return torch.randn(noise.shape)

    with pytest.raises(AssertionError, match="same seed"):
        battery.check_seeding(UnseededPlanner())


def test_battery_rejects_unclipped_candidates():
    @dataclass(frozen=True, kw_only=True)
    class UnclippedPlanner(mbrl.Planner):
        def improve(self, search, score, noise, iteration):
            return search.remember(noise, score(noise))

    with pytest.raises(AssertionError, match="bounds"):
        battery.check_planner(UnclippedPlanner())
