"""Tests of trials in other processes. There are few, since each process takes seconds to start."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from mbrl.errors import InputError
from mbrl.experiments import study
from mbrl.experiments.cli.main import main
from mbrl.experiments.parallel.executors import open_executor
from mbrl.experiments.studies import run as run_module
from mbrl.experiments.studies.study_directory import StudyDirectory
from mbrl.experiments.user_code.importing import import_reference

TASK = "gym:Pendulum-v1"
USER_SOURCE = """
import functools, torch
import study_neighbour

class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
    def forward(self, state, action):
        change = super().forward(torch.cat([state, action], 1)) + 0.1 * torch.randn(3)
        return state + get_scale() * change

@functools.cache
def get_scale():
    return study_neighbour.SCALE

def reward(state, action, next_state):
    return next_state[:, 0]
"""
NOTEBOOK_SOURCE = """
from mbrl.planners import CEM

class HalvingPlanner(CEM):
    def plan(self, search):
        return 0.5 * super().plan(search)
"""


@pytest.fixture
def user_file(tmp_path, monkeypatch):
    """The user's file, which imports another one."""
    monkeypatch.setattr(run_module, "write_report", lambda *_: None)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "study_neighbour.py").write_text("SCALE = 0.1")
    (file := tmp_path / "user_model.py").write_text(USER_SOURCE)
    return file


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def collect_returns(result):
    return {row["cell"]: row["return"] for row in result.cells}


def list_listening_addresses(*pids):
    connections = [
        connection for pid in pids for connection in psutil.Process(pid).net_connections()
    ]
    return {
        connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN
    }


@contextlib.contextmanager
def start_module(*arguments, **options):
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_cluster_that_loses_a_worker_gives_the_local_returns(user_file, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    (cluster_directory := tmp_path / "cluster").mkdir()
    file = cluster_directory / "scheduler.json"
    local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    shared = (*local, "--scheduler-file", file)
    worker = (
        "dask",
        "worker",
        *shared,
        "--no-nanny",
        "--nthreads",
        1,
        "--local-directory",
        cluster_directory,
    )
    with (
        start_module("dask", "scheduler", *shared, "--port", 0, cwd=cluster_directory) as scheduler,
        start_module(*worker, cwd=cluster_directory) as killed_worker,
        start_module(*worker, cwd=cluster_directory) as other_worker,
    ):
        exec(NOTEBOOK_SOURCE, notebook := {"__name__": "__main__"})
        model, reward = (
            import_reference(f"{user_file}:Model"),
            import_reference(f"{user_file}:reward"),
        )
        for path in tmp_path.glob("*.py"):  # No disk is shared.
            path.unlink()
        settings = {"reward": reward, "episode_steps": 20, "budget": 12}
        run = functools.partial(
            study, TASK, model, notebook["HalvingPlanner"], [2, 4], 8, **settings
        )
        expected = run(workers=0)

        write_result = StudyDirectory.write_result
        with distributed.Client(scheduler_file=file, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            pids = {pid: address for address, pid in client.run(os.getpid).items()}
            assert list_listening_addresses(scheduler.pid, *pids) == {"127.0.0.1"}
            interrupted = []

            def write_and_kill(*arguments):
                write_result(*arguments)
                if not interrupted:
                    assert not list_listening_addresses(os.getpid())
                    interrupted.extend(client.processing()[pids[killed_worker.pid]])
                    if interrupted:
                        killed_worker.kill()

            monkeypatch.setattr(StudyDirectory, "write_result", write_and_kill)
            result = run(cluster=client.scheduler.address, out=tmp_path / "out")
        assert interrupted
        assert (killed_worker.wait(), other_worker.poll()) == (-9, None)
    assert not result.failures
    assert len(result.cells) == 24
    assert collect_returns(result) == collect_returns(expected)


def test_closing_the_executor_releases_its_jobs_on_a_shared_client():
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=1, processes=False, **local
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):

        def run_job(should_wait):
            return should_wait and distributed.Event("go").wait(60)

        with open_executor(cluster=client) as executor:
            next(executor.run(run_job, [False, True]))
        try:
            wait_until(lambda: not cluster.scheduler.tasks, timeout=10)
        finally:
            distributed.Event("go", client).set()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there always is a display")
def test_worker_without_a_display_imports_mujoco_without_warnings():
    code = """
import importlib
from mbrl.experiments.parallel import executors
assert executors._run_job(lambda x: x, importlib.import_module, "dm_control.suite").ALL_TASKS
"""
    unset = ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY", "PYOPENGL_PLATFORM")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")


def test_killed_command_resumes_to_the_same_returns(user_file, tmp_path, capsys):
    def build_command(out, *extra_flags):
        flags = "--planners cem --horizons 2 4 --seeds 10 --budget 12 --episode-steps 20 --json"
        user_flags = ("--models", f"{user_file}:Model", "--reward", f"{user_file}:reward")
        return [
            "study",
            TASK,
            *user_flags,
            *flags.split(),
            "--out",
            str(tmp_path / out),
            *extra_flags,
        ]

    with start_module("mbrl", *build_command("killed", "--workers", "1")) as process:
        wait_until(lambda: len(list(tmp_path.glob("killed/cells/[!.]*"))) >= 3)
        children = psutil.Process(process.pid).children()
        assert not list_listening_addresses(process.pid, *(child.pid for child in children))

    def is_alive(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, children)))
    assert main(build_command("killed", "--workers", "0")) == 0
    resumed = json.loads(capsys.readouterr().out)
    assert resumed["reused"] >= 3
    assert resumed["played"] == 30 - resumed["reused"] > 0

    assert main(build_command("uninterrupted", "--workers", "0")) == 0
    killed, uninterrupted = (
        [line.split(",")[:6] for line in (tmp_path / out / "results.csv").read_text().splitlines()]
        for out in ("killed", "uninterrupted")
    )
    assert (len(uninterrupted), killed) == (21, uninterrupted)


def test_crashed_worker_fails_only_its_own_job():
    def run_job(kind):
        if kind == "crash":
            os._exit(3)
        if kind == "exit":
            sys.exit("enough")
        return torch.get_num_threads(), os.environ["OPENBLAS_NUM_THREADS"]

    with open_executor(workers=1) as executor:
        results = dict(executor.run(run_job, ["crash", "exit", "fine"]))
        with pytest.raises(InputError, match="--workers 0"):
            next(executor.run(run_job, [threading.Lock()]))
    assert "The worker failed" in results["crash"].message
    assert results["exit"].message.endswith("SystemExit: enough")
    assert results["fine"] == (1, "1")
