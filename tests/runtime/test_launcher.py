"""How the launcher divides phases among threads, seen with Python functions as bodies and pool."""

import ctypes
import itertools
import random
import struct
import threading
from typing import NamedTuple

import pytest

from spotweld.binaries import HostCode, TableHeader
from spotweld.codegen.cpu.loops import SHARE_BITS
from spotweld.codegen.cpu.runtime.launcher import compile_launcher
from spotweld.codegen.cpu.runtime.tables import FIRST_ARGUMENT, STATUS_WORD, encode_phase
from spotweld.codegen.machine import get_host_machine
from spotweld.codegen.target import RegionCall
from spotweld.runtime.cpu_kernels import CpuKernels, Framework
from spotweld.runtime.platform import get_wait_functions

FULL_RANGE, SMALL, LARGE = 1 << SHARE_BITS, 1000, 50_000_000
INT64, WORDS = ctypes.c_int64, ctypes.POINTER(ctypes.c_int64)
Body = ctypes.CFUNCTYPE(None, WORDS, WORDS, INT64, INT64)
Work = ctypes.CFUNCTYPE(None, INT64, INT64, ctypes.c_void_p)
ParallelFor = ctypes.CFUNCTYPE(None, INT64, INT64, INT64, Work, ctypes.c_void_p)
ThreadCount = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint32))


class Chunk(NamedTuple):
    phase: int
    region: int
    begin: int
    end: int
    thread: str


