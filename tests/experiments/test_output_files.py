"""Failed writes, locked files, paths and the output of the command line."""

import ctypes
import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
from fixtures.small_runs import skip_figures

import mbrl
from mbrl.experiments import Check, evaluate
from mbrl.experiments.cli.main import main
from mbrl.experiments.cli.tasks import Tasks
from mbrl.experiments.reporting.html import Section, write_page
from mbrl.experiments.reporting.plot_style import create_figure
from mbrl.experiments.reporting.video import open_video_writer
from mbrl.experiments.studies.study_directory import StudyDirectory
from mbrl.experiments.studies.trial import TrialResult
from mbrl.storage.run_directory import RunDirectory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_failed_report_keeps_all_earlier_files(tmp_path, monkeypatch):
    skip_figures(monkeypatch)
    for name in ("report.html", "new.png", "old.png"):
        (tmp_path / name).write_text("earlier")
    expected, write_bytes = read_files(tmp_path), Path.write_bytes
    sections = [Section("Heading", figure=create_figure(), name="new")]

    def write_unless_page(path, content):
        if path.suffix == ".html":
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"report\.html could not"):
        patch.setattr(Path, "write_bytes", write_unless_page)
        write_page(tmp_path, "Title", sections, [tmp_path / "old.png"])
    assert read_files(tmp_path) == expected
    write_page(tmp_path, "Title", sections, [tmp_path / "old.png"])
    assert sorted(read_files(tmp_path)) == ["new.pdf", "new.png", "report.html"]


def test_failure_of_ffmpeg_keeps_the_earlier_video(tmp_path):
    with open_video_writer(path := tmp_path / "video.mp4", 25) as append_frame:
        append_frame(np.zeros((15, 17, 3), np.uint8))
    expected = read_files(tmp_path)
    with pytest.raises(OSError, match="ffmpeg exited"), open_video_writer(path, -1) as append_frame:
        append_frame(np.zeros((15, 17, 3), np.uint8))
    assert read_files(tmp_path) == expected


def test_locked_tables_are_skipped_but_a_locked_checkpoint_is_an_error(tmp_path, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError(errno.EACCES, "Access is denied")

    monkeypatch.setattr(os, "replace", raise_permission_error)
    with pytest.warns(UserWarning, match=r"\.csv was not updated") as warnings:
        RunDirectory(tmp_path).write_metrics([{"return": 1}])
        StudyDirectory(tmp_path).write_rows([])
    assert len(warnings) == 3
    with pytest.raises(PermissionError, match=r"model\.safetensors"):
        RunDirectory(tmp_path).write_checkpoint({})
    monkeypatch.setattr(Path, "open", raise_permission_error)
    StudyDirectory(tmp_path).append_row({"role": "asked"})
    assert not [*tmp_path.iterdir()]


def test_only_system_files_leave_a_directory_empty(tmp_path):
    for name in (".DS_Store", "._config.json", "Thumbs.db", "Desktop.ini"):
        (tmp_path / name).touch()
    RunDirectory(tmp_path).require_writable()
    (tmp_path / "notes.ini").touch()
    with pytest.raises(mbrl.InputError, match="not a run directory"):
        RunDirectory(tmp_path).require_writable()


def test_trial_file_is_verified_unless_it_has_the_released_format(tmp_path):
    directory, expected = StudyDirectory(tmp_path), TrialResult(12.5, 100, 0.01)
    directory.write_result("key", "title", expected)
    assert directory.read_result("key") == expected
    text = (path := tmp_path / "cells" / "key.json").read_text()
    path.with_stem("other").write_text(text)
    path.write_text(text.replace("12.5", "17.5"))
    assert directory.read_result("key") is directory.read_result("other") is None
    path.write_text(json.dumps({key: json.loads(text)[key] for key in ("cell", "outcome")}))
    assert directory.read_result("key") == expected


def test_plot_path_expands_home_directory(tmp_path, monkeypatch):
    skip_figures(monkeypatch)
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"episodes": 1, "episode_steps": 1, "horizon": 1, "reward": lambda s, a, n: n[:, 0]}
    evaluate("gym:Pendulum-v1", lambda s, a: s + a, plot="~/plots/returns.svg", **options)
    assert (tmp_path / "plots" / "returns.svg").is_file()


def test_json_output_excludes_native_output(monkeypatch, capfd):
    def run_command(_):
        os.write(1, b"unbuffered")
        ctypes.CDLL(None).puts(b"buffered by C")
        return {"value": float("nan")}

    monkeypatch.setattr(Tasks, "run", run_command)
    assert main(["tasks", "--json"]) == 0
    output = capfd.readouterr()
    assert (output.out, output.err) == ('{"value": null}\n', "unbufferedbuffered by C\n")


def test_control_characters_are_escaped(monkeypatch, capsys):
    name, expected = "é\x1b[2J\x9b\r", r"é\x1b[2J\x9b\r"
    assert str(mbrl.InputError(name)) == str(Check("model", [name])) == expected
    monkeypatch.setattr(Tasks, "run", lambda _: {"tasks": [{"name": name}]})
    main(["tasks"])
    assert expected in capsys.readouterr().out
