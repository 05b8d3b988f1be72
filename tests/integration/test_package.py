import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_installed_package_and_checkout_both_import(tmp_path):
    source, target, work = (tmp_path / name for name in ("source", "target", "work"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*-info"))
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--target", target, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert [path.name for path in target.glob("*/__init__.py")] == ["__init__.py"]
    assert (target / "mbrl/py.typed").exists()
    for package in ("mbrl", "planners", "models", "experiments"):
        installed = target / "mbrl" / package.removeprefix("mbrl")
        for path in (ROOT / package).rglob("*.[pj][y2]"):
            assert (installed / path.relative_to(ROOT / package)).exists()
    assert [*target.glob("*.dist-info/**/LICENSE")]
    work.mkdir()
    (work / "models.py").write_text("raise RuntimeError('the user has a models.py')")
    # -S hides the editable install.
    paths = [str(target), sysconfig.get_path("purelib")]
    code = f"import sys; sys.path += {paths}; import mbrl.planners, mbrl.models as m; print(m)"
    for directory, root in ((work, target), (source, source)):
        output = subprocess.check_output(
            [sys.executable, "-S", "-c", code], cwd=directory, text=True
        )
        assert str(root) in output


def test_help_does_not_load_torch():
    code = "import sys, mbrl.experiments.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda page: page.name
)
def test_page_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(SNIPPET.findall(page.read_text())), {"__name__": "__main__"})


def test_api_reference_is_current_and_documents_every_name():
    page = runpy.run_path(ROOT / "docs/make_api.py")["build_page"]()
    assert page == (ROOT / "docs/api.md").read_text("utf-8"), "Run python docs/make_api.py."
    assert not re.search(r"^\w+\(.*\)$|`\n\n\n", page, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
        ]
