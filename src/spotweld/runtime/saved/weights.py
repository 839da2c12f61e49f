"""Holds a loaded program's weights, so that no later write to its file can change them.

Where Linux grants a lease, processes share the file's pages until something opens it for writing.
Anywhere else the weights are copied when they are loaded.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
import weakref
from typing import Any, BinaryIO, NamedTuple

import numpy

from spotweld.errors import SavedProgramError
from spotweld.runtime.arenas import allocate_aligned_block
from spotweld.runtime.saved.container import Header
from spotweld.runtime.saved.host.library import HostLibrary
from spotweld.runtime.saved.host.records import LEASE_SIGNAL, LeaseField, LeaseState
from spotweld.runtime.saved.signature import Array

if sys.platform == "linux":
    import fcntl

# Smaller weights are copied, which costs less than a thread and two descriptors.
MIN_SHARED_BYTES = 1 << 20


class Weights(NamedTuple):
    data: Array
    mapping: LeasedMapping | None = None

    def require_intact(self) -> None:
        if self.mapping is not None and self.mapping.state == LeaseState.LOST:
            raise SavedProgramError(
                f"{self.mapping.name} was opened for writing while this process was stopped or "
                "out of memory, so its weights could not be copied. Load it again."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_intact()
        return _copy_weights, (self.data,)


def open_weights(file: BinaryIO, header: Header, host: HostLibrary) -> Weights:
    """A file that has shrunk since `header` was read gives data that fails its checksum."""
    size = header.file_size - header.data_offset
    if sys.platform == "linux" and size >= MIN_SHARED_BYTES:
        with contextlib.suppress(OSError, ValueError):
            mapping = LeasedMapping(file.fileno(), header.file_size, access=mmap.ACCESS_READ)
            mapping.acquire_lease(file, host)
            if mapping.size() == header.file_size:
                data = numpy.frombuffer(mapping, numpy.uint8, offset=header.data_offset)
                return Weights(data, mapping)
    data = _allocate_bytes(size)
    file.seek(header.data_offset)
    data[file.readinto(data) :] = 0  # type: ignore[attr-defined]
    return Weights(data)


def _allocate_bytes(size: int) -> Array:
    block, address = allocate_aligned_block(size)
    return block[address - block.ctypes.data :][:size]  # type: ignore[no-any-return]


def _copy_weights(source: Array) -> Weights:
    data = _allocate_bytes(len(source))
    data[:] = source
    return Weights(data)


def _acquire_lease(descriptor: int) -> int:
    """Returns a descriptor that has a read lease on the file of `descriptor`.

    A lease belongs to an open file description, which `dup`, `fork` and `mmap` all share. So each
    lease opens the file again. It is refused if the file is another user's or is open for writing.
    """
    leased = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    try:
        fcntl.fcntl(leased, fcntl.F_SETSIG, LEASE_SIGNAL)
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BaseException:
        os.close(leased)
        raise
    return leased


class LeasedMapping(mmap.mmap):
    """A mapping that a native thread replaces with a private copy when its lease is broken.

    Python releases the attributes, and so joins that thread, before it unmaps the memory.
    """

    def acquire_lease(self, file: BinaryIO, host: HostLibrary) -> None:
        self.name, self._host = file.name, host
        self._child_descriptor: int | None = None
        address = numpy.frombuffer(self, numpy.uint8).ctypes.data
        with _fork_lock:
            self._lease = host.create_lease(-1, address, len(self))
            self._lease[LeaseField.DESCRIPTOR] = _acquire_lease(file.fileno())
            self._start_watching()
            _mappings.add(self)

    @property
    def state(self) -> int:
        return self._lease[LeaseField.STATE]  # type: ignore[no-any-return]

    def _start_watching(self) -> None:
        addresses = self._host.addresses
        self._thread = self._host.create_thread(
            addresses["watch_lease"], addresses["stop_watching"], self._lease
        )
        self._host.start_thread(self._thread, "spotweld-lease")

    def _detach(self) -> None:
        self._thread = None
        if self.state == LeaseState.SHARED:
            self._host.detach(self._lease)

    def prepare_fork(self) -> None:
        """Acquires the child's lease in advance, so that no writer can come in between."""
        if self.state == LeaseState.SHARED:
            try:
                self._child_descriptor = _acquire_lease(self._lease[LeaseField.DESCRIPTOR])
            except OSError:
                self._detach()

    def finish_fork(self, is_child: bool) -> None:
        descriptor, self._child_descriptor = self._child_descriptor, None
        if descriptor is None:
            return
        if is_child:
            os.dup2(descriptor, self._lease[LeaseField.DESCRIPTOR], inheritable=False)
            # The parent may have been replacing its pages, so its state says nothing of these.
            self._lease[LeaseField.STATE] = LeaseState.SHARED
            try:
                self._start_watching()
            except OSError:
                self._detach()
        os.close(descriptor)


_mappings: weakref.WeakSet[LeasedMapping] = weakref.WeakSet()
_forking_mappings: list[LeasedMapping] = []
_fork_lock = threading.Lock()


def _prepare_fork() -> None:
    _fork_lock.acquire()
    _forking_mappings.extend(_mappings)
    for mapping in _forking_mappings:
        mapping.prepare_fork()


def _finish_fork(is_child: bool) -> None:
    try:
        while _forking_mappings:
            _forking_mappings.pop().finish_fork(is_child)
    finally:
        _fork_lock.release()


if sys.platform == "linux":
    os.register_at_fork(
        before=_prepare_fork,
        after_in_parent=lambda: _finish_fork(is_child=False),
        after_in_child=lambda: _finish_fork(is_child=True),
    )
