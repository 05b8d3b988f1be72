"""The true MuJoCo physics as a model.

- `model`: `Simulator`.
- `compatibility`: checks of an environment's wrappers and overrides.
- `state_estimation`: recovery of the physics state from an observation.
- `backends`: batched and per-step rollouts.
- `batched_data`: named access to batched `MjData` fields.
- `suite_functions`: vectorized observations and rewards of the dm_control suite.
"""

from mbrl.models.simulator.model import Simulator

__all__ = ["Simulator"]
