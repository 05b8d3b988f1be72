"""Execution of one function over many jobs: in this process, on local cores or with Dask."""

import concurrent.futures
import contextlib
import copy
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import loky

from mbrl.errors import InputError
from mbrl.experiments.user_code.importing import describe_error
from mbrl.experiments.user_code.serialization import is_user_file, serialize_by_value
from mbrl.validation import require_count

_SINGLE_THREAD_ENVIRONMENT = {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA")
}
_CONNECT_TIMEOUT_SECONDS = 10
_MAX_WORKERS_PER_CORE = 4


@dataclass(frozen=True)
class Failure:
    """The result of a job that raised an exception, or whose process died."""

    message: str


class JobExecutor:
    """Runs jobs sequentially in this process, where a debugger can reach them."""

    @property
    def worker_count(self) -> int:
        """The number of jobs that run concurrently."""
        return 1

    def run[Job, Result](
        self, function: Callable[[Job], Result], jobs: Sequence[Job]
    ) -> Iterator[tuple[Job, Result | Failure]]:
        """Call a fresh copy of `function` on each job, and yield both in order of completion."""
        for job in jobs:
            yield job, _run_job(copy.deepcopy, function, job)

    def close(self) -> None:
        """Cancel the jobs that are still running."""


@contextlib.contextmanager
def open_executor(workers: int | None = None, cluster: Any = None) -> Iterator[JobExecutor]:
    """Open an executor that gives each job one thread.

    Args:
        workers: the number of local processes; by default one per core. 0 runs in this process.
        cluster: a Dask scheduler's address, a cluster or a client, in place of `workers`.
    """
    if cluster is not None and workers is not None:
        raise InputError("A cluster has its own workers. Pass either --cluster or --workers.")
    worker_count = loky.cpu_count() if workers is None else workers
    require_count(0, workers=worker_count)
    if worker_count > (max_worker_count := _MAX_WORKERS_PER_CORE * (os.cpu_count() or 1)):
        raise InputError(
            f"workers={worker_count} exceeds the limit of {max_worker_count} "
            f"({_MAX_WORKERS_PER_CORE} per CPU core)."
        )
    executor: JobExecutor
    if cluster is not None:
        executor = _DaskExecutor(cluster)
    else:
        executor = _ProcessExecutor(worker_count) if worker_count else JobExecutor()
    with contextlib.closing(executor):
        yield executor


class _ProcessExecutor(JobExecutor):
    """Uses one pool per process, because a pool fails all of its jobs when one process dies."""

    def __init__(self, worker_count: int) -> None:
        # Nothing is sent. On every platform, the system closes the pipe when this process dies.
        self._pipe_reader, self._pipe_writer = multiprocessing.Pipe(duplex=False)
        # A process starts with its first job.
        self._pools = [self._create_pool() for _ in range(worker_count)]

    @property
    def worker_count(self) -> int:
        return len(self._pools)

    def run[Job, Result](
        self, function: Callable[[Job], Result], jobs: Sequence[Job]
    ) -> Iterator[tuple[Job, Result | Failure]]:
        pickled_function, *pickled_jobs = serialize_by_value([function, *jobs])
        pending = list(zip(jobs, pickled_jobs, strict=True))[::-1]
        available_indices = list(range(self.worker_count))
        running: dict[concurrent.futures.Future[Any], tuple[Job, int]] = {}
        while pending or running:
            while pending and available_indices:
                (job, pickled_job), index = pending.pop(), available_indices.pop()
                running[self._submit_job(index, pickled_function, pickled_job)] = job, index
            for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                job, index = running.pop(future)
                available_indices.append(index)
                yield job, _get_result(future)

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(kill_workers=True)
        self._pipe_reader.close()
        self._pipe_writer.close()

    def _submit_job(self, index: int, function: bytes, job: bytes) -> Any:
        try:
            return self._pools[index].submit(_run_job, pickle.loads, function, job)
        except loky.BrokenProcessPool:
            self._pools[index] = self._create_pool()
            return self._submit_job(index, function, job)

    def _create_pool(self) -> Any:
        # Unlike the standard library's, loky's processes do not run the user's script again.
        return loky.ProcessPoolExecutor(
            1,
            initializer=_initialize_worker,
            initargs=(self._pipe_reader,),
            env=_SINGLE_THREAD_ENVIRONMENT,
        )


