"""Selection of the OpenGL backend, and rendering of MuJoCo with or without a display."""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

from mbrl.errors import InputError
from mbrl.spaces import Array

_FRAME_HEIGHT, _FRAME_WIDTH = 240, 320


def require_dm_control() -> None:
    """Check that dm_control is installed and choose the backend. Call this before importing it."""
    if importlib.util.find_spec("dm_control") is None:
        raise InputError(
            "Suite tasks, MuJoCo files and the simulator need dm_control, which is not installed. "
            "Run: pip install --no-deps dm-control"
        )
    choose_backend()


@functools.cache
def load_triton() -> None:
    """Import Triton now, because torch's later import of it crashes once Mesa is loaded.

    Each of the two contains its own LLVM. If Mesa is already loaded, Triton is linked so that it
    prefers its own symbols.
    """
    if sys.platform == "linux":
        flags = sys.getdlopenflags()
        sys.setdlopenflags(flags | os.RTLD_DEEPBIND if "OpenGL" in sys.modules else flags)
        try:
            with contextlib.suppress(ImportError):  # Torch's CPU builds have no Triton.
                importlib.import_module("triton")
        finally:
            sys.setdlopenflags(flags)


@functools.cache
def choose_backend() -> None:
    """Set MUJOCO_GL if it is unset and there is no display. Call this before importing MuJoCo."""
    load_triton()
    is_configured = any(map(os.environ.get, ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY")))
    if is_configured or sys.platform != "linux":
        return
    os.environ["MUJOCO_GL"] = "egl"
    try:
        egl = importlib.import_module("mujoco.egl")
        if egl.create_initialized_egl_device_display() == egl.EGL.EGL_NO_DISPLAY:
            raise RuntimeError("EGL has no device")
    except Exception:  # PyOpenGL raises many types of error if the library or a driver is missing.
        os.environ["MUJOCO_GL"] = "off"


def render_physics(
    physics: Any, height: int = _FRAME_HEIGHT, width: int = _FRAME_WIDTH, **options: Any
) -> Array:
    """Render dm_control's `physics` as [height, width, 3], from its first camera if it has one."""
    settings = physics.model.vis.global_
    min_height, min_width = max(height, _FRAME_HEIGHT), max(width, _FRAME_WIDTH)
    with translate_render_errors():
        if settings.offheight < min_height or settings.offwidth < min_width:
            settings.offheight = max(settings.offheight, min_height)
            settings.offwidth = max(settings.offwidth, min_width)
            _release_contexts(physics)
        return physics.render(height, width, 0 if physics.model.ncam else -1, **options)


def _release_contexts(physics: Any) -> None:
    """Free the rendering contexts, whose framebuffer keeps the size that it was created with."""
    if contexts := physics._contexts:
        physics._contexts = None
        contexts.mujoco.free()
        contexts.gl.free()


@contextlib.contextmanager
def translate_render_errors() -> Iterator[None]:
    """Convert a rendering failure in the block to an `InputError` that names what to install."""
    choose_backend()
    try:
        if os.environ.get("MUJOCO_GL") == "off":  # Gymnasium would also fail in a destructor.
            raise RuntimeError("no OpenGL backend is available")
        yield
    except Exception as error:
        raise InputError(
            f"This machine cannot render ({error}). Install EGL, on Debian or Ubuntu with "
            "`apt install libegl1 libgl1-mesa-dri`, and leave MUJOCO_GL unset or set it to egl."
        ) from error
