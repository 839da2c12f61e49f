"""Files, arguments, threads and memory, on a program that a release saved in format version 1.

version_1.spotweld must never be made again. It computes, for any number of ids:

    rows = relu(TABLE[ids] @ WEIGHT); total += rows.sum(0); calls += 1
    {"rows": rows, "more": (2 * calls, len(ids))}
"""

import gc
import os
import random
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import get_resident_bytes, list_threads, wait_until
from saving import Model, save

import spotweld
from spotweld.runtime.saved.threads import count_usable_processors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the file was saved for Linux")

FILE = Path(__file__).with_name("version_1.spotweld")
TABLE, WEIGHT = np.arange(40.0).reshape(10, 4), (np.arange(48.0) % 5 - 2).reshape(4, 12)


def make_zero_total():
    return np.zeros(12, np.float32)


def compute_expected_rows(ids):
    return np.maximum(TABLE[ids] @ WEIGHT, 0)


@pytest.fixture
def program():
    return spotweld.load(FILE, threads=3)


def test_a_file_of_version_1_opens(program):
    total, ids = make_zero_total(), np.arange(5000) % 10
    result = program(ids, total=total)
    assert (
        np.array_equal(result["rows"], compute_expected_rows(ids))
        and result["rows"].dtype == np.float32
    )
    assert np.array_equal(total, compute_expected_rows(ids).sum(0)) and result["more"] == (22, 5000)
    result = program(torch.tensor([3]), total=torch.zeros(12, requires_grad=True))
    assert result["rows"].tolist() == compute_expected_rows([3]).tolist() and result["more"][
        0
    ].equal(torch.tensor(24))


def test_loading_imports_neither_torch_nor_the_compiler():
    script = f"""if True:
        import sys, numpy, spotweld
        spotweld.load({str(FILE)!r})(numpy.array([1]), numpy.zeros(12, "float32"))
        assert not {{"torch", "spotweld.graph", "spotweld.codegen", "tqdm"}} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((np.zeros(2), make_zero_total()), TypeError, "ids has dtype float64, but must have int64"),
        (([1, 2], make_zero_total()), TypeError, "ids must be an array or a tensor, not list"),
        (
            (np.zeros((2, 2), int), make_zero_total()),
            ValueError,
            "ids has 2 dimensions, but must have 1",
        ),
        (
            (np.zeros(1_000_001, int), make_zero_total()),
            ValueError,
            r"ids.shape\[0\] is 1000001, but must be",
        ),
        (
            (np.zeros(2, int), make_zero_total()[1:]),
            ValueError,
            r"total.shape\[0\] is 11, but must be 12",
        ),
        ((np.array([1, 10]), make_zero_total()), IndexError, "ids: index 10 is out of bounds"),
        ((np.zeros(2, int),), TypeError, "the argument total is missing"),
        ((1, 2, 3), TypeError, "3 arguments were given"),
        (
            (np.zeros(2, int), make_zero_total().repeat(2)[::2]),
            ValueError,
            "total is modified, so it must",
        ),
        ((np.zeros(2, int), np.frombuffer(bytes(48), "float32")), ValueError, "must be writeable"),
        ((shared := np.zeros(6, int), shared.view("float32")), ValueError, "must not overlap ids"),
        (
            (torch.zeros(2, dtype=int, device="meta"), make_zero_total()),
            TypeError,
            "ids must be a dense",
        ),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(args, error, message, program):
    with pytest.raises(error, match=message):
        program(*args)
    assert not any(np.any(argument) for argument in args[1:2] if isinstance(argument, np.ndarray))
    assert program(np.array([2]), make_zero_total())["more"][0] == 22


def test_arrays_in_unusual_forms(program):
    ids = np.arange(9)
    unaligned = np.frombuffer(b"\0" + ids.tobytes(), np.int64, offset=1)
    for array in (ids[::-2], unaligned, ids.astype(">i8"), np.broadcast_to(ids[3], 7)):
        assert np.array_equal(
            program(array, make_zero_total())["rows"], compute_expected_rows(array)
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is not a saved Spotweld program"),
        (lambda data: b"PK\3\4" + data, "is not a saved Spotweld program"),
        (lambda data: data[:20], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data + b"\0", "is damaged"),
        (lambda data: data[:-4090] + b"\1" + data[-4089:], "is damaged"),
        (lambda data: data[:12] + struct.pack("<I", 2) + data[16:], "version 2, which is newer"),
    ],
)
def test_a_bad_file_is_refused_by_name(change, message, tmp_path):
    (path := tmp_path / "bad.spotweld").write_bytes(change(FILE.read_bytes()))
    with pytest.raises(spotweld.SavedProgramError, match=f"bad.spotweld.* {message}"):
        spotweld.load(path)


def test_any_damage_is_refused(tmp_path):
    original, path, generator = FILE.read_bytes(), tmp_path / "bad.spotweld", random.Random(0)
    for trial in range(1500):
        data = bytearray(original)
        offset = trial // 8 if trial < 8 * 48 else generator.randrange(len(data))
        if trial < 1000:
            data[offset] ^= 1 << trial % 8
        else:
            data[offset : offset + generator.randrange(9)] = generator.randbytes(
                generator.randrange(9)
            )
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        if data != original:
            with pytest.raises(spotweld.SavedProgramError):
                spotweld.load(path)


def test_calls_that_keep_buffers_take_turns(program):
    with ThreadPoolExecutor(4) as pool:
        calls = pool.map(
            lambda _: program(np.ones(3000, int), make_zero_total())["more"][0], range(200)
        )
    assert sorted(calls) == list(range(22, 422, 2))


def test_many_threads_and_a_forked_child_get_the_same_bits(tmp_path):
    model = Model(lambda m, x, y: m.layer(x).softmax(1), layer=torch.nn.Linear(300, 400))
    path, x = save(tmp_path, model, (torch.ones(200, 300), 0)), np.random.rand(200, 300).astype("f")
    program, expected = spotweld.load(path, threads=5), spotweld.load(path, threads=1)(x, 0)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: np.array_equal(program(x, 0), expected), range(200)))
    if not (child := os.fork()):
        os._exit(int(not all(np.array_equal(program(x, 0), expected) for _ in range(20))))
    assert os.waitpid(child, 0)[1] == 0


def test_idle_threads_sleep_and_end_with_their_program():
    gc.collect()
    assert wait_until(lambda: not list_threads("spotweld"))
    program = spotweld.load(FILE, threads=4)
    program(np.ones(100_000, int), make_zero_total())
    files = [thread / "stat" for thread in list_threads("spotweld")]
    assert len(files) == 3
    assert wait_until(lambda: all(file.read_text().rpartition(") ")[2][0] == "S" for file in files))
    del program
    assert wait_until(lambda: not list_threads("spotweld"))


def test_memory_stays_flat():
    def measure_resident_bytes(loads, calls):
        ids, total = np.arange(10), make_zero_total()
        for _ in range(loads):
            program = spotweld.load(FILE, threads=2)
            for _ in range(calls):
                program(ids, total)
        return get_resident_bytes()

    before = measure_resident_bytes(100, 10)
    assert measure_resident_bytes(100, 1000) - before < 2 << 20


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/hidden", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "300000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 8),
        ("3:cpuacct,cpu:/", {"cpu,cpuacct/cpu.cfs_quota_us": "300000"}, 3),
    ],
)
def test_the_default_respects_affinity_and_quota(
    membership, files, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000"}
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert count_usable_processors(tmp_path) == expected
