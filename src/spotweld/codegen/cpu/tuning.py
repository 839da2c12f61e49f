"""The tuning parameters of CPU schedules, in one record for each machine.

Costs are in the rough instructions of `Term.cost`, and work is as `Region.work` counts it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from spotweld.codegen.machine import Caches, Machine
from spotweld.graph.dtypes import DType
from spotweld.kernel.blocks import Granularity

_GRANULARITY = Granularity(
    tasks=16,
    block=8192,
    streaming_width=128,
    slab=1 << 17,
    threads=64,
    cached=1 << 22,
    peeled_row=60,
    separated_taps=9,
)


@dataclass(frozen=True)
class Tuning:
    # The processor.
    vector_bits: int
    vector_registers: int
    caches: Caches
    # Whether a masked access is as fast as an unmasked one, so one masked loop can replace two.
    has_cheap_masks: bool
    dot_dtypes: frozenset[DType]

    # Threads.
    granularity: Granularity = _GRANULARITY
    # A thread is woken only for at least this much work.
    thread_work: int = 400_000
    # The minimum work, about a microsecond, for which a running thread gets a share of a phase.
    share_work: int = 100_000
    # A share is cut into chunks, which others can steal, of at least this much work.
    chunk_work: int = 200_000
    # How many times an idle thread pauses before it steals, yields and sleeps.
    spins_before_stealing: int = 16
    spins_before_yielding: int = 1024
    spins_before_sleeping: int = 20_000
    # A thread of a saved program's pool sleeps after this many idle pauses.
    idle_spins: int = 30_000
    # A launch with more work than this releases the GIL.
    long_work: int = 4_000_000
    # A region with this much work, in this many rows, is spread over all the threads of its phase.
    spread_work: int = 200_000
    spread_rows: int = 256
    # Scratch of up to this many bytes is on the thread's stack, and larger scratch on the heap.
    max_stack_scratch_bytes: int = 32 << 10
    # Threads divide the outer loops, down to the first loop that gives this many partitions.
    target_partition_count: int = 128
    # An innermost loop of up to this many iterations is not divided among threads.
    max_undivided_iterations: int = 4096

    # Unrolling.
    # A region with less work than this does not amortize compiling a loop twice.
    small_work: int = 20_000
    max_lanes: int = 64
    # The costliest loop bodies that are unrolled four times, and twice.
    cost_unrolled_four_times: int = 40
    cost_unrolled_twice: int = 150
    # A costlier body gets only a masked loop, if masks are cheap.
    cost_in_two_loops: int = 300
    # An axis up to `tiny_axis` long, such as xyz, is unrolled fully if the region costs at most
    # `cost_unrolled_fully`.
    tiny_axis: int = 4
    cost_unrolled_fully: int = 300
    # The row counts for unroll-and-jam of a stencil, and the minimum number of loads that each row
    # must share with the next.
    jammed_rows: tuple[int, ...] = (4, 5)
    min_jammed_loads: int = 6
    # Dynamic rows get a second schedule if the example's are at most this long. It serves lengths
    # up to the next power of two, and at least up to `min_variant_bound`.
    max_variant_row_length: int = 100
    min_variant_bound: int = 16

    # Strided and transposed accesses.
    # Up to this stride, contiguous loads and a shuffle are faster than a gather.
    max_shuffled_stride: int = 4
    # Up to this stride, accesses that cover every offset within it are made as whole vectors.
    max_record_length: int = 64
    # The side of a transpose tile of 32-bit elements. A larger one would not fit in the registers.
    max_transpose_tile: int = 16
    # The maximum count and row length of transposed accesses. Their tiles must stay in cache.
    max_transposes: int = 4
    max_transposed_row_length: int = 512
    # A pointwise region whose rows are at most this long runs in tiles of `tile_rows` rows.
    max_tiled_row_length: int = 256
    tile_rows: int = 32

    # The costs that decide whether lanes lie along rows or across them.
    shuffled_access_cost: int = 4  # For a vector.
    gather_cost: int = 3  # For a lane.
    transpose_cost: int = 6  # For a vector.
    horizontal_fold_cost: int = 10  # To combine or scan the lanes of a vector.

    # Matmuls.
    # A matmul with up to this many rows uses dot products rather than register tiles.
    max_dot_rows: int = 10
    # Blocks of the streamed operand are multiples of this: whole strips, and whole vectors.
    rows_unit: int = 24
    # The maximum K block that a register tile sums before adding to the result. Longer ones would
    # be less accurate than eager's sums, and their strips would not stay in L1.
    max_k_block: int = 384
    # An operand that few rows multiply is not packed if its row stride is at most this.
    max_unpacked_stride: int = 256
    # An operand that up to this many rows multiply is packed during the matmul, in blocks of at
    # most the K size and lane count below.
    max_streaming_rows: int = 96
    streamed_k_block: int = 128
    streamed_lanes: int = 64
    # The range of rows in a block that is multiplied by a prepacked weight.
    min_prepacked_rows: int = 48
    max_prepacked_rows: int = 120
    # About this many pixels share one transform of a convolution's weights.
    winograd_pixels: int = 448

    # Prefetching.
    # Longer rows would evict each other from the cache, and hardware prefetching suffices for them.
    max_prefetched_row_length: int = 1 << 16

    @property
    def resident_bytes(self) -> int:
        """The bytes of one operand that stay in L2 while the other is streamed."""
        return self.caches.l2 // 2


@cache
def get_tuning(machine: Machine) -> Tuning:
    has_avx512 = machine.vector_bits == 512
    return Tuning(
        machine.vector_bits,
        machine.vector_registers,
        machine.caches,
        has_avx512,
        machine.dot_dtypes,
        # Without AVX-512 table lookups, elementary functions are long dependency chains. Unroll
        # bodies up to cost 150 to hide their latency.
        cost_unrolled_four_times=40 if has_avx512 else 150,
        rows_unit=48 if has_avx512 else 24,
        # AVX-512 table lookups split a wide vector in halves, which five rows would not fill.
        jammed_rows=(4,) if has_avx512 else (4, 5),
    )
