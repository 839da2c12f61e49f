"""Observes the threads and memory of this process, and runs code in others."""

import contextlib
import gc
import os
import resource
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path


def list_threads(name):
    """Returns the directories in /proc of this process's threads that are called `name`."""
    directories = []
    for directory in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has exited.
            if (directory / "comm").read_text().strip() == name:
                directories.append(directory)
    return directories


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def get_resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def run_script(source, *arguments):
    """Asserts that `source` exits cleanly in a new interpreter, with nothing on standard error."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, ""), process.stderr


@contextlib.contextmanager
def run_in_child(function):
    """Runs `function` in a forked child during the block, and asserts that it did not raise."""
    if not (process_id := os.fork()):
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    try:
        yield process_id
    finally:
        status = os.waitpid(process_id, 0)[1]
    assert status == 0, f"the child's wait status is {status}"
