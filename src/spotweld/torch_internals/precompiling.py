"""What `torch.compile(...).aot_compile` needs from a backend."""

from __future__ import annotations

import torch
from torch._dynamo.aot_compile_types import SerializableCallable
from torch.fx import GraphModule

from spotweld.torch_internals.tensors import detect_fake_mode

__all__ = ["SerializableCallable", "is_precompiling", "pickle_graph", "unpickle_graph"]


def is_precompiling() -> bool:
    """Dynamo tells a backend so only by the settings that it makes for AOTAutograd."""
    settings = torch._functorch.config
    return bool(settings.bundled_autograd_cache and settings.strict_autograd_cache)


def pickle_graph(module: GraphModule) -> bytes:
    from torch.fx._graph_pickler import GraphPickler, Options

    return GraphPickler.dumps(module, Options(ops_filter=None))


def unpickle_graph(content: bytes) -> GraphModule:
    from torch.fx._graph_pickler import GraphPickler

    module = GraphPickler.loads(content, detect_fake_mode([]))
    assert isinstance(module, GraphModule)
    module.recompile()
    return module
