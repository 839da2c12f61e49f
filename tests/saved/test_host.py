"""The native allocator and threads, which leave no Python code inside a call."""

import ctypes
import gc
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import list_threads, run_in_child, run_script, wait_until
from saving import Model, save

import spotweld
from spotweld.runtime.saved.host.library import load_host
from spotweld.runtime.saved.threads import count_usable_processors, get_default_thread_count

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and glibc")

VERSION_1 = Path(__file__).with_name("version_1.spotweld")
IDS = np.arange(20_000) % 64


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("words", ctypes.c_size_t * 10),)


def get_allocated_bytes():
    mallinfo = ctypes.CFUNCTYPE(MallocInfo)(("mallinfo2", ctypes.CDLL(None)))
    words = mallinfo().words
    return words[4] + words[7]  # hblkhd (mmapped blocks) and uordblks (heap blocks).


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    def compute(model, ids, _):
        rows = model.table(ids).softmax(0)
        return rows, rows, rows.sum(1)

    model = Model(compute, table=torch.nn.Embedding(64, 32))
    return save(tmp_path_factory.mktemp("get_host_machine"), model, (torch.from_numpy(IDS), 0))


class Interrupt(BaseException):
    pass


def test_an_exception_at_any_bytecode_propagates_and_leaks_nothing(path, monkeypatch):
    """A signal handler may run between any two bytecodes, as this trace function does."""
    program, discarded = spotweld.load(path, threads=2), []
    expected = program(IDS, 0)[0]
    monkeypatch.setattr(sys, "unraisablehook", discarded.append)

    def is_interrupted(bytecode_index):
        countdown = iter(range(bytecode_index))

        def trace(frame, event, _):
            frame.f_trace_opcodes = True
            if event == "opcode" and next(countdown, None) is None:
                raise Interrupt
            return trace

        previous_trace = sys.gettrace()
        sys.settrace(trace)
        try:
            program(IDS, 0)
        except Interrupt:
            return True
        finally:
            sys.settrace(previous_trace)
        return False

    gc.collect()
    allocated_bytes, bytecode_index = get_allocated_bytes(), 0
    while is_interrupted(bytecode_index):
        bytecode_index += 1 + bytecode_index % 3
    assert bytecode_index > 100 and not discarded
    gc.collect()
    assert get_allocated_bytes() - allocated_bytes < expected.nbytes // 2
    assert np.array_equal(program(IDS, 0)[0], expected)


def test_a_signal_handlers_exception_reaches_the_caller_of_an_old_file():
    def raise_interrupt(*_):
        raise Interrupt

    program, total = spotweld.load(VERSION_1, threads=2), np.zeros(12, "float32")
    ids, previous_handler = np.ones(100_000, int), signal.signal(signal.SIGALRM, raise_interrupt)
    try:
        for trial in range(20):
            with pytest.raises(Interrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001 + 0.0001 * trial)
                for _ in range(5000):
                    program(ids, total)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def test_a_failed_call_frees_its_blocks_while_its_exception_lives(path):
    program, bad_ids, errors = spotweld.load(path), IDS + 1, []
    result_bytes = program(IDS, 0)[0].nbytes
    allocated_bytes = get_allocated_bytes()
    for _ in range(5):
        with pytest.raises(IndexError) as error:
            program(bad_ids, 0)
        errors.append(error)
    assert get_allocated_bytes() - allocated_bytes < result_bytes


def test_each_result_lives_until_its_last_view_and_no_longer(path):
    program = spotweld.load(path)
    rows, same_rows, sums = program(IDS, 0)
    view, expected, result_bytes = rows[5:], rows[5:].copy(), rows.nbytes
    assert rows.flags.writeable and rows.flags.c_contiguous
    program(IDS[::-1], 0)
    del program, rows, same_rows
    gc.collect()
    assert np.array_equal(view, expected)
    allocated_bytes = get_allocated_bytes()
    del view
    assert allocated_bytes - get_allocated_bytes() > 0.9 * result_bytes
    assert sums.sum() == pytest.approx(32, rel=1e-4)


