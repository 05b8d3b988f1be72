import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

# The range of the number that ends each printed line.
EXPECTED = {
    "own_function": [(0.99, 1)],
    "own_network": [(-500, 0)],
    "own_gru": [],  # test_study.py studies it.
    "planted_faults": [(3, 10), (8, 20), (10, 60)],
    "own_robot": [(0, 0.05)],
    "logs_to_controller": [(1, 1), (0, 0.03)],
    "physics_plus_residual": [(-400, 0)],
    # The normal distribution's 98% point lies 2.05 deviations of 0.05 out.
    "constraint_under_uncertainty": [(0.09, 0.12), (0.005, 0.05)],
}


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.stem)
def test_example(file, capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(file), run_name="__main__")
    numbers = re.findall(r": (\S+)$", capsys.readouterr().out, re.MULTILINE)
    for number, (low, high) in zip(numbers, EXPECTED[file.stem], strict=True):
        assert low <= float(number) <= high
