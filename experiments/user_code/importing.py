"""Objects that the user names as `FILE.py:NAME`, and the location of errors in them."""

import importlib.util
import inspect
import sys
import traceback
from annotationlib import Format
from pathlib import Path
from types import ModuleType
from typing import Any

from mbrl.errors import InputError
from mbrl.experiments.user_code.data_files import FileHashes, find_changed_file, record_data_files
from mbrl.validation import require_choice

_modules: dict[tuple[Path, bytes], ModuleType] = {}
_module_files: dict[str, FileHashes] = {}
"""The data files that each module read when it ran, by its name."""


def is_code_reference(text: object) -> bool:
    """Return whether `text` names a Python file or an object in one."""
    return isinstance(text, str) and (".py:" in text or text.endswith(".py"))


def import_reference(reference: str) -> Any:
    """Return the object `NAME` in `FILE.py`. It runs again if it or its data has changed."""
    file_stem, separator, name = reference.rpartition(".py:")
    if not separator:
        raise InputError(f"Name an object in a Python file as FILE.py:NAME, not as {reference!r}.")
    path = Path(f"{file_stem}.py").expanduser().resolve()
    if not path.is_file():
        raise InputError(f"There is no file {file_stem}.py.")
    content = path.read_bytes()
    module = _modules.get((path, content))
    if module is None or find_changed_file(get_module_files(module.__name__), {}):
        _modules[path, content] = _execute_module(path, content)
    namespace = vars(_modules[path, content])
    choices = [key for key in namespace if not key.startswith("__")]
    require_choice(f"name in {path.name}", name, choices)
    return namespace[name]


def get_module_files(module_name: str) -> FileHashes:
    """Return the data files that a module of `import_reference` read. Other modules give none."""
    return _module_files.get(module_name, {})


def instantiate(value: Any) -> Any:
    """Call `value` if it is a class or a function without required arguments; else return it.

    Raises:
        InputError: if it is a class with required arguments.
    """
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return value
    if not (required_names := list_required_arguments(value)):
        return value()
    if inspect.isclass(value):
        raise InputError(
            f"{value.__name__} needs the arguments {', '.join(required_names)}. "
            "Name an instance of it, or a function that returns one."
        )
    return value


def list_required_arguments(function: Any) -> list[str]:
    """List the names of the parameters of `function` that have no default."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    return [
        parameter.name
        for parameter in signature.parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def locate_user_error(error: BaseException) -> str | None:
    """Format `error` with its location in a file of `import_reference`, or return None."""
    return describe_error(error, {path for path, _ in _modules})


def describe_error(error: BaseException, files: set[Path]) -> str | None:
    """Format `error` with its innermost frame in `files`, or return None if it has none there."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename) in files:
            location = f"{frame.filename}, line {frame.lineno}, in {frame.name}"
            return f"{location}: {type(error).__name__}: {error}"
    return None


def _execute_module(path: Path, content: bytes) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_mbrl_user_{len(_module_files)}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # Like a script, it may import files in its directory.
        sys.path.append(str(path.parent))
    try:
        with record_data_files() as _module_files[spec.name]:
            exec(compile(content, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(describe_error(error, {path}) or f"{path}: {error}") from error
    return module
