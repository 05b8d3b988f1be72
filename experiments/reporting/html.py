"""Reports: one self-contained `report.html`, with each figure beside it as PNG and PDF."""

import base64
import contextlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from mbrl.storage.atomic_files import skip_locked_file, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT_FILE_NAME = "report.html"
_DPI = 200


@dataclass(frozen=True)
class Table:
    """A table whose cells are formatted with `str`. The first cell of each row is its label."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Section:
    """A heading, then paragraphs, a figure and a table. All text is escaped.

    Attributes:
        name: the name of the figure's files, without a suffix.
    """

    heading: str
    paragraphs: Sequence[str] = ()
    table: Table | None = None
    figure: Figure | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if self.figure is not None and not self.name:
            raise ValueError(f"The section {self.heading!r} has a figure, so it needs a name.")


def write_page(
    output_directory: Path, title: str, sections: Sequence[Section], old_files: Iterable[Path] = ()
) -> Path:
    """Write the page and its figures to `output_directory`, and return the path of the page.

    No file is replaced until all are written, so a failure leaves an earlier report whole.

    Args:
        old_files: the figure files of an earlier report. Those that are not replaced are deleted.
    """
    import jinja2

    contents = {
        f"{section.name}.{suffix}": _render_figure(section.figure, suffix)
        for section in sections
        if section.figure is not None
        for suffix in ("pdf", "png")
    }
    images = {
        name.removesuffix(".png"): base64.b64encode(content).decode()
        for name, content in contents.items()
        if name.endswith(".png")
    }
    source = resources.files(__package__).joinpath("report.html.j2").read_text("utf-8")
    template = jinja2.Template(
        source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    page = template.render(title=title, sections=sections, images=images)
    contents[REPORT_FILE_NAME] = page.encode("utf-8", "backslashreplace")
    output_directory.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        for name, content in contents.items():
            file = stack.enter_context(write_atomically(output_directory / name, is_derived=True))
            file.write_bytes(content)
    for path in old_files:
        if path.name not in contents:
            with skip_locked_file(path):
                path.unlink(missing_ok=True)
    return output_directory / REPORT_FILE_NAME


def _render_figure(figure: Figure, file_format: str) -> bytes:
    import matplotlib

    # Publishers reject the Type 3 fonts that Matplotlib embeds by default; 42 is TrueType.
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer := io.BytesIO(), format=file_format, dpi=_DPI)
    return buffer.getvalue()
