"""The spotweld command, and the package's public names."""

import importlib.metadata
import subprocess
import sys

import pytest
import torch

import spotweld
from spotweld.runtime import cache


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path / "cache"))
    (entry,) = importlib.metadata.entry_points(group="console_scripts", name="spotweld")

    def run(*arguments):
        entry.load()(arguments)
        return capsys.readouterr().out

    return run


def test_info(command, tmp_path):
    output = command("info")
    for fact in (spotweld.__version__, torch.__version__, "-bit vectors", "gpu", str(tmp_path)):
        assert fact in output


def test_cache_clear(command):
    assert "Removed 0 B" in command("cache", "clear")
    torch.compile(lambda x: x.sin() + 1, backend="spotweld")(torch.ones(3))
    assert cache.get_total_bytes() > 0
    assert "Removed 0 B" not in command("cache", "clear")
    assert cache.get_total_bytes() == 0


@pytest.mark.parametrize("arguments", [(), ("cache",), ("weld",)])
def test_misuse_shows_the_usage(command, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments)
    assert "usage: spotweld" in capsys.readouterr().err


def test_public_names():
    assert all(getattr(spotweld, name) for name in spotweld.__all__)
    assert not hasattr(spotweld, "weld")


def test_importing_does_not_load_torch():
    check = "import sys, spotweld.command; assert not {'torch', 'llvmlite'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)
