import gc
import os
import warnings
from unittest import mock

import pytest
import torch

from spotweld.errors import FallbackWarning

# Tests expect to compile. The tests of the disk cache enable it themselves.
os.environ["SPOTWELD_CACHE_DIR"] = ""
# The model hub's client passes this to epoll, which refuses a timeout of more than 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


@pytest.fixture(autouse=True, scope="session")
def reduce_compile_overhead():
    """Disables two sources of compile time that are outside Spotweld.

    Dynamo flushes the processor's caches to time each set of guards for its log. And every full
    garbage collection would scan all the objects that the tests have imported.
    """
    gc.freeze()
    with mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0):
        yield


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Each test starts with no compiled code, and a fallback anywhere fails it."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield
