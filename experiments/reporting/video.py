"""Recording a task to an MP4 or GIF file."""

import contextlib
import errno
import io
import itertools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from mbrl.errors import InputError
from mbrl.spaces import Array
from mbrl.storage.atomic_files import write_atomically
from mbrl.tasks import Task
from mbrl.validation import require_choice

_TARGET_FRAME_RATE = 25


def prepare_video_path(file: str | os.PathLike[str]) -> Path:
    """Validate the name of an MP4 or GIF `file`, create its directory, and return its path."""
    path = Path(file).expanduser()
    require_choice("video format", path.suffix.lower(), (".mp4", ".gif"))
    if path.is_dir():
        raise InputError(f"The video must be a file, but {path} is a directory.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def compute_frame_stride(steps_per_second: float) -> tuple[int, float]:
    """Return the steps per frame and the frames per second of a real-time video."""
    stride = max(1, round(steps_per_second / _TARGET_FRAME_RATE))
    return stride, steps_per_second / stride


@contextlib.contextmanager
def open_video_writer(path: Path, frame_rate: float) -> Iterator[Callable[[Array], None]]:
    """Yield a function that appends a frame [height, width, 3] to the video at `path`."""
    open_writer = _open_gif_writer if path.suffix.lower() == ".gif" else _open_mp4_writer
    with (
        write_atomically(path, is_derived=True) as temporary_path,
        open_writer(temporary_path, frame_rate) as append_frame,
    ):
        yield append_frame


@contextlib.contextmanager
def _open_gif_writer(path: Path, frame_rate: float) -> Iterator[Callable[[Array], None]]:
    import imageio.v2 as imageio

    with imageio.get_writer(path, mode="I", duration=1000 / frame_rate, loop=0) as writer:
        yield writer.append_data


@contextlib.contextmanager
def _open_mp4_writer(path: Path, frame_rate: float) -> Iterator[Callable[[Array], None]]:
    """Pipe the frames to ffmpeg. Unlike imageio's writer, this one checks its exit status."""
    import imageio_ffmpeg  # type: ignore[import-untyped]
    from PIL import Image

    command = [
        *(imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-xerror", "-loglevel", "error"),
        *("-f", "ppm_pipe", "-framerate", f"{frame_rate:.6f}", "-i", "-"),
        *("-vcodec", "libx264", "-pix_fmt", "yuv420p", "-crf", "25"),
        *("-vf", "scale=ceil(iw/16)*16:ceil(ih/16)*16"),  # Players expect whole macroblocks.
        f"file:{path}",
    ]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)

        def append_frame(frame: Array) -> None:
            assert process.stdin is not None
            Image.fromarray(frame).convert("RGB").save(buffer := io.BytesIO(), "PPM")
            # If ffmpeg has failed, its exit status reports that below.
            with contextlib.suppress(OSError):
                process.stdin.write(buffer.getvalue())

        try:
            yield append_frame
        finally:
            process.communicate()
        log.seek(0)
        if (errors := log.read().decode(errors="replace").strip()) or process.returncode:
            raise OSError(errno.EIO, f"ffmpeg exited with status {process.returncode}. {errors}")


@contextlib.contextmanager
def record_video(task: Task, file: str | os.PathLike[str]) -> Iterator[None]:
    """Record the steps of `task` during the block to an MP4 or GIF `file`, in real time."""
    path = prepare_video_path(file)
    task.reset(seed=0)
    task.render()  # Fail before the episode if rendering is unavailable.
    stride, frame_rate = compute_frame_stride(task.metadata["render_fps"] * task.action_repeat)
    with open_video_writer(path, frame_rate) as append_frame:
        step_indices = itertools.count()

        def record_step() -> None:
            if next(step_indices) % stride == 0:
                append_frame(task.render())

        task.on_step = record_step
        try:
            yield
        finally:
            task.on_step = None