def all_at_once(work, workers):
    threads = [threading.Thread(target=work, args=(n, n + 1), name=str(n)) for n in range(workers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def one_after_another(work, workers):
    """Runs the `workers` sequentially, as in a busy pool, so the first one does all the work."""
    for index in reversed(range(workers)):
        work(index, index + 1)


def nested(work, workers):
    work(0, workers)


def smaller_than_asked(work, workers):
    all_at_once(lambda n, _: work(n * workers // 2, (n + 1) * workers // 2), 2)


POOLS = [all_at_once, one_after_another, nested, smaller_than_asked]


class Harness:
    """Launches `phases`, each a list of (work, is_spread) regions, and records the chunks run."""

    def __init__(
        self, phases, threads, pool=all_at_once, visit=lambda chunk, frame: None, waiting=None
    ):
        self.chunks, self.wakeups = [], []

        def body(frame, slots, begin, end):
            chunk = Chunk(slots[1], slots[3], begin, end, threading.current_thread().name)
            self.chunks.append(chunk)
            visit(chunk, frame)

        def parallel_for(begin, end, grain, work, context):
            self.wakeups.append(end - begin)
            pool(lambda first, last: work(first, last, context), end)

        count = ThreadCount(lambda answer: answer.__setitem__(0, threads))
        self._callbacks = Body(body), ParallelFor(parallel_for), count
        function, *services = (
            ctypes.cast(callback, ctypes.c_void_p).value for callback in self._callbacks
        )
        framework = Framework(
            TableHeader(*services, *(waiting or get_wait_functions())),
            lambda tensor: tensor.address,
        )
        empty_object = get_host_machine().compile_to_object("define void @f() {\nret void\n}")
        kernels = CpuKernels(
            HostCode(empty_object, ["f"], compile_launcher(get_host_machine()), []), framework
        )
        calls = [
            [
                RegionCall(function, is_spread, (0, work), [(0, phase_index), (0, region)])
                for region, (work, is_spread) in enumerate(phase)
            ]
            for phase_index, phase in enumerate(phases)
        ]
        self.words = [encode_phase(phase_calls, lambda slot: slot) for phase_calls in calls]
        self.kernels, self.launch = kernels, kernels.create_builtin(self.words, tensors=0)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("threads", [2, 5, 11])
def test_every_part_of_every_region_runs_once_and_phases_run_in_order(pool, threads):
    rng = random.Random(threads)
    sizes = [1, SMALL, 150_000, 300_000, 2_000_000, LARGE]
    phases = [
        [(rng.choice(sizes), rng.random() < 0.5) for _ in range(rng.randint(1, 3))]
        for _ in range(30)
    ]
    harness = Harness(phases, threads, pool)
    assert harness.launch() == 0
    assert harness.wakeups == [threads]
    assert [chunk.phase for chunk in harness.chunks] == sorted(
        chunk.phase for chunk in harness.chunks
    )
    regions = itertools.groupby(sorted(harness.chunks), key=lambda chunk: chunk[:2])
    parts = {region: list(chunks) for region, chunks in regions}
    assert len(parts) == sum(map(len, phases))
    for chunks in parts.values():
        assert [chunk.begin for chunk in chunks] + [FULL_RANGE] == [0] + [
            chunk.end for chunk in chunks
        ]


def test_a_run_that_is_small_in_all_never_touches_the_pool():
    for phases in ([[(700_000, True)]], [[(SMALL, True)]] * 5000):
        harness = Harness(phases, threads=64)
        assert harness.launch() == 0
        assert not harness.wakeups
        assert [chunk[2:4] for chunk in harness.chunks] == [(0, FULL_RANGE)] * len(phases)


def test_small_phases_in_a_row_stay_on_one_thread():
    harness = Harness([[(LARGE, True)], *[[(SMALL, True)]] * 20, [(LARGE, True)]], threads=3)
    harness.launch()
    small = [chunk for chunk in harness.chunks if 0 < chunk.phase <= 20]
    assert len(small) == 20 and len({chunk.thread for chunk in small}) == 1


def test_a_thread_keeps_to_the_same_rows_of_every_phase():
    barrier = threading.Barrier(4, timeout=60)
    phases = [[(LARGE * size, True)] for size in (1, 3, 2)]
    harness = Harness(phases, threads=4, visit=lambda *_: barrier.wait())
    harness.launch()
    assert len(harness.chunks) > 12
    assert all(chunk.begin * 4 // FULL_RANGE == int(chunk.thread) for chunk in harness.chunks)


def test_others_take_over_the_rest_of_a_slow_threads_share():
    remainder_is_done = threading.Event()

    def visit(chunk, frame):
        if chunk.begin == 0:
            remainder_is_done.wait(60)
        elif chunk.end == FULL_RANGE // 2:
            remainder_is_done.set()

    harness = Harness([[(LARGE, True)]], threads=2, visit=visit)
    harness.launch()
    slow = next(chunk for chunk in harness.chunks if chunk.begin == 0)
    assert slow.end == FULL_RANGE // 4
    assert (
        next(chunk for chunk in harness.chunks if chunk.end == FULL_RANGE // 2).thread
        != slow.thread
    )


def test_a_thread_that_waits_long_yields_and_then_sleeps():
    waits, has_slept = [], threading.Event()
    yield_thread = ctypes.CFUNCTYPE(None)(lambda: waits.append("yield"))
    sleep = ctypes.CFUNCTYPE(None, ctypes.c_uint32)(lambda _: has_slept.set())
    functions = [ctypes.cast(callback, ctypes.c_void_p).value for callback in (yield_thread, sleep)]

    def visit(chunk, frame):
        if chunk.phase == 0:
            has_slept.wait(60)

    Harness([[(SMALL, True)], [(LARGE, True)]], 2, visit=visit, waiting=functions).launch()
    assert waits and has_slept.is_set()


@pytest.mark.parametrize("threads", [3, 7, 48, 64])
def test_as_many_rows_as_threads_come_one_to_a_chunk(threads):
    harness = Harness([[(LARGE, True)], [(LARGE, False)]], threads, one_after_another)
    harness.launch()
    assert harness.wakeups == [threads]
    rows = [
        (threads * chunk.end >> SHARE_BITS) - (threads * chunk.begin >> SHARE_BITS)
        for chunk in harness.chunks
    ]
    assert sum(rows) == 2 * threads and max(rows) == 1
    assert (
        max(chunk.end - chunk.begin for chunk in harness.chunks) <= FULL_RANGE // (2 * threads) + 1
    )


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("work", [SMALL, LARGE])
def test_no_phase_starts_after_a_check_has_failed(pool, work):
    def visit(chunk, frame):
        if chunk.phase == 1 and chunk.end == FULL_RANGE:
            frame[STATUS_WORD], frame[STATUS_WORD + 1], frame[STATUS_WORD + 2] = 7, -9, 5

    phases = [[(LARGE, True)], [(work, True)], [(SMALL, True)], [(LARGE, True)]]
    harness = Harness(phases, 3, pool, visit)
    assert struct.unpack("3q", harness.launch()) == (7, -9, 5)
    assert {chunk.phase for chunk in harness.chunks} == {0, 1}


def test_python_gives_the_address_of_an_unknown_tensor_or_raises():
    class Tensor(NamedTuple):
        address: int

    seen = []
    harness = Harness(
        [[(SMALL, False)]],
        1,
        visit=lambda _, frame: seen.append(frame[FIRST_ARGUMENT : FIRST_ARGUMENT + 2]),
    )
    launch = harness.kernels.create_builtin(harness.words, tensors=1)
    assert launch(Tensor(4096), -5) == 0
    with pytest.raises(AttributeError, match="address"):
        launch("no tensor", 1)
    assert seen == [[4096, -5]]
