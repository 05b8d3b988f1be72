import ast
import graphlib
from pathlib import Path

import pytest

from mbrl import Model, models

ROOT = Path(__file__).parents[2]
SOURCE_PATHS = [
    path.relative_to(ROOT)
    for directory in ("mbrl", "planners", "models", "experiments")
    for path in sorted((ROOT / directory).rglob("*.py"))
]


def get_module_name(path):
    return ".".join(("mbrl", *path.with_suffix("").parts)).replace("mbrl.mbrl", "mbrl")


def list_nodes(path):
    return ast.walk(ast.parse((ROOT / path).read_text("utf-8")))


def test_only_models_and_presets_name_concrete_model_classes():
    definitions = {name: getattr(models, name) for name in models.__all__}
    concrete_names = {
        name
        for name, definition in definitions.items()
        if isinstance(definition, type) and issubclass(definition, Model)
    } - {"LearnedModel"}
    assert "Ensemble" in concrete_names
    paths_with_names = {
        path.as_posix()
        for path in SOURCE_PATHS
        for node in list_nodes(path)
        if {getattr(node, field, None) for field in ("id", "attr", "name")} & concrete_names
    }
    outside_models = {path for path in paths_with_names if not path.startswith("models/")}
    assert outside_models == {"experiments/config/presets.py"}


def test_modules_have_no_import_cycle():
    paths = {get_module_name(path).removesuffix(".__init__"): path for path in SOURCE_PATHS}
    imports = {
        module: {
            f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in paths else node.module
            for node in list_nodes(path)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for module, path in paths.items()
    }
    # `Episodes.load` is the public entry point of the log reader, which it imports on first use.
    imports["mbrl.episodes"] -= {"mbrl.readers.load"}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(f"Import cycle: {' <- '.join(error.args[1])}")
