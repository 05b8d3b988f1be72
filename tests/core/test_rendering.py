"""Selection of the OpenGL backend, and rendering."""

import os
import subprocess
import sys

import numpy as np
import pytest
from dm_control.mujoco import Physics

from mbrl.tasks.rendering import choose_backend, render_physics


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms always have a display")
@pytest.mark.parametrize(("name", "size"), [("quadruped-escape", 101), ("gym:Hopper-v5", 11)])
def test_state_observations_need_no_graphics(name, size):
    code = f"""
import mbrl
task = mbrl.make_task("{name}")
print(task.reset()[0].shape)
try:
    task.render()
except mbrl.InputError as error:
    print(error)
"""
    unset = ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY", "PYOPENGL_PLATFORM")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    environment["__EGL_VENDOR_LIBRARY_FILENAMES"] = os.devnull  # EGL then finds no driver.
    process = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert f"({size},)" in process.stdout
    assert "libegl1" in process.stdout


@pytest.mark.parametrize("first_line", ["", "import dm_control.suite"])
def test_torch_loads_its_compiler_after_graphics(first_line):
    code = f"{first_line}\nimport mbrl; mbrl.make_task('cartpole-swingup'); import torch._dynamo"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_framebuffer_grows_to_the_requested_size():
    xml = """<mujoco><visual><global offwidth="80" offheight="80"/></visual>
        <worldbody><geom size="1"/></worldbody></mujoco>"""
    physics = Physics.from_xml_string(xml)
    assert render_physics(physics).shape == (240, 320, 3)
    expected = render_physics(Physics.from_xml_string(xml), 400, 400)
    assert expected.any()
    assert np.array_equal(render_physics(physics, 400, 400), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms always have a display")
def test_egl_is_chosen_without_dm_control(monkeypatch):
    for name in ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("dm_control", "dm_control._render"):
        monkeypatch.setitem(sys.modules, name, None)
    choose_backend.__wrapped__()
    assert os.environ["MUJOCO_GL"] == "egl"
