"""Replaces a file atomically, and keeps its permissions."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a new file, which is renamed over `path` unless the block raises."""
    target = Path(path).resolve()
    is_replacement = target.is_file()
    if target.exists() and not (is_replacement or target.is_dir()):
        raise FileExistsError(f"cannot replace {path}, which is not a regular file")
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    # Until it has the old file's permissions, no other user may open it.
    mode = 0o600 if is_replacement else 0o666
    try:
        with open(temporary, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if is_replacement:
                _copy_permissions(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copies the group, owner, mode and access control list, as far as this user may."""
    status = source.stat()
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    # Some file systems, such as FAT, have no permissions to set.
    with contextlib.suppress(OSError):
        shutil.copystat(source, destination)
