"""Generates api.md from the public names and their docstrings: python docs/make_api.py"""

import annotationlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mbrl
from mbrl import battery, experiments, models, planners

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = f"""\
# API reference

This page lists every public name. [make_api.py](make_api.py) generates it from the docstrings.
Shapes use these axes:

```text
{inspect.cleandoc(str(mbrl.__doc__).partition("axes:")[2])}
```
"""
PACKAGES = (mbrl, planners, models, experiments)
PUBLIC_NAMES = {name for package in PACKAGES for name in package.__all__}
INTERNAL_MEMBERS = re.compile(
    r"(Options|Goal|CEM|ValueLatent)\..*|.*\._.*|Spec\.(full_group_sizes|merge_with|is_named)"
)
"""The members that only the toolkit itself calls."""
SECTION = re.compile(
    r"^(Args|Attributes|Returns|Yields|Raises):\n((?:    .*\n?|\n(?=    ))+)", re.M
)


def format_signature(name: str, function: Any) -> str:
    """Format a signature without its annotations."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    empty = inspect.Parameter.empty
    parameters = [
        parameter.replace(annotation=empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    text = f"{name}{signature.replace(parameters=parameters, return_annotation=empty)}"
    return re.sub(r"<[^<>]* at 0x\w+>|<factory>", "...", text)


def format_section(match: re.Match[str]) -> str:
    """Format a section of a docstring, such as `Args:`, as Markdown."""
    title, body = match.groups()
    if title not in ("Args", "Attributes"):
        return f"{title}: {' '.join(body.split())}\n"
    items = re.sub(r"^    (\*{0,2}\w[\w, ]*): ", r"- `\1`: ", body, flags=re.MULTILINE)
    return ("Attributes:\n\n" if title == "Attributes" else "") + items.replace(8 * " ", "  ")


def format_docstring(definition: Any) -> str:
    return SECTION.sub(format_section, inspect.cleandoc(definition.__doc__ or "")).strip()


def list_members(cls: type) -> Iterator[str]:
    """List the documented public methods and properties that no public base class lists."""
    members = {}
    for base in reversed(cls.__mro__):
        is_private_base = base.__module__.startswith("mbrl.") and base.__name__ not in PUBLIC_NAMES
        members |= vars(base) if base is cls or is_private_base else {}
    for name, member in members.items():
        member = getattr(member, "__func__", member)
        is_property = hasattr(member, "fget") or hasattr(member, "attrname")
        is_documented = (is_property or inspect.isfunction(member)) and member.__doc__
        if is_documented and not INTERNAL_MEMBERS.fullmatch(f"{cls.__name__}.{name}"):
            title = name if is_property else format_signature(name, getattr(cls, name))
            text = re.sub(r"\n+", "\n  ", format_docstring(member))
            yield f"- **`.{title}`** {text}"


def format_definition(name: str, definition: Any) -> Iterator[str]:
    yield f"### {name}"
    is_class = inspect.isclass(definition)
    is_abstract = is_class and (
        issubclass(definition, Exception) or getattr(definition, "_is_protocol", False)
    )
    if not is_abstract:
        yield f"`{format_signature(name, definition)}`"
    yield format_docstring(definition)
    if is_class and (members := [*list_members(definition)]):
        yield "Members:\n\n" + "\n".join(members)


def build_page() -> str:
    parts = [INTRODUCTION.strip()]
    for package in PACKAGES:
        parts.append(f"## {package.__name__}")
        for name in sorted(package.__all__, key=str.lower):
            parts += format_definition(name, getattr(package, name))
    parts += ["## mbrl.battery", *format_definition("check_planner", battery.check_planner)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page(), "utf-8")
