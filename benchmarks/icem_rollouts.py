"""iCEM against CEM with 2.7 times the rollouts, on the simulator, and ablations of iCEM."""

from pathlib import Path

import tyro

from mbrl.experiments import study
from mbrl.experiments.studies.statistics import Curve, compute_paired_differences, estimate_mean

CEMS = {
    "CEM": "cem:warm_start=false",
    "warm CEM": "cem:warm_start=true",
    "warm CEM, best executed": "cem:execute=best",
}
ABLATIONS = {
    "coloured noise": "beta=0",
    "kept and shifted elites": "keep_elites=false,shift_elites=false",
    "any memory of the last decision": "warm_start=false,shift_elites=false",
    "the mean as a candidate": "add_mean=false",
    "a shrinking population": "decay=1",
    "executing the best": "execute=mean",
}
# The action repeat, the horizon, and the spreads chosen on seed 100: iCEM's, then those of CEMS.
TASKS = {
    "cheetah-run": (5, 10, (1, 2, 0.5, 1)),
    "finger-spin": (2, 6, (4, 4, 1, 4)),
    "reacher-hard": (4, 8, (1, 1, 0.5, 1)),
}
BUDGETS = ((45, 123), (135, 366))


def main(seeds: int = 8, episode_steps: int = 400, out: Path = Path("runs/icem")) -> None:
    """Print each mean return, and its paired difference from iCEM's."""

    def measure_curves(task: str, planners: dict[str, str], budget: int) -> list[Curve]:
        settings = {"budget": budget, "episode_steps": episode_steps, "out": out / task}
        repeat, horizon, _ = TASKS[task]
        return study(
            task, "simulator", planners, [horizon], seeds, action_repeat=repeat, **settings
        ).curves

    for task, (_, horizon, (spread, *spreads)) in TASKS.items():
        icem = f"icem:spread={spread}"
        cem_planners = {
            name: f"{CEMS[name]},spread={cem_spread}"
            for name, cem_spread in zip(CEMS, spreads, strict=True)
        }
        ablations = {
            f"iCEM without {component}": f"{icem},{change}"
            for component, change in ABLATIONS.items()
        }
        for icem_budget, cem_budget in BUDGETS:
            icem_curve, *other_curves = measure_curves(
                task, {"iCEM": icem} | (ablations if icem_budget == 45 else {}), icem_budget
            )
            other_curves += measure_curves(task, cem_planners, cem_budget)
            print(f"{task}, iCEM, {icem_budget}: {icem_curve.estimates[horizon]}")
            for curve in other_curves:
                difference = estimate_mean(
                    compute_paired_differences(
                        icem_curve.get_values(horizon), curve.get_values(horizon)
                    )
                )
                result = f"{curve.estimates[horizon]}; iCEM leads by {difference}"
                print(f"  {curve.planner}, {curve.budget}: {result}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
