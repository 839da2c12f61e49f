"""What `torch.compiler.save_cache_artifacts` collects and `load_cache_artifacts` unpacks.

Our entries travel as AOTAutograd's, which are bytes under a key. A kind of our own would have to
be registered before loading, when the user's process may not have imported Spotweld yet.
"""

from __future__ import annotations

from pathlib import Path


def record_artifact(key: str, content: bytes) -> None:
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheArtifact
    from torch.compiler._cache import CacheArtifactManager

    CacheArtifactManager.record_artifact(AOTAutogradCacheArtifact.type(), f"spotweld{key}", content)


def find_unpacked_artifacts(key: str) -> list[Path]:
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    return sorted(Path(AOTAutogradCache._get_tmp_dir_for_key(f"spotweld{key}")).glob("[!.]*"))