def test_the_allocator_aligns_reuses_arenas_and_reports_failure():
    host = load_host({}, b"")
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 2, ctypes.c_void_p)

    def allocate(context, size, is_arena):
        block = ctypes.c_int64()
        prototype(host.addresses["allocate"])(context, size, is_arena, ctypes.byref(block))
        return block.value

    context = host.create_context()
    arena = allocate(context, 1 << 20, True)
    host.release_context(context)
    blocks = [allocate(context, size, False) for size in (0, 1, 1 << 20)]
    assert all(block and block % 128 == 0 for block in blocks) and arena not in blocks
    assert allocate(context, 1000, True) == arena != allocate(context, 1000, True)
    assert [allocate(context, size, False) for size in (-1, 2**62, 2**63 - 1)] == [0] * 3


def test_a_new_file_loads_without_compiling_and_works_under_gevent(path):
    source = """
        from gevent import monkey, joinall, spawn
        monkey.patch_all()
        import os, sys, numpy, spotweld

        program, ids = spotweld.load(sys.argv[1], threads=3), numpy.arange(20_000) % 64
        assert "spotweld.runtime.saved.host.objects" not in sys.modules
        old_program = spotweld.load(sys.argv[2], threads=3)
        calls = [spawn(old_program, ids % 10, numpy.zeros(12, "f")) for _ in range(3)]
        joinall(calls, raise_error=True)
        assert [call.value["more"][0] for call in calls] == [22, 24, 26]
        # The interpreter exits while workers are spinning, and a result is alive.
        result = program(ids, 0)
    """
    run_script(source, path, VERSION_1)


def test_workers_block_signals_and_are_joined_from_a_garbage_cycle(path):
    gc.collect()
    earlier_threads = set(list_threads("spotweld"))
    program = spotweld.load(path, threads=4)
    program.cycle = program
    threads = set(list_threads("spotweld")) - earlier_threads
    assert len(threads) == 3

    def is_interrupt_blocked(thread):
        mask = (thread / "status").read_text().partition("SigBlk:")[2].split()[0]
        return int(mask, 16) >> (signal.SIGINT - 1) & 1

    assert all(map(is_interrupt_blocked, threads))
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    program(IDS, 0)
    del program
    gc.collect()
    assert wait_until(lambda: not threads & set(list_threads("spotweld")))


def test_a_forked_child_starts_its_own_workers_and_releases_the_parents(path):
    programs = [spotweld.load(path, threads=3)]
    expected = programs[0](IDS, 0)[0]

    def call_and_release():
        assert np.array_equal(programs[0](IDS, 0)[0], expected)
        assert len(list_threads("spotweld")) == 2
        programs.clear()
        assert wait_until(lambda: not list_threads("spotweld"))

    with run_in_child(call_and_release):
        assert np.array_equal(programs[0](IDS, 0)[0], expected)


def test_a_program_runs_on_the_threads_that_the_system_grants(path, monkeypatch):
    host, expected = load_host({}, b""), spotweld.load(path, threads=1)(IDS, 0)[0]
    starters = iter([host._start_thread, lambda *_: 11])
    monkeypatch.setattr(host, "_start_thread", lambda *arguments: next(starters)(*arguments))
    program = spotweld.load(path, threads=5)
    assert program.threads == 2 and np.array_equal(program(IDS, 0)[0], expected)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("3", 3), (" 5,2 ", 5), ("99999", 1024), *((text, 0) for text in ("", "0", "-1", "all"))],
)
def test_the_default_thread_count_follows_openmp(setting, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert get_default_thread_count() == (expected or count_usable_processors())


def test_an_explicit_thread_count_overrides_openmp(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert [spotweld.load(VERSION_1, threads).threads for threads in (None, 2)] == [3, 2]


@pytest.mark.parametrize(("affinity", "expected"), [(range(8), 4), ([0, 4], 1), ([0, 1, 5], 2)])
def test_hardware_threads_of_one_core_count_once(affinity, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity))
    for processor in range(8):
        topology = tmp_path / f"sys/devices/system/cpu/cpu{processor}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{processor % 4},{processor % 4 + 4}\n")
    assert count_usable_processors(tmp_path) == expected
