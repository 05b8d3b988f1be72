"""Optimizers of action sequences. They see candidates and scores, never a model.

- `sampling`: the sample, score and update loop.
- `random_shooting`: random shooting.
- `cem`: the cross-entropy method.
- `icem`: iCEM.
- `mppi`: model-predictive path integral control.
- `gradient`: projected Adam through the model.
- `policy_only`: the policy's action, with no search.
"""

from mbrl.planners.cem import CEM
from mbrl.planners.gradient import Gradient
from mbrl.planners.icem import ICEM
from mbrl.planners.mppi import MPPI
from mbrl.planners.policy_only import PolicyOnly
from mbrl.planners.random_shooting import RandomShooting
from mbrl.planners.sampling import SamplingPlanner

__all__ = ["CEM", "ICEM", "MPPI", "Gradient", "PolicyOnly", "RandomShooting", "SamplingPlanner"]
