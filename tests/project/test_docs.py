"""The examples in the manual and in examples/ run, and so does the demo from a wheel."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from spotweld.frontend.lowerings.registry import RULES

ROOT = Path(__file__).parents[2]
# The examples on the CUDA page need a GPU.
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if page.stem != "cuda"
]


def extract_examples(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


@pytest.fixture
def aot_compile_enabled():
    """The usage page asks for this on torch 2.11, where it is off by default."""
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield


@pytest.mark.usefixtures("aot_compile_enabled")
@pytest.mark.parametrize("page", [*filter(extract_examples, PAGES)], ids=lambda page: page.name)
def test_a_page(page, monkeypatch, tmp_path, caplog):
    script = tmp_path / "model.py"
    script.write_text(extract_examples(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    # A page may add a lowering, which would keep later tests out of the disk cache.
    with caplog.at_level("WARNING", "spotweld"), mock.patch.dict(RULES):
        assert "torch" in runpy.run_path(str(script))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "docs/cuda.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#|%)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    ("name", "arguments", "printed"),
    [
        ("train", [], "accuracy"),
        ("physics", [], "largest error"),
        ("simulate", [], "agree to the last bit"),
        ("generate_text", ["--tokens", "4"], "A compiler is a program that "),
    ],
)
def test_an_example(name, arguments, printed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


def test_the_demo_runs_from_a_wheel_with_no_compiler_on_the_path(tmp_path):
    project, installed = tmp_path / "project", tmp_path / "installed"
    shutil.copytree(
        ROOT / "src", project / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    install = ["install", "--quiet", "--no-deps", "--target", installed, project]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    script = "import spotweld.demo as demo; demo.main(); print(demo.__file__)"
    environment = os.environ | {"PYTHONPATH": str(installed), "PATH": ""}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert output.count("agrees with eager") == 2
    assert str(installed) in output
    assert (installed / "spotweld/py.typed").exists()
    assert (installed / "spotweld/report/page.html").exists()
