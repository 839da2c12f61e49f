"""Prints a command that runs Python for 64-bit Arm under qemu, with NumPy and llvmlite.

    python scripts/emulate_arm.py DIRECTORY

The first time, it unpacks Debian's packages and the wheels into DIRECTORY. It needs Debian, and
qemu-user-static.
"""

import subprocess
import sys
from pathlib import Path

root = Path(sys.argv[1]).resolve()


def run(*command):
    subprocess.run(command, check=True, stdout=sys.stderr)


def unpack_python():
    """Unpacks Python into `root`, with a separate apt state so that the system's is unchanged."""
    state = root / "apt"
    for directory in ("lists/partial", "cache/archives/partial"):
        (state / directory).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::Cache={state}/cache"]
    settings += [f"Dir::State::lists={state}/lists", f"Dir::State::status={state}/status"]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for package in (state / "cache/archives").glob("*.deb"):
        run("dpkg", "-x", package, root)


def unpack_wheels():
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_27", "_2_28")]
    target = root / "usr/lib/python3/dist-packages"
    options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--python-version={version}"]
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        *options,
        *platforms,
        "-t",
        target,
        "numpy",
        "llvmlite",
    )


if not (root / "ready").exists():
    unpack_python()
    unpack_wheels()
    (root / "ready").touch()
print("qemu-aarch64-static -cpu neoverse-n1 -L", root, root / "usr/bin/python3")
