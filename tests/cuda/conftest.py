import importlib.util
import os

import pytest

# NVIDIA publishes no bindings for macOS.
_has_bindings = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
collect_ignore_glob = [] if _has_bindings else ["test_*.py"]


@pytest.fixture
def gpu():
    """The mock driver of an emulated H100, which runs every kernel during the test."""
    from mock_driver import emulate_gpu

    with emulate_gpu() as driver:
        yield driver


def pytest_collection_modifyitems(config, items):
    """With tensors on a real GPU the suite itself runs these cases, and the emulator cannot."""
    if os.environ.get("SPOTWELD_TEST_DEVICE") == "cuda":
        emulated = [item for item in items if item.path.name.startswith("test_emulated_")]
        config.hook.pytest_deselected(items=emulated)
        items[:] = [item for item in items if not item.path.name.startswith("test_emulated_")]
