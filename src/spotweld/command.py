"""The `spotweld` command."""

from __future__ import annotations

import argparse
import importlib
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path

from spotweld.errors import CompilerError, SavedProgramError


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="spotweld", description="A fusing compiler for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="command")
    info = commands.add_parser("info", help="describe a saved program, or else this installation")
    info.add_argument("file", nargs="?", type=Path)
    info.set_defaults(
        run=lambda options: _describe(options.file) if options.file else _describe_installation()
    )
    build = commands.add_parser("build", help="compile an exported program to a saved one")
    build.add_argument("file", type=Path, help="what torch.export.save wrote")
    build.add_argument("-o", "--output", type=Path, help="by default, the file's name in .spotweld")
    build.add_argument("--targets", nargs="+", help="some of avx512, avx2 and neon")
    imports = "modules that define the program's own containers, such as transformers"
    build.add_argument("--import", nargs="+", default=[], dest="modules", help=imports)
    build.set_defaults(run=_build)
    cache = commands.add_parser("cache", help="manage the disk cache")
    actions = cache.add_subparsers(required=True, metavar="action")
    actions.add_parser("clear", help="delete the compiled programs").set_defaults(
        run=lambda _: _clear_cache()
    )
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (CompilerError, ImportError, OSError, ValueError) as error:
        parser.exit(1, f"spotweld: {error}\n")


# The imports are inside the commands, so that asking for help does not wait for torch.
def _describe_installation() -> None:
    import llvmlite.binding
    import torch

    import spotweld
    from spotweld.codegen.machine import get_host_machine
    from spotweld.report.text import format_bytes
    from spotweld.runtime import cache

    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    llvm = ".".join(map(str, llvmlite.binding.llvm_version_info))
    facts = {
        "spotweld": spotweld.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        "torch": torch.__version__,
        "llvmlite": f"{llvmlite.__version__} with LLVM {llvm}",
        "cpu": f"{get_host_machine().cpu}, {get_host_machine().vector_bits}-bit vectors",
        "threads": torch.get_num_threads(),
        "gpu": ", ".join(f"{gpu.name} (sm_{gpu.major}{gpu.minor})" for gpu in gpus) or "none",
        "cache": f"{cache.get_cache_directory()} ({format_bytes(cache.get_total_bytes())})",
    }
    _print_facts(facts.items())


def _print_facts(facts: Iterable[tuple[str, object]]) -> None:
    for name, fact in facts:
        print(f"{name:<10}{fact}")


def _build(options: argparse.Namespace) -> None:
    import torch

    import spotweld

    for name in options.modules:
        importlib.import_module(name)
    with options.file.open("rb") as file:
        try:
            exported = torch.export.load(file)
        except Exception as error:
            raise ValueError(
                f"PyTorch cannot load {options.file} as an exported program: {error}"
            ) from error
    output = options.output or options.file.with_suffix(".spotweld")
    spotweld.save(exported, output, targets=options.targets, progress=True)
    print(f"Wrote {output}")


def _describe(path: Path) -> None:
    from spotweld.runtime.saved import container
    from spotweld.runtime.saved.model import choose_target
    from spotweld.runtime.saved.signature import format_tree

    description, code, data = container.read(path)
    signature, sizes = description["signature"], description["signature"]["sizes"]
    try:
        host_support = f"this processor runs {choose_target(path, description)['name']}"
    except SavedProgramError:
        host_support = "none of which runs here"
    targets = ", ".join(dict.fromkeys(target["name"] for target in description["targets"]))
    versions = (f"{name} {version}" for name, version in description["versions"].items())
    _print_facts(
        [
            *(
                ("argument", f"{k}: {format_tree(v, sizes)}")
                for k, v in signature["arguments"].items()
            ),
            ("result", format_tree(signature["results"], sizes)),
            *(("size", "{name} from {least} to {most}".format(**size)) for size in sizes),
            *(
                ("or" if index else "requires", condition)
                for index, condition in enumerate(description.get("conditions", ()))
            ),
            *(
                ("buffer", "{name}: {dtype}{shape}".format(**buffer))
                for buffer in description["buffers"]
            ),
            ("bytes", f"{path.stat().st_size:,}: {len(data):,} of weights, {len(code):,} of code"),
            ("targets", f"{targets} on {description['system']}; {host_support}"),
            ("format", container.VERSION),
            ("saved by", ", ".join(versions)),
        ]
    )


def _clear_cache() -> None:
    from spotweld.report.text import format_bytes
    from spotweld.runtime import cache

    before = cache.get_total_bytes()
    cache.clear()
    print(
        f"Removed {format_bytes(before - cache.get_total_bytes())} "
        f"from {cache.get_cache_directory()}"
    )