class _DaskExecutor(JobExecutor):
    """Dask reassigns the jobs of a lost worker, and fails a job that repeatedly kills workers."""

    def __init__(self, cluster: Any) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError(
                'A cluster needs the package distributed: pip install ".[cluster]".'
            ) from None
        self._client, self._owns_client = cluster, not isinstance(cluster, distributed.Client)
        if self._owns_client:
            try:
                if cluster == "":
                    raise ValueError("the address is empty")
                self._client = distributed.Client(
                    cluster, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
                )
            except (OSError, ValueError, TypeError) as error:
                raise InputError(
                    f"Cannot connect to a Dask scheduler at cluster={cluster!r}: {error}"
                ) from None
        self._futures: dict[Any, Any] = {}

    @property
    def worker_count(self) -> int:
        try:
            return sum(self._client.nthreads().values())
        except (OSError, RuntimeError, AttributeError) as error:  # A closed client raises the last.
            raise InputError(f"Lost the connection to the Dask scheduler: {error}") from None

    def run[Job, Result](
        self, function: Callable[[Job], Result], jobs: Sequence[Job]
    ) -> Iterator[tuple[Job, Result | Failure]]:
        # Each task carries the function, because Dask would send all tasks that share an input to
        # the one worker that holds it. Few are submitted at a time, to limit the scheduler's load.
        pickled_function, *pickled_jobs = serialize_by_value([function, *jobs])
        pending = list(zip(jobs, pickled_jobs, strict=True))[::-1]
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        while pending or self._futures:
            max_submitted_count = 2 * max(1, self.worker_count)
            while pending and len(self._futures) < max_submitted_count:
                job, pickled_job = pending.pop()
                future = self._client.submit(
                    _run_job, pickle.loads, pickled_function, pickled_job, pure=False
                )
                self._futures[future] = job
                future.add_done_callback(finished.put)
            try:
                future = finished.get(timeout=1)
            except queue.Empty:  # Workers may have joined in the meantime.
                continue
            yield self._futures.pop(future), _get_result(future)

    def close(self) -> None:
        while self._futures:  # Its callback keeps a future alive, and with it the task.
            self._futures.popitem()[0].release()
        if self._owns_client:
            self._client.close()


def _run_job(deserialize: Callable[[Any], Any], function: Any, job: Any) -> Any:
    """Return `function(job)` on one thread, or a `Failure` that locates the user's error."""
    import torch

    from mbrl.tasks import rendering

    rendering.choose_backend()  # Unpickling a task imports MuJoCo.
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # The simulator uses this number too.
    try:
        return deserialize(function)(deserialize(job))
    except (Exception, SystemExit) as error:
        files = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
        message = describe_error(error, {Path(file) for file in files if is_user_file(file)})
        return Failure(message or f"{type(error).__name__}: {error}")
    finally:
        torch.set_num_threads(thread_count)


def _get_result(future: Any) -> Any:
    try:
        return future.result()
    except Exception as error:  # `_run_job` returns a job's errors, so this is the worker's.
        reason = " ".join(str(error).split())
        return Failure(f"The worker failed ({type(error).__name__}): {reason}")


def _initialize_worker(parent_pipe: Any) -> None:
    """Leave stdout and SIGINT to the parent process, and exit when it closes `parent_pipe`."""
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait_for_parent_exit() -> None:
        with contextlib.suppress(EOFError, OSError):
            parent_pipe.recv_bytes()
        os._exit(1)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
