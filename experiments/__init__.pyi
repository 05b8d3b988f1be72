from .catalog import tasks as tasks
from .evaluation import Evaluation as Evaluation
from .evaluation import evaluate as evaluate
from .learning import Schedule as Schedule
from .options import Options as Options
from .training import Training as Training
from .training import train as train
