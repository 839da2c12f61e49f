"""The worker threads of a saved program, and how many it has by default."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import sys
import weakref
from pathlib import Path
from typing import Any

from spotweld.runtime.loader import Library
from spotweld.runtime.platform import get_wait_functions
from spotweld.runtime.saved.host.library import HostLibrary
from spotweld.runtime.saved.host.records import ThreadField
from spotweld.saved_interface import POOL_LINE_WORDS, SERVE, STOP, PoolHeader

MAX_THREADS = 1024


def get_default_thread_count() -> int:
    """OMP_NUM_THREADS may list a count for each level of nesting. An invalid one is ignored."""
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    requested_count = int(setting) if setting.isdecimal() else 0
    return min(requested_count or count_usable_processors(), MAX_THREADS)


def count_usable_processors(root: Path = Path("/")) -> int:
    """Returns the count of physical cores in the affinity mask, or the cgroup quota if lower."""
    has_affinity = hasattr(os, "sched_getaffinity")
    processors = os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))
    cores = {_read_core_key(root, processor) for processor in processors}
    return max(math.ceil(min([len(cores), *_read_quotas(root)])), 1)


def _read_core_key(root: Path, processor: int) -> bytes | int:
    """Returns a value that is equal for the hardware threads of one core."""
    path = f"{root}/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list"
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().strip() or processor
    except OSError:
        return processor


def _read_quotas(root: Path) -> list[float]:
    """Returns the CPU quotas of the process's cgroups and their ancestors, in processors."""
    hierarchies, quotas = root / "sys/fs/cgroup", []
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mounts, files = [hierarchies], ["cpu.max"]
        elif "cpu" in controllers.split(","):
            # A mount need not name its controllers in the order in which the kernel lists them.
            mounts = [path for path in hierarchies.glob("*") if "cpu" in path.name.split(",")]
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(name.lstrip("/"))
        for directory in (mount / path for mount in mounts for path in (group, *group.parents)):
            # A group may have no limit, and a container sees only part of the tree.
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((directory / file).read_text() for file in files)
                quota, period = map(int, text.split())
                quotas += [quota / period] * (quota > 0)
    return quotas


class Pool:
    """Its threads are joined when it is released. A forked child has none, and needs its own.

    `thread_count` includes the caller, and is less than requested if the system refuses a thread.
    """

    def __init__(self, host: HostLibrary, library: Library, thread_count: int):
        self._words = (ctypes.c_int64 * (POOL_LINE_WORDS * (thread_count + 1)))()
        self.address = ctypes.addressof(self._words)
        self._threads: list[Any] = []
        # The finalizer keeps the threads out of any garbage cycle that this pool is in. Otherwise
        # the collector would unmap `library` before it joined them.
        weakref.finalize(self, self._threads.clear).atexit = False
        if sys.platform != "win32":
            wait, wake = host.addresses["wait"], host.addresses["wake"]
            header = PoolHeader(thread_count, wait, wake, get_wait_functions()[0])
            self._words[: len(header)] = list(header)
            with contextlib.suppress(OSError):
                for index in range(1, thread_count):
                    self._start_worker(host, library, index)
        self.thread_count = len(self._threads) + 1

    def _start_worker(self, host: HostLibrary, library: Library, index: int) -> None:
        serve, stop = library.get_address(SERVE), library.get_address(STOP)
        thread = host.create_thread(serve, stop, self._words, index)
        thread.library = library
        semaphore = ctypes.addressof(thread) + 8 * ThreadField.SEMAPHORE
        self._words[POOL_LINE_WORDS * (index + 1)] = semaphore
        host.start_thread(thread, "spotweld")
        self._threads.append(thread)
