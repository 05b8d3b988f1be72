"""From names, options and configuration files to objects.

Modules:
    options: `Options`, the keyword arguments that commands share.
    settings: the parser of `NAME:key=value`, typed by annotations.
    request: the merge of a command's arguments with its `--config` file.
    schedule: `Schedule`, the update-to-data ratio and the exploration noise.
    presets: `ModelPreset`, the built-in presets, and the default planners.
    model_factory: building a model from a name, a class or an object.
    factories: building tasks, planners, objectives and controllers.
    online_setup: resolving the configuration of `train` and `explore`.
    offline_setup: resolving the configuration of `fit`.
    goal_parser: goals from text and files.
    task_catalog: `tasks`.
"""
