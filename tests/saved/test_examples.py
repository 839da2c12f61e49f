"""The examples of saved programs, each built and then run where PyTorch cannot be imported."""

import subprocess
import sys
from pathlib import Path

from saving import NATIVE_TARGET

EXAMPLES = Path(__file__).parents[2] / "examples"
WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = sys.modules["transformers"] = None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def build_and_run(script, output_directory, *arguments, text=""):
    build = EXAMPLES / script.partition("/")[0] / "build.py"
    command = [sys.executable, build, output_directory, "--targets", NATIVE_TARGET]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    command = [sys.executable, "-c", WITHOUT_TORCH, EXAMPLES / script, output_directory, *arguments]
    return subprocess.check_output(command, input=text, text=True).splitlines()


def test_embeddings(tmp_path):
    sentences = "Stock markets fell sharply today", "A kitten plays"
    lines = build_and_run("embeddings/search.py", tmp_path, "a cat", *sentences)
    assert lines == ["0.617 A kitten plays", "0.049 Stock markets fell sharply today"]


def test_chat(tmp_path):
    questions = "What is the capital of France?\nAnd of Germany?\n"
    first, *_, second = build_and_run("chat/chat.py", tmp_path, "--tokens", "12", text=questions)
    assert "Paris" in first and "Berlin" in second
