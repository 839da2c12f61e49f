"""The disk cache of compiled programs. Any failure here only causes a recompile."""

from __future__ import annotations

import contextlib
import hashlib
import io
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from spotweld.runtime import windows
from spotweld.runtime.saved.container import MAGIC
from spotweld.torch_internals.artifacts import find_unpacked_artifacts, record_artifact

# Pickle's reducer_override. It raises for what must not be stored.
Reduce = Callable[[Any], Any]

MAX_BYTES = 1 << 30

_SUFFIX = ".spotweld"
_CHECKSUM_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger("spotweld")


def is_enabled() -> bool:
    return os.environ.get("SPOTWELD_CACHE_DIR") != ""


def get_cache_directory() -> Path:
    if configured_directory := os.environ.get("SPOTWELD_CACHE_DIR"):
        return Path(configured_directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spotweld"


def get_total_bytes() -> int:
    """Returns the total size of the cache entries, in bytes."""
    return sum(status.st_size for status in _list_entries().values())


def clear() -> None:
    for path in _list_entries():
        _remove(path)


def load(key: str) -> Any:
    """Returns the value stored under `key`, or None."""
    try:
        path = get_cache_directory() / f"{key}{_SUFFIX}"
        path = path if path.exists() else next(iter(find_unpacked_artifacts(key)), path)
        with path.open("rb") as file:
            if not _is_private(file.fileno()):
                raise PermissionError(f"another user can write {path}")
            entry = file.read()
        value = pickle.loads(verify_checksum(key, entry))
        with contextlib.suppress(OSError):
            os.utime(path)  # Eviction removes the least recently used entries.
        record_artifact(key, entry)
        return value
    except Exception as error:
        logger.debug("the cache has no usable entry %s: %r", key, error)
        return None


def store(key: str, value: Any, reduce: Reduce = lambda _: NotImplemented) -> None:
    try:
        entry = serialize_entry(key, value, reduce)
        record_artifact(key, entry)
        _write(get_cache_directory() / f"{key}{_SUFFIX}", entry)
        # Scanning a large cache directory is slower than a compile, so evict with probability
        # `len(entry) / (MAX_BYTES / 100)`, using the checksum as the random value.
        if int.from_bytes(entry[:_CHECKSUM_BYTES]) % (MAX_BYTES // 100) < len(entry):
            _evict()
    except Exception as error:
        logger.debug("the cache did not store %s: %r", key, error)


def serialize_entry(key: str, value: Any, reduce: Reduce) -> bytes:
    """Returns a checksum, which also covers `key`, followed by the pickle of `value`."""
    buffer = io.BytesIO()
    pickler = type("Pickler", (pickle.Pickler,), {"reducer_override": staticmethod(reduce)})
    pickler(buffer).dump(value)
    content = buffer.getvalue()
    return _compute_checksum(key, content) + content


def verify_checksum(key: str, entry: bytes) -> bytes:
    """Returns the pickle in `entry`. Raises ValueError if its checksum is wrong for `key`."""
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _compute_checksum(key, content):
        raise ValueError(f"the checksum of cache entry {key} does not match")
    return content


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(descriptor: int) -> bool:
    """Returns whether no other user can write the file `descriptor`, which holds code to run."""
    if sys.platform == "win32":
        return windows.is_private(descriptor)
    status = os.fstat(descriptor)
    return status.st_uid in (0, os.getuid()) and not status.st_mode & 0o22


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # With the same suffix, a temporary file that a killed process leaves is evicted later.
    descriptor, temporary_path = tempfile.mkstemp(_SUFFIX, "part-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


def _list_entries() -> dict[Path, os.stat_result]:
    entries = {}
    for path in get_cache_directory().glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):  # Another process has just removed it.
            entries[path] = path.stat()
    return entries


def _evict() -> None:
    entries, total_bytes = _list_entries(), 0
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
        total_bytes += entries[path].st_size
        if total_bytes > MAX_BYTES:
            _remove(path)


def _remove(path: Path) -> None:
    """Deletes `path` unless it is a saved program, which has the same suffix as an entry."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return
    path.unlink(missing_ok=True)
