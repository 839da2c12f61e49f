"""`spotweld.save`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import tqdm
from torch.export import ExportedProgram

from spotweld import pipeline
from spotweld.codegen.machine import DOT_FEATURES, Machine, get_portable_machines
from spotweld.frontend.export.exported_module import ExportedModule, wrap_program
from spotweld.frontend.export.preparation import Prepared
from spotweld.graph.dtypes import DType, bfloat16, int8
from spotweld.runtime.saved import container
from spotweld.runtime.saved.signature import Tree
from spotweld.torch_internals.settings import disable_subnormal_flushing


def save(
    exported: ExportedModule | ExportedProgram,
    path: str | os.PathLike[str],
    *,
    targets: Sequence[str] | None = None,
    progress: bool = False,
) -> None:
    """Compiles the result of `spotweld.export` or `torch.export.export` into one file.

    `targets` are some of "avx512", "avx2" and "neon", by default all. With `progress`, a terminal
    shows a bar. If saving fails, a file that was already there stays as it was.
    """
    if not isinstance(exported, ExportedModule | ExportedProgram):
        kind = type(exported).__name__
        raise TypeError(
            f"save takes what spotweld.export or torch.export.export returns, not a {kind}"
        )
    machines = _select_machines(targets)
    if not Path(path).resolve().parent.is_dir():
        raise FileNotFoundError(f"{Path(path).parent} is not a directory")
    steps = 3 + len(machines)
    bar = tqdm.tqdm(desc="tracing", total=steps, leave=False, disable=None if progress else True)

    def begin(step: str) -> None:
        bar.update()
        bar.set_description(step)

    with bar, disable_subnormal_flushing():
        prepared = Prepared(wrap_program(exported))
        begin("planning")
        compiler = pipeline.SavedCompiler(prepared.convention)
        code: list[bytes] = []
        for name, machine in machines.items():
            begin(f"compiling for {name}")
            for variant in _list_feature_variants(machine, compiler.product_dtypes):
                target = _append_target(name, variant, compiler.compile(variant), code)
                prepared.description["targets"].append(target)
        begin("writing")
        container.write(path, prepared.description, code, prepared.layout.chunks)


def _select_machines(targets: Sequence[str] | None) -> dict[str, Machine]:
    machines = get_portable_machines()
    if targets is not None and not (targets and machines.keys() >= set(targets)):
        raise ValueError(f"targets is {targets!r}, but must be a list of some of {list(machines)}")
    return {
        name: machine for name, machine in machines.items() if targets is None or name in targets
    }


def _list_feature_variants(machine: Machine, dtypes: set[DType]) -> list[Machine]:
    """Returns `machine` with each set of dot instructions that `dtypes` can use, largest first.

    Intel's processors before Sapphire Rapids have VNNI without BF16. None has BF16 without VNNI.
    """
    usable = [dtype for dtype in (int8, bfloat16) if dtype in dtypes and machine.vector_bits == 512]
    features = (DOT_FEATURES[dtype] for dtype in usable)
    sets = itertools.accumulate(features, frozenset[str].union, initial=machine.features)
    return [replace(machine, features=features) for features in sets][::-1]


def _append_target(
    name: str, machine: Machine, compiled: pipeline.SavedCode, code: list[bytes]
) -> Tree:
    """Appends the objects of `compiled` to `code`, and returns the target's description."""
    objects = []
    for object_code in compiled.objects:
        start = sum(map(len, code))
        objects.append([start, start + len(object_code)])
        code.append(object_code)
    return {
        "name": name,
        "architecture": machine.triple.partition("-")[0],
        "features": sorted(machine.features - {"neon"}),
        "objects": objects,
        "failures": [
            [_get_builtin_exception_name(kind), message] for kind, message in compiled.failures
        ],
    }


def _get_builtin_exception_name(kind: type[Exception]) -> str:
    return next(base.__name__ for base in kind.__mro__ if base.__module__ == "builtins")
