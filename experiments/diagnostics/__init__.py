"""`check`: the contract checks of a model, and the accuracy of its open-loop predictions.

Modules:
    check: `check` and its result, `Check`.
    contract_checks: shapes, mutation, NaN, determinism and batch independence.
    validation_data: selection of held-out episodes.
    open_loop: multi-step predictions under recorded actions.
    prediction_metrics: error, bias and calibration of any predicted quantity.
    prediction_examples: single predictions that figures show beside the recorded values.
    figures: error curves, prediction intervals and frame grids.
    summary: the findings as sentences.
    report: the HTML report and its output directory.
"""
