"""The result of `torch.compile(...).aot_compile`, which PyTorch saves and loads.

Users keep these files, so each holds Dynamo's graph beside the programs. Another version of
Spotweld, or another processor, compiles that graph again. The files name this module and
`Precompiled.deserialize_compile_artifacts`, and hold a tuple of built-in types: keep all three.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
from typing import Any

import torch
from torch import fx

from spotweld.frontend.autograd.listing import SerializedGraph
from spotweld.frontend.cache_keys import compute_environment_key, reduce_for_cache
from spotweld.frontend.calling import Aliasing, Function, create_callable
from spotweld.frontend.compilation import Compiled, create_dynamo_graph
from spotweld.frontend.options import parse_options
from spotweld.runtime.cache import serialize_entry, verify_checksum
from spotweld.torch_internals.dynamo import compile_lock
from spotweld.torch_internals.precompiling import SerializableCallable, pickle_graph, unpickle_graph


def serialize_programs(storable: Compiled, floats: list[int], aliasing: Aliasing) -> bytes | None:
    """Return the pickled programs, or None if they contain an unpicklable object."""
    with contextlib.suppress(Exception):
        return serialize_entry(
            compute_environment_key(), (storable, floats, aliasing), reduce_for_cache
        )
    return None


class Precompiled(SerializableCallable):
    """A compiled graph that can be saved. `settings` holds torch.compile's `mode` and `options`."""

    def __init__(
        self,
        module: fx.GraphModule,
        settings: dict[str, Any],
        programs: bytes | None,
        function: Function | None = None,
    ):
        self._module, self._settings, self._programs = module, settings, programs
        if function:
            self._function = function

    @classmethod
    def serialize_compile_artifacts(cls, fn: Precompiled) -> bytes:
        graph = pickle_graph(SerializedGraph(fn._module).module)
        return pickle.dumps((graph, fn._settings, fn._programs))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Precompiled:
        graph, settings, programs = pickle.loads(data)
        return cls(unpickle_graph(graph), settings, programs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    @functools.cached_property
    def _function(self) -> Function:
        """The callable, created on the first call, as the programs depend on the active modes."""
        with contextlib.suppress(Exception), compile_lock():
            stored, floats, aliasing = pickle.loads(
                verify_checksum(compute_environment_key(), self._programs or b"")
            )
            options = parse_options(self._settings["mode"], self._settings["options"] or {})
            source = create_dynamo_graph(self._module, floats, options)
            return create_callable(stored.restore_wrappers(source), source, aliasing)
        return torch.compile(self._module.forward, backend="spotweld", **self._settings)
