"""The source of a user's function, and the values that it names."""

import ast
import contextlib
import functools
import inspect
import sys
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Definition(NamedTuple):
    """One function as the user wrote it.

    Attributes:
        text: its source without comments, docstrings or formatting. It is None if Python has no
            source, as for code that `exec` ran.
        values: the globals, closure variables and imported modules that it reads, by name.
        assigned_names: the names that it declares `global` or `nonlocal`, such as counters.
    """

    text: str | None
    values: dict[str, Any]
    assigned_names: frozenset[str]


def read_definition(function: FunctionType) -> Definition:
    """Read the source of `function`, and look up the names in it."""
    code, scope = function.__code__, function.__globals__
    root = _find_function_node(code)
    nodes = list(ast.walk(root)) if root else []
    names = _list_compiled_names(code)
    if root:  # The compiled names also include attributes, which may coincide with globals.
        names &= {node.id for node in nodes if isinstance(node, ast.Name)}
    values = {name: scope[name] for name in sorted(names) if name in scope}
    module_names, assigned_names = [], set()
    for node in nodes:
        if isinstance(node, ast.Import):
            module_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module_names.append(node.module or "")
        elif isinstance(node, ast.Global | ast.Nonlocal):
            assigned_names.update(node.names)
    values |= {name: sys.modules[name] for name in module_names if name in sys.modules}
    text = ast.unparse(root) if root else None
    return Definition(text, values | read_closure(function), frozenset(assigned_names))


def read_closure(function: FunctionType) -> dict[str, Any]:
    """Return the closure variables of `function` that have a value, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            values[name] = cell.cell_contents
    return values


def _list_compiled_names(code: CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_list_compiled_names, nested))


def _find_function_node(code: CodeType) -> _FunctionNode | None:
    """Find the syntax tree of `code` alone. `inspect` would return the whole line of a lambda."""
    try:
        nodes = _parse_functions("".join(inspect.findsource(code)[0]))
    except OSError, SyntaxError, ValueError:
        return None
    candidates = [
        node
        for node in nodes
        if getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        == code.co_firstlineno
    ]
    if len(candidates) > 1:  # Of several lambdas in a line, take the one whose body was compiled.
        spans = set(code.co_positions())
        candidates = [
            node
            for node in candidates
            if isinstance(node, ast.Lambda)
            and any(_get_span(part) in spans for part in ast.walk(node.body))
        ]
    return candidates[0] if candidates else None


def _get_span(node: ast.AST) -> tuple[Any, ...]:
    fields = ("lineno", "end_lineno", "col_offset", "end_col_offset")
    return tuple(getattr(node, field, -1) for field in fields)


@functools.lru_cache(maxsize=32)
def _parse_functions(source: str) -> list[_FunctionNode]:
    """List the functions in `source`, outer ones first, without their docstrings."""
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, _FunctionNode)]
    for node in nodes:
        if not isinstance(node, ast.Lambda) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return nodes
