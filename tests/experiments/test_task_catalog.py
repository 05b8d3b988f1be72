"""The `mbrl tasks` command."""

from mbrl.experiments.cli.main import main


def test_tasks_command_lists_dimensions_and_simulator_backends(capsys, monkeypatch):
    monkeypatch.setattr(
        "mbrl.experiments.config.task_catalog.list_suite_names", lambda: ["cup-catch", "fish-swim"]
    )
    assert main(["tasks"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [
        ["ball_in_cup-catch", "8", "2", "4", "batched"],
        ["fish-swim", "24", "5", "2", "dm_control"],
    ]
