"""A loaded program is independent of its file, and saving keeps a file's permissions."""

import copy
import ctypes
import fcntl
import gc
import mmap
import multiprocessing
import os
import pickle
import shutil
import stat
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import list_threads, run_in_child, wait_until
from saving import save

import spotweld
from spotweld.runtime.saved import container, weights
from spotweld.runtime.saved.host.records import LeaseField

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and leases")

X = np.ones((8, 600), "float32")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(tmp_path_factory.mktemp("files"), torch.nn.Linear(600, 600), (torch.tensor(X),))


@pytest.fixture(scope="module")
def expected(original):
    return spotweld.load(original)(X)


@pytest.fixture
def path(original, tmp_path):
    return Path(shutil.copy(original, tmp_path))


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def overwrite(path):
    path.write_bytes(b"\1" * path.stat().st_size)


def truncate_holding_the_gil(path):
    assert ctypes.PyDLL(None).truncate(bytes(path), ctypes.c_int64(0)) == 0


def write_through_a_mapping(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = bytes(len(mapping))


def overwrite_from_another_process(path):
    with run_in_child(lambda: overwrite(path)):
        pass


@pytest.mark.parametrize(
    "change",
    [overwrite, truncate_holding_the_gil, write_through_a_mapping, overwrite_from_another_process],
)
def test_pages_are_shared_until_the_file_changes_during_calls(change, path, expected):
    programs = [spotweld.load(path, threads=2) for _ in range(2)]
    assert is_mapped(path)
    with ThreadPoolExecutor(1) as executor:
        results = executor.map(programs[0], [X] * 50)
        change(path)
        assert all(np.array_equal(result, expected) for result in results)
    assert all(np.array_equal(program(X), expected) for program in programs)
    assert not is_mapped(path)


def test_a_file_that_cannot_be_leased_is_copied(path, expected):
    with path.open("r+b") as writer:
        program = spotweld.load(path)
        writer.truncate(0)
    assert np.array_equal(program(X), expected)


def test_a_small_file_is_copied(tmp_path):
    path = Path(shutil.copy(Path(__file__).with_name("version_1.spotweld"), tmp_path))
    program, ids = spotweld.load(path), np.arange(10)
    expected = program(ids, np.zeros(12, "float32"))["rows"]
    path.write_bytes(b"")
    assert np.array_equal(program(ids, np.zeros(12, "float32"))["rows"], expected)


@pytest.mark.parametrize("can_lease", [True, False])
def test_a_forked_child_keeps_its_weights(can_lease, path, expected, monkeypatch):
    program = spotweld.load(path)

    def refuse_lease(_):
        raise PermissionError

    def call_after_truncation():
        assert wait_until(lambda: path.stat().st_size == 0)
        assert np.array_equal(program(X), expected)

    if not can_lease:
        monkeypatch.setattr(weights, "_acquire_lease", refuse_lease)
    with run_in_child(call_after_truncation):
        was_mapped = is_mapped(path)
        os.truncate(path, 0)
    assert was_mapped == can_lease and np.array_equal(program(X), expected)


def test_a_revoked_lease_raises(path):
    """The kernel revokes the lease of a stopped process, after a timeout."""
    program = spotweld.load(path)
    mapping = program._image.weights.mapping
    fcntl.fcntl(mapping._lease[LeaseField.DESCRIPTOR], fcntl.F_SETLEASE, fcntl.F_UNLCK)
    os.truncate(path, 0)
    mapping._detach()
    for use in (lambda: program(X), lambda: pickle.dumps(program)):
        with pytest.raises(spotweld.SavedProgramError, match="Load it again"):
            use()


def test_releasing_a_program_releases_its_file(path):
    def count_resources():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(list_threads("spotweld-lease"))

    counts, program = count_resources(), spotweld.load(path)
    with run_in_child(lambda: None):
        del program
    assert wait_until(lambda: count_resources() <= counts) and not is_mapped(path)
    # This fails with EWOULDBLOCK if a lease remains.
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))


def test_copies_share_the_weights_and_pickles_need_no_file(path, expected):
    program = spotweld.load(path, threads=3)
    duplicate, pickled = copy.deepcopy(program), pickle.dumps(program)
    assert duplicate._image is program._image
    path.unlink()
    for restored in (duplicate, copy.copy(program), pickle.loads(pickled)):
        assert restored.threads == 3 and np.array_equal(restored(X), expected)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert np.array_equal(executor.submit(program, X).result(), expected)


def write_empty_program(path):
    container.write(path, {}, [], [])


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o775])
def test_saving_keeps_the_mode_and_owner_behind_a_link(mode, tmp_path):
    path, link = tmp_path / "model.spotweld", tmp_path / "link"
    path.touch()
    link.symlink_to(path)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    os.utime(path, (0, 0))
    path.chmod(mode)
    write_empty_program(link)
    status = path.stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (mode, *owner)
    assert status.st_size and status.st_mtime and link.is_symlink()


def test_a_new_file_gets_the_default_mode(tmp_path):
    (tmp_path / "reference").touch()
    write_empty_program(tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "reference").stat().st_mode


def test_saving_does_not_replace_a_special_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="not a regular file"):
        write_empty_program(pipe)
    assert pipe.is_fifo()
