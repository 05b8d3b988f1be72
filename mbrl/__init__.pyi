from .control.mpc import MPC as MPC
from .control.planning_step import Plan as Plan
from .episodes import Episode as Episode
from .episodes import Episodes as Episodes
from .errors import InputError as InputError
from .errors import PlanningError as PlanningError
from .loading import load as load
from .model import Model as Model
from .model import Step as Step
from .model import Trajectory as Trajectory
from .objectives.base import Context as Context
from .objectives.base import Objective as Objective
from .objectives.base import StepReward as StepReward
from .objectives.goal import Goal as Goal
from .objectives.goal import Waypoints as Waypoints
from .objectives.terms import ActionChange as ActionChange
from .objectives.terms import Constraint as Constraint
from .objectives.terms import Disagreement as Disagreement
from .objectives.terms import Reward as Reward
from .objectives.terms import Terminal as Terminal
from .objectives.terms import Track as Track
from .objectives.terms import Value as Value
from .planner import Planner as Planner
from .planner import Search as Search
from .spec import Spec as Spec
from .tasks import make_task as make_task

__version__: str
