"""The files that the toolkit writes.

Modules:
    atomic_files: atomic writes and directory locks.
    run_config: the typed schema of `config.json`.
    run_directory: the configuration, checkpoint, episodes and metrics of a run.
    checkpoints: the keys under which a checkpoint stores named components.
    training_history: the transitions that a model was trained on.
    migrations: upgrades of what earlier format versions stored.
"""
