"""An animation of one episode, with each plan's prediction beside the realized trajectory."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mbrl.control.mpc import MPC
from mbrl.errors import InputError
from mbrl.experiments.collection.collector import EpisodeBuffer
from mbrl.experiments.diagnostics.open_loop import (
    OpenLoopPredictor,
    Sequences,
    read_constant_context,
    seed_model_call,
)
from mbrl.experiments.diagnostics.prediction_examples import unwrap_angles
from mbrl.experiments.diagnostics.prediction_metrics import can_predict_vectors
from mbrl.experiments.reporting.plot_style import (
    COLORS,
    add_legend,
    create_figure,
    format_decision_duration,
    format_panel,
    set_y_limits,
)
from mbrl.experiments.reporting.video import (
    compute_frame_stride,
    open_video_writer,
    prepare_video_path,
)
from mbrl.models.common.replay_buffer import ReplayBuffer
from mbrl.spaces import Array
from mbrl.tasks import Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DEFAULT_FEATURE_COUNT, _MAX_FEATURE_COUNT = 6, 12
_MAX_FRAME_COUNT, _SCENE_SIZE = 600, 320
"""These limit memory: scenes are stored until the episode ends, and a GIF is built in memory."""

_DPI = 80
"""At this resolution, each fifth of an inch is one macroblock of MP4: 16 pixels."""

_ACTUAL, _PLANNED, _OPEN_LOOP = "actual", "planned", "open-loop prediction for the executed actions"
_STYLES: dict[str, dict[str, Any]] = {
    _ACTUAL: {"color": "k", "linewidth": 1.0},
    _PLANNED: {"color": COLORS[0], "linewidth": 2.2},
    _OPEN_LOOP: {"color": COLORS[4], "linewidth": 1.8, "linestyle": "--"},
}


class PlanAnimation:
    """Records the plans and rendered scenes of one episode, and writes them as a video.

    The arguments are validated here, before any planning.

    Args:
        file: the MP4 or GIF file.
        features: the features or groups to plot; by default the first that change.
        task, mpc: the environment and its controller.
        seed: the seed of the episode, from which the first scene is rendered.
        context: the constant context that the controller receives.
    """

    def __init__(
        self,
        file: str | os.PathLike[str],
        features: Sequence[str | int],
        task: Task,
        mpc: MPC,
        seed: int,
        context: Any = None,
    ) -> None:
        if not can_predict_vectors(mpc.model, task.system):
            raise InputError(
                f"foresight plots predicted observation vectors, but {mpc.model.name} predicts "
                "none. Use `mbrl check`."
            )
        self.path, self.task, self.mpc = prepare_video_path(file), task, mpc
        self.context = read_constant_context(context, mpc.device)
        names = [features] if isinstance(features, str) else features
        self.feature_indices = list(dict.fromkeys(task.system.indices(names)))
        if len(self.feature_indices) > _MAX_FEATURE_COUNT:
            raise InputError(
                f"foresight_states may select at most {_MAX_FEATURE_COUNT} features, "
                f"not {len(self.feature_indices)}."
            )
        self.stride, self.frame_rate = compute_frame_stride(task.metadata["render_fps"])
        self.plans: dict[int, Array] = {}
        self.scenes: dict[int, Array] = {}
        task.reset(seed=seed)
        try:
            self._record_scene(0)
        except (InputError, NotImplementedError) as error:
            warnings.warn(f"The animation has no rendered scene. {error}", stacklevel=3)

    def record_step(self, buffer: EpisodeBuffer) -> None:
        """Record the plan of the decision that has just ended, and the scene before the next."""
        decision_count = len(buffer.planning_seconds)
        if self._is_frame(decision_count - 1):
            # `last_plan` runs the model, which must not advance the user's global generators.
            with seed_model_call(decision_count, self.mpc.device):
                plan = self.mpc.last_plan
            assert plan is not None
            self.plans[decision_count - 1] = plan.states.cpu().numpy()
        if self.scenes and self._is_frame(decision_count):
            self._record_scene(decision_count)

    def write_video(self, buffer: EpisodeBuffer) -> None:
        """Record the last decision of the finished episode in `buffer`, and write the file."""
        self.record_step(buffer)
        if not buffer.actions:
            raise InputError(
                f"The episode of {self.task.name} ends within the first decision, so foresight "
                "has no frame."
            )
        with open_video_writer(self.path, self.frame_rate) as append_frame:
            for frame in self._render_frames(buffer):
                append_frame(frame)

    def compute_curves(self, buffer: EpisodeBuffer) -> dict[str, Array]:
        """Return by label the values [frames, 2 H + 1, S] from H decisions before each frame on.

        Values that do not exist, such as predictions of the past, are NaN.
        """
        spec, mpc, horizon = self.task.system, self.mpc, self.mpc.planner.horizon
        episodes = ReplayBuffer(buffer.to_episodes(), spec, mpc.device, mpc.model.state_dtype)
        times = np.array([time for time in self.plans if time < len(buffer.actions)])
        actual = unwrap_angles(episodes[0].vectors, spec)
        padded = np.pad(actual, ((horizon, horizon), (0, 0)), constant_values=np.nan)
        curves = {_ACTUAL: padded[np.add.outer(times, np.arange(2 * horizon + 1))]}
        predictions = {
            _PLANNED: np.stack([self.plans[time][1:] for time in times.tolist()], axis=1)
        }
        if not mpc.model.follows_environment:  # A simulator's prediction equals the actual line.
            sequences = Sequences.from_start_times(episodes, times, horizon)
            predictor = OpenLoopPredictor(mpc.model, device=mpc.device, context=self.context)
            mean = predictor.compute_statistics(sequences).mean
            predictions[_OPEN_LOOP] = mean.where(sequences.is_observed[1:, :, None], np.nan).numpy()
        for label, predicted in predictions.items():
            curve = unwrap_angles(np.concatenate([actual[None, times], predicted]), spec)
            padding = ((0, 0), (horizon, 0), (0, 0))
            curves[label] = np.pad(curve.swapaxes(0, 1), padding, constant_values=np.nan)
        return curves

    def _is_frame(self, time: int) -> bool:
        return time % self.stride == 0 and time < self.stride * _MAX_FRAME_COUNT

    def _record_scene(self, time: int) -> None:
        scene = np.asarray(self.task.render())
        pixel_stride = max(1, max(scene.shape) // _SCENE_SIZE)
        self.scenes[time] = scene[::pixel_stride, ::pixel_stride].copy()

    def _render_frames(self, buffer: EpisodeBuffer) -> Iterator[Array]:
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        curves, spec = self.compute_curves(buffer), self.task.system
        changing_indices = np.flatnonzero(np.ptp(buffer.to_episodes()[0].vectors, axis=0)).tolist()
        indices = self.feature_indices or changing_indices[:_DEFAULT_FEATURE_COUNT] or [0]
        names = [spec.observation_names[index] for index in indices]
        figure, panels, scene_axes = self._create_layout(names)
        offsets = np.arange(-self.mpc.planner.horizon, self.mpc.planner.horizon + 1)
        lines = {}
        for index, axes in zip(indices, panels, strict=True):
            for label, curve in reversed(curves.items()):  # The actual line is drawn on top.
                (lines[label, index],) = axes.plot(offsets, curve[0, :, index], **_STYLES[label])
                lines[label, index].set(label=label, animated=True)
            axes.axvspan(0, float(offsets[-1]), color="0.94", zorder=0)
            axes.set_xlim(float(offsets[0]), float(offsets[-1]))
            set_y_limits(axes, curves[_ACTUAL][..., index], curves[_PLANNED][..., index])
        add_legend(figure, panels[0])
        for legend_line in figure.legends[0].get_lines():
            legend_line.set_animated(False)
        scene = scene_axes and scene_axes.imshow(self.scenes[0], animated=True)
        time_label = figure.text(0.01, 0.015, "", animated=True)

        # Each frame draws only the animated artists, over a copy of the background.
        (canvas := FigureCanvasAgg(figure)).draw()
        background = canvas.copy_from_bbox(figure.bbox)
        for frame_index, time in zip(range(len(curves[_ACTUAL])), self.plans, strict=False):
            canvas.restore_region(background)
            for (label, index), line in lines.items():
                line.set_ydata(curves[label][frame_index, :, index])
                figure.draw_artist(line)
            if scene:
                scene.set_data(self.scenes[time])
                figure.draw_artist(scene)
            seconds = spec.decision_seconds
            time_label.set_text(f"{time * seconds:.2f} s" if seconds else f"decision {time}")
            figure.draw_artist(time_label)
            yield np.asarray(canvas.buffer_rgba())[..., :3].copy()

    def _create_layout(self, names: list[str]) -> tuple[Figure, list[Axes], Axes | None]:
        """Create the figure, a panel for each feature, and axes for the scene if there is one."""
        column_count = math.ceil(len(names) / 3)
        row_count = math.ceil(len(names) / column_count)
        scene_widths, panels_width = ([4.0], 4.0) if self.scenes else ([], 7.2)
        widths = scene_widths + [max(2.8, panels_width / column_count)] * column_count
        figure = create_figure(math.ceil(5 * sum(widths)) / 5, max(1.2 * row_count + 0.8, 3.6))
        figure.set_dpi(_DPI)
        grid = figure.add_gridspec(row_count, len(widths), width_ratios=widths)
        panels = []
        for index, name in enumerate(names):
            row, column = divmod(index, column_count)
            panels.append(figure.add_subplot(grid[row, len(scene_widths) + column]))
            format_panel(panels[-1], name)
        duration = format_decision_duration(self.task.system.decision_seconds)
        for axes in panels[-column_count:]:
            axes.set_xlabel(f"Decisions from now{duration}")
        if not self.scenes:
            return figure, panels, None
        scene_axes = figure.add_subplot(grid[:, 0])
        format_panel(scene_axes, self.task.name)
        scene_axes.set_axis_off()
        return figure, panels, scene_axes
