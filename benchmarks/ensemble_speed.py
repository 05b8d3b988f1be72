"""Times one CEM decision on an ensemble, beside mbrl-lib 0.2.0. Run it with `make benchmark`."""

import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import tyro
from timing import build_peer_planner, import_peer, time_alternately

MEMBERS, LAYERS = 5, 4


@dataclass(frozen=True)
class Workload:
    states: int
    actions: int
    width: int
    population: int
    horizon: int
    particles: int
    iterations: int
    envs: int = 1

    @property
    def flops(self) -> float:
        """The FLOPs of the matrix products if every particle is computed at every step."""
        input_and_output_count = self.states + self.actions + 2 * self.states
        weights = self.width * (input_and_output_count + (LAYERS - 1) * self.width)
        return 2 * weights * self.population * self.horizon * self.particles * self.iterations


WORKLOADS = {
    "cartpole": Workload(5, 1, 200, 350, 15, 20, 5),
    "cheetah": Workload(17, 6, 200, 400, 30, 20, 5),
    "tiny": Workload(5, 1, 64, 100, 20, 5, 3),
    "small": Workload(17, 6, 128, 100, 15, 5, 3),
}


def build_ensemble(workload: Workload) -> Any:
    from mbrl.models import Ensemble

    sizes = {
        "members": MEMBERS,
        "hidden": (workload.width,) * LAYERS,
        "particles": workload.particles,
    }
    return Ensemble(workload.states, workload.actions, **sizes)


def build_mbrl_controller(
    workload: Workload, precision: Any, compile: Any, device: str, warm: bool
) -> Callable[[np.ndarray], Any]:
    import mbrl
    from mbrl.planners import CEM

    mpc = mbrl.MPC(
        build_ensemble(workload),
        CEM(
            horizon=workload.horizon,
            population=workload.population,
            iterations=workload.iterations,
            elites=workload.population // 10,
        ),
        mbrl.Reward(lambda state, action, next_state: -next_state.square().sum(-1)),
        action_bounds=(-1, 1),
        precision=precision,
        compile=compile,
        device=device,
    )
    for act in [mpc.warmup] if warm else [mpc.act] * 4:
        act(np.zeros((workload.envs, workload.states)))
    return mpc.act


def build_peer_model(workload: Workload, device: str, *, rewards: bool) -> Any:
    import_peer()
    from mbrl import models

    network = models.GaussianMLP(
        workload.states + workload.actions,
        workload.states + rewards,
        device,
        num_layers=LAYERS,
        ensemble_size=MEMBERS,
        hid_size=workload.width,
        propagation_method="fixed_model",
        activation_fn_cfg={"_target_": "torch.nn.SiLU"},
    )
    return models.OneDTransitionRewardModel(network, normalize=True, learned_rewards=rewards)


def build_peer_controller(workload: Workload, device: str) -> Callable[[np.ndarray], Any]:
    model = build_peer_model(workload, device, rewards=False)
    import gymnasium

    from mbrl import models

    spaces = types.SimpleNamespace(
        observation_space=gymnasium.spaces.Box(-np.inf, np.inf, (workload.states,)),
        action_space=gymnasium.spaces.Box(-1, 1, (workload.actions,)),
    )
    env = models.ModelEnv(
        spaces,
        model,
        lambda action, state: torch.zeros(len(state), 1, dtype=torch.bool, device=device),
        lambda action, state: -state.square().sum(1, keepdim=True),
    )
    agent = build_peer_planner(
        env, workload.population, workload.horizon, workload.iterations, workload.particles
    )
    agent.act(np.zeros(workload.states, np.float32))
    return lambda states: [agent.act(state) for state in states]  # It takes no batch.


def make_decision_call(
    contender: str,
    workload: Workload,
    compile: Any = "auto",
    device: str = "cpu",
    warm: bool = True,
) -> Callable[[], Any]:
    act = (
        build_peer_controller(workload, device)
        if contender == "mbrl-lib"
        else build_mbrl_controller(workload, contender, compile, device, warm)
    )
    rng = np.random.default_rng(0)
    return lambda: act(rng.standard_normal((workload.envs, workload.states), dtype=np.float32))


def make_fit_call(
    contender: str, workload: Workload, batch_size: int, updates: int, device: str = "cpu"
) -> Callable[[], Any]:
    """Return a call that makes `updates` updates in one epoch. The peer skips validation."""
    rng, row_count = np.random.default_rng(0), batch_size * updates
    states, actions, rewards = (
        rng.standard_normal(shape, dtype=np.float32)
        for shape in ((row_count + 1, workload.states), (row_count, workload.actions), row_count)
    )
    if contender != "mbrl-lib":
        import mbrl

        model = build_ensemble(workload).to(device)
        episodes = mbrl.Episodes([mbrl.Episode(states, actions, rewards)])
        return lambda: model.fit(episodes, steps=updates, batch_size=batch_size)

    model = build_peer_model(workload, device, rewards=True)
    from mbrl import models
    from mbrl.types import TransitionBatch
    from mbrl.util.replay_buffer import BootstrapIterator

    terminations = np.zeros(row_count, bool)
    steps = TransitionBatch(states[:-1], actions, states[1:], rewards, terminations, terminations)
    trainer = models.ModelTrainer(model)

    def fit() -> None:
        model.update_normalizer(steps)
        batches = BootstrapIterator(steps, batch_size, MEMBERS, permute_indices=False)
        trainer.train(batches, num_epochs=1, evaluate=False, silent=True)

    return fit


def measure_matrix_peak(dtype: torch.dtype) -> float:
    """Return the highest FLOP/s of a large matrix product, through BLAS or oneDNN."""
    square = torch.randn(1024, 1024).to(dtype)
    products = [lambda: square @ square]
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(square, len(square))
        linear = torch.ops.mkldnn._linear_pointwise
        products.append(lambda: linear(square, packed, None, "none", [], ""))
    best_seconds = float("inf")
    for product in products * 30:
        started = time.perf_counter()
        product()
        best_seconds = min(best_seconds, time.perf_counter() - started)
    return 2 * len(square) ** 3 / best_seconds


def main(workloads: tuple[str, ...] = tuple(WORKLOADS), turns: int = 7) -> None:
    from mbrl.models.common.precision import has_native_bfloat16

    has_bfloat16 = has_native_bfloat16(torch.device("cpu"))
    precisions = ["float32", "bfloat16"] if has_bfloat16 else ["float32"]
    peaks = {precision: measure_matrix_peak(getattr(torch, precision)) for precision in precisions}
    peaks["mbrl-lib"] = peaks["float32"]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, bfloat16: {has_bfloat16}")
    print("matrix peak:", ", ".join(f"{peaks[p] / 1e9:.0f} GFLOP/s in {p}" for p in precisions))
    print(
        f"{'workload':10}{'contender':10}{'median ms':>11}{'speed-up':>10}{'of peak':>9}{'MB':>6}"
    )
    for name in workloads:
        workload = WORKLOADS[name]
        factories = {
            contender: partial(make_decision_call, contender, workload)
            for contender in ("mbrl-lib", *precisions)
        }
        medians, memory = time_alternately(factories, turns)
        for contender, median in medians.items():
            print(
                f"{name:10}{contender:10}{1000 * median:11.1f}{medians['mbrl-lib'] / median:9.2f}x"
                f"{workload.flops / median / peaks[contender]:9.0%}{memory[contender]:6.0f}",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
