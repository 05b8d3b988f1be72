"""`mbrl study`: the best planning horizon, and the regret of the others.

A trial is one episode of one model, planner, budget, horizon and seed. Stored files and public
attributes call it a cell.

- `run`: the function `study`.
- `grid`: the expansion of a sweep into trials.
- `study_context`: the task, models and goals that all trials share.
- `trial`: running one trial.
- `cache_keys`: the hash of everything that the result of a trial depends on.
- `study_directory`: the result cache and the CSV files.
- `results`: `Study`, which `study` returns.
- `report`: conclusions in words, and `report.html`.
- `figures`: the report's figures.
- `comparison`: finished trials, grouped into curves and regret breakdowns.
- `regret_decomposition`: the return lost to myopia, search, reward error and model error.
- `statistics`: confidence intervals and significance tests.
"""
