"""Each compiler stage imports only from earlier stages."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import spotweld

SOURCE = Path(spotweld.__file__).parent
STAGES = [
    "errors",
    "hooks",
    "python_source",
    "binaries",
    "saved_interface",
    "index",
    "graph",
    "passes",
    "fusion",
    "kernel",
    "codegen",
    "torch_internals",
    "runtime",
    "program",
    "pipeline",
    "frontend",
    "report",
]


def list_file_imports(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return [name.split(".") for name in names]


def list_stage_modules(stage):
    return [*SOURCE.glob(f"{stage}.py"), *SOURCE.glob(f"{stage}/**/*.py")]


def list_stage_imports(stage):
    return [parts for path in list_stage_modules(stage) for parts in list_file_imports(path)]


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_imports_only_earlier_ones(stage):
    internal_imports = [parts[1:3] for parts in list_stage_imports(stage) if parts[0] == "spotweld"]
    used = {parts[0] for parts in internal_imports}
    assert used <= set(STAGES[: STAGES.index(stage) + 1])


@pytest.mark.parametrize("stage", STAGES[: STAGES.index("torch_internals")])
def test_the_middle_stages_do_not_import_torch(stage):
    assert not {parts[0] for parts in list_stage_imports(stage)} & {"torch", "sympy"}


def test_the_runtime_does_not_import_the_compiler():
    compiler = {"passes", "fusion", "kernel", "codegen"}
    paths = list_stage_modules("runtime")
    used = {
        parts[1] for path in paths for parts in list_file_imports(path) if parts[0] == "spotweld"
    }
    assert not used & compiler


def test_native_code_is_launched_without_torch_or_the_compiler():
    program = (
        "import sys, spotweld.runtime.arenas, spotweld.runtime.cpu_kernels;"
        "assert not {'torch', 'spotweld.index', 'spotweld.graph'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_has_no_import_cycle(stage):
    def get_module_name(path):
        return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)

    # A name imported from a package may itself be a module.
    imported = {
        get_module_name(path): {
            ".".join(parts[:end]) for parts in list_file_imports(path) for end in (-1, None)
        }
        for path in list_stage_modules(stage)
    }
    graphlib.TopologicalSorter(imported).prepare()


def test_private_names_of_pytorch_are_in_one_place():
    outside = [path for path in SOURCE.rglob("*.py") if path.parent.name != "torch_internals"]
    pattern = re.compile(r'(?<!")\btorch(?!\.ops\b)(\.\w+)*(\.| import )_[A-Za-z]')
    assert not [path for path in outside if pattern.search(path.read_text(encoding="utf-8"))]
