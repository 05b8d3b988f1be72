"""Model-based planning: any model, any planner, any objective, one loop.

Docstrings name these tensor axes:

    E  environments controlled at once      S  features of an observation vector
    N  candidate plans                      A  dimensions of an action
    P  particles that follow each plan      L  dimensions of a latent
    H  horizon, in decisions                F  features that values and policies read
    T  decisions of an episode              G  dimensions of a goal
    M  members of an ensemble               B  any flat batch
"""

from pathlib import Path

import lazy_loader

__version__ = "0.2.0"

# In a checkout the subpackages are siblings of this directory; installing moves them into it.
_checkout = Path(__file__).parent.parent
if (_checkout / "setup.cfg").is_file() and (_checkout / "planners").is_dir():
    __path__.append(str(_checkout))

# The public names are listed in __init__.pyi and imported on first use: torch takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
