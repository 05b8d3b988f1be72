"""`python -m mbrl` is the `mbrl` program."""

import sys
from importlib.metadata import distribution

if __name__ == "__main__":
    sys.exit(distribution("mbrl-mpc").entry_points["mbrl"].load()())
