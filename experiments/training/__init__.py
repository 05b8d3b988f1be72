"""The commands that train a model.

Modules:
    online: `train`.
    exploration: `explore`.
    offline: `fit`, with periodic checkpoints.
    online_trainer: the loop that collects episodes and updates the networks.
    callbacks: `Callback`, and the progress bar.
    checkpointing: opening, resuming and saving a run.
"""
