import json

import numpy as np
import pytest

import mbrl
from mbrl.experiments import inspect
from mbrl.experiments.cli.main import main

COLUMNS = ["--observations", "level", "--actions", "valve"]


@pytest.fixture
def log(tmp_path):
    """Write 60 rows at 10 Hz, with an unmarked reset after 30."""
    valve = np.random.default_rng(0).uniform(-1, 1, 60)
    level = np.r_[0, 0.1 * valve.cumsum()[:-1]] + 20 * (np.arange(60) >= 30)
    table, path = np.c_[0.1 * np.arange(60), level, valve, valve], tmp_path / "tank.csv"
    np.savetxt(path, table, delimiter=",", header="time,level,valve,x\x1b[2J", comments="")
    return path


def test_inspect_command_prints_json(log, capsys):
    assert main(["inspect", str(log), *COLUMNS, "--action-bounds", "-2", "2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["episodes"], result["transitions"], result["decision_seconds"]) == (2, 58, 0.1)
    assert result["actions"] == [{"name": "valve", "low": -2, "high": 2}]
    assert result["files"][0]["columns"]["time"] == ["time"]
    (finding,) = result["findings"]
    assert (finding["kind"], finding["count"]) == ("discontinuity", 1)
    assert "line 31" in finding["message"]


def test_no_validate_loads_every_transition(log, capsys):
    assert main(["inspect", str(log), *COLUMNS, "--no-validate"]) == 0
    assert "1 of length 59, with 59 transitions" in capsys.readouterr().out


def test_summary_escapes_control_characters(log):
    text = str(inspect(log, observations=["level"], actions=["valve"]))
    assert r"unused: x\x1b[2J" in text
    assert "\x1b" not in text


def test_plot_marks_dropped_transition(log, tmp_path):
    path = tmp_path / "plots" / "log.png"
    inspection = inspect(log, observations=["level"], actions=["valve"], plot=path)
    assert path.read_bytes().startswith(b"\x89PNG")
    (marks,) = inspection.plot().axes[0].collections
    assert [segment[0, 0] for segment in marks.get_segments()] == [29.5]
    with pytest.raises(mbrl.InputError, match=r"plot must end in one of \.png"):
        inspect(log, plot=log)


def test_fit_command_begins_with_summary(log, tmp_path, capsys):
    main(["inspect", str(log), *COLUMNS])
    summary = capsys.readouterr().out.partition("Findings")[0]
    options = ["--delay", "0", "--updates", "1", "--out", str(tmp_path / "run")]
    assert main(["fit", str(log), *COLUMNS, *options]) == 0
    assert capsys.readouterr().err.startswith(f"{summary}mbrl: Dropped 1 transition")
