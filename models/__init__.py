"""Dynamics models, and the values, distances and bonuses that are learned beside them.

- `function`: a user's function or module as a model.
- `trainable`, `trainable_losses`, `wrapper`: the training of a user's model.
- `ensemble`: a probabilistic ensemble (PETS).
- `latent`: latent world models.
- `simulator`: MuJoCo as a model.
- `actor_critic`: value and policy learning.
- `goals`: learned distances and subgoals.
- `exploration_bonuses`: intrinsic rewards.
- `common`: what all learned models share.
"""

from mbrl.models.actor_critic.learner import ActorCritic
from mbrl.models.actor_critic.settings import ValueSettings
from mbrl.models.common.learned_model import FitReport, LearnedModel
from mbrl.models.common.replay_buffer import ReplayBuffer, SequenceBatch
from mbrl.models.ensemble.model import Ensemble, Prediction
from mbrl.models.exploration_bonuses import Bonus, Curiosity, Novelty
from mbrl.models.function import FunctionModel, RecurrentModel
from mbrl.models.goals.c_learning import CLearning
from mbrl.models.goals.distance import Distance, HindsightBatch
from mbrl.models.goals.guide import GoalGuide
from mbrl.models.goals.quasimetric import Quasimetric
from mbrl.models.latent.base import LatentModel
from mbrl.models.latent.encoders import Preprocessor
from mbrl.models.latent.rssm import RSSM, RSSMSettings
from mbrl.models.latent.settings import LatentSettings
from mbrl.models.latent.value_latent import ValueLatent, ValueLatentSettings
from mbrl.models.simulator import Simulator
from mbrl.models.trainable import Trainable

__all__ = [
    "RSSM",
    "ActorCritic",
    "Bonus",
    "CLearning",
    "Curiosity",
    "Distance",
    "Ensemble",
    "FitReport",
    "FunctionModel",
    "GoalGuide",
    "HindsightBatch",
    "LatentModel",
    "LatentSettings",
    "LearnedModel",
    "Novelty",
    "Prediction",
    "Preprocessor",
    "Quasimetric",
    "RSSMSettings",
    "RecurrentModel",
    "ReplayBuffer",
    "SequenceBatch",
    "Simulator",
    "Trainable",
    "ValueLatent",
    "ValueLatentSettings",
    "ValueSettings",
]
