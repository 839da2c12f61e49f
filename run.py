"""Runs the demo, the tests or the linters, after setting up .venv if need be.

python run.py demo
python run.py test [pytest arguments]
python run.py lint
"""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
COMMANDS = {
    "demo": [["spotweld.demo"]],
    "test": [["pytest", "-q", "-n", "auto"]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]],
}


def run_module(*arguments):
    if status := subprocess.call([PYTHON, "-m", *arguments], cwd=ROOT):
        sys.exit(status)


def set_up(extra):
    """Installs the project again whenever its dependencies have changed."""
    version = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    stamp = ENVIRONMENT / f"installed-{extra}-{version}"
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    if not stamp.exists():
        run_module("pip", "install", "--quiet", "--editable", f".[{extra}]")
        stamp.touch()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=COMMANDS)
    options, extra_arguments = parser.parse_known_args()
    set_up("pinned" if options.command == "demo" else "dev")
    if options.command == "test":
        # Each core has a test process, so an idle thread that spins delays the other processes.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    for command in COMMANDS[options.command]:
        run_module(*command, *extra_arguments)


if __name__ == "__main__":
    main()
