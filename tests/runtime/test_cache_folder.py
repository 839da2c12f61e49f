"""The cache deletes only its own entries."""

import numpy
import pytest

from spotweld.runtime import cache
from spotweld.runtime.saved import container


@pytest.mark.parametrize("empty", [cache.clear, cache._evict])
def test_a_saved_program_in_the_cache_folder_is_kept(empty, tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    saved = tmp_path / "model.spotweld"
    container.write(saved, {}, [], [(0, numpy.zeros(8, numpy.uint8))])
    cache.store("key", 1)
    assert cache.load("key") == 1
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    empty()
    assert list(tmp_path.iterdir()) == [saved]
