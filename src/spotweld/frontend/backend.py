"""The torch.compile backend."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from spotweld import pipeline
from spotweld.frontend.aliases import plan_view_rebuilds
from spotweld.frontend.autograd.partition import SharedStateError
from spotweld.frontend.autograd.rerunning import find_float_inputs
from spotweld.frontend.autograd.retracing import DynamoGraph
from spotweld.frontend.cache_keys import compute_cache_key, reduce_for_cache
from spotweld.frontend.calling import Aliasing, Function, create_callable, get_storage_sharing
from spotweld.frontend.capture.corrections import (
    has_complex_view_result,
    has_misdifferentiated_write,
    has_overlapping_out,
)
from spotweld.frontend.compilation import NEVER_CAUGHT, Compiled, GraphCompiler, create_dynamo_graph
from spotweld.frontend.diagnostics import warn_of_graph_fallback
from spotweld.frontend.options import Options, parse_options
from spotweld.frontend.precompiled import Precompiled, serialize_programs
from spotweld.frontend.segmentation import plan_segments
from spotweld.frontend.segments import SegmentCompiler, compile_segments
from spotweld.runtime import cache
from spotweld.torch_internals.ahead_of_time import AheadOfTimeEntry
from spotweld.torch_internals.dynamo import Guards, get_dynamo_control_exceptions
from spotweld.torch_internals.patches import omit_profiler_marks
from spotweld.torch_internals.precompiling import is_precompiling
from spotweld.torch_internals.rewrites import correct_dynamo_rewrites, guard_every_parameter
from spotweld.torch_internals.tensors import is_transformed

correct_dynamo_rewrites()
guard_every_parameter()


def compile_graph_module(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Function:
    """Compiles a graph from Dynamo."""
    parsed, is_saved = parse_options(mode, options or {}), is_precompiling()
    function, programs = _compile(module, example_inputs, parsed, is_saved)
    settings = {"mode": mode, "options": {**options} if options else None}
    return Precompiled(module, settings, programs, function) if is_saved else function


def _compile(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Options,
    is_saved: bool,
    may_split: bool = True,
) -> tuple[Function, bytes | None]:
    """Return the compiled function and, if `is_saved` by `aot_compile`, its serialized programs."""
    # A tensor that has outlived its transform of torch.func is still a wrapper, with no memory.
    if any(isinstance(example, torch.Tensor) and is_transformed(example) for example in examples):
        return module.forward, None
    if (
        has_complex_view_result(module)
        or has_misdifferentiated_write(module)
        or has_overlapping_out(module)
    ):
        return module.forward, None
    try:
        if may_split and (segments := plan_segments(module)):
            return compile_segments(module, segments, examples, _create_compiler(options)), None
        source = create_dynamo_graph(module, find_float_inputs(module), options)
        compiled, storable = _load_or_compile(source, examples, options, is_saved)
        sharing = get_storage_sharing(examples) if compiled.mutates_unchecked else None
        aliasing = Aliasing(plan_view_rebuilds(module), sharing)
        function = create_callable(compiled, source, aliasing)
        omit_profiler_marks()
    except SharedStateError:
        return module.forward, None
    except NEVER_CAUGHT + get_dynamo_control_exceptions():
        raise
    except Exception as error:
        warn_of_graph_fallback(module, error)
        return module.forward, None
    if storable and is_saved:
        return function, serialize_programs(storable, source.floats, aliasing)
    return function, None


def _create_compiler(options: Options) -> SegmentCompiler:
    """Return a compiler that compiles equal segments, such as a model's layers, only once."""
    functions: dict[Any, Function] = {}

    def compile_segment(module: fx.GraphModule, examples: Sequence[Any]) -> Function:
        key = (not _is_observed(options) and compute_cache_key(module, examples, options)) or module
        if key not in functions:
            functions[key], _ = _compile(module, examples, options, is_saved=False, may_split=False)
        return functions[key]

    return compile_segment


def _load_or_compile(
    source: DynamoGraph, examples: Sequence[Any], options: Options, is_saved: bool
) -> tuple[Compiled, Compiled | None]:
    """Return the programs for `source`, and their storable form or None."""
    compiler = GraphCompiler(source, examples, options)
    key = (
        compute_cache_key(source.module, examples, options) if _should_use_cache(options) else None
    )
    if key is None and not is_saved:
        return compiler.run(contextlib.nullcontext()), None
    guards, entry = Guards(examples), AheadOfTimeEntry()
    stored: tuple[Compiled, str] | None = cache.load(key) if key else None
    if stored and guards.install(stored[1]):
        with contextlib.suppress(Exception):  # An unusable entry is treated as a cache miss.
            return stored[0].restore_wrappers(source), stored[0]
    compiled = compiler.run(entry.capture_entry())
    if not compiler.is_cacheable:
        return compiled, None
    storable = compiled.to_storable(entry)
    if key and (exported_guards := guards.export()):
        cache.store(key, (storable, exported_guards), reduce_for_cache)
    return compiled, storable


def _should_use_cache(options: Options) -> bool:
    is_disabled = _is_observed(options) or torch.compiler.config.force_disable_caches
    return cache.is_enabled() and not is_disabled


def _is_observed(options: Options) -> bool:
    return options.verify or pipeline.observer.get() is not None
