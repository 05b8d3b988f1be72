"""Write the stored directories and `outputs.json`: run `python record.py` in this directory.

Run it only with the release that writes format version 1 (commit 46fca8c). Recording with a later
release would replace the data that the compatibility tests check that release against.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import stored_calls as calls
import torch

import mbrl


def write_log():
    """Random walks with a positive drift, under the dynamics of `PointEnv`."""
    actions = np.random.default_rng(0).uniform(-0.5, 1, (4, 60, 2)).astype(np.float32)
    observations = np.pad(0.2 * actions.cumsum(1), ((0, 0), (1, 0), (0, 0)))
    rewards = -np.square(observations[:, 1:] - 0.2).sum(-1)
    np.savez(calls.LOG_FILE, observations=observations, actions=actions, rewards=rewards)


def record_run(name):
    outputs = {
        "episodes": calls.summarize_episodes(mbrl.Episodes.load(name)),
        "decisions": calls.compute_decisions(name),
    }
    if name in calls.TRAINING_CALLS:
        with tempfile.TemporaryDirectory() as directory:
            shutil.copytree(name, Path(directory, name))
            with contextlib.chdir(directory):
                result = calls.TRAINING_CALLS[name].run(name, additional_episodes=1)
        outputs["next_return"] = result.metrics[-1]["return"]
    if name in calls.FIT_CALLS:
        outputs["refit_error"] = calls.fit_stored_model(name).metrics["error"]
    return outputs


def main():
    torch.set_num_threads(1)
    write_log()
    for name, call in (calls.RUN_CALLS | calls.STUDY_CALLS).items():
        shutil.rmtree(name, ignore_errors=True)
        call.run(name)
        for path in list(Path(name).iterdir()):
            if path.suffix in (".png", ".pdf", ".html") or path.name == ".lock":
                path.unlink()
    outputs = {name: record_run(name) for name in (*calls.PREDICTION_RUNS, *calls.RUN_CALLS)}
    outputs |= {name: {"returns": calls.read_study_returns(name)} for name in calls.STUDY_CALLS}
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in outputs.items())
    Path("outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main()
