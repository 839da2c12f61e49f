"""Random number generation gives eager's values and eager's final generator state."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from agreement import assert_agrees

from spotweld.frontend.capture import draws
from spotweld.runtime.platform import load_c_library
from spotweld.torch_internals.generators import get_mutex_and_state_addresses, has_known_layout


@pytest.mark.parametrize("earlier", [0, 1, 2, 311, 623, 624, 625])
@pytest.mark.parametrize("count", [8192, 312 * 30, 312 * 30 + 1, 20_011])
@pytest.mark.parametrize("probability", [0.0, 0.1, 0.9, 1.0])
def test_from_any_place_in_the_stream(earlier, count, probability):
    def compute_outcome(sample):
        torch.manual_seed(count)
        torch.rand(earlier)
        return sample(torch.empty(count), probability), torch.randn(3), torch.rand(700)

    expected = compute_outcome(torch.Tensor.bernoulli_)
    torch.testing.assert_close(compute_outcome(draws.bernoulli_like), expected, rtol=0, atol=0)


def test_a_large_dropout_has_eagers_bits():
    def function(x):
        return torch.nn.functional.dropout(x, 0.3), torch.nn.functional.dropout(x * 2, 0.6)

    x, results = torch.randn(40, 31, 50).permute(1, 2, 0), []
    for run in (function, torch.compile(function, backend="spotweld")):
        torch.manual_seed(5)
        results.append(run(x))
    torch.testing.assert_close(*results, rtol=0, atol=0, check_stride=True)


def test_a_given_generator_is_the_one_that_advances():
    actual_generator, expected_generator, default = (
        torch.Generator(),
        torch.Generator(),
        torch.get_rng_state(),
    )
    actual = draws.bernoulli_like(torch.empty(9000), 0.5, actual_generator)
    assert actual.equal(torch.empty(9000).bernoulli_(0.5, generator=expected_generator))
    assert actual_generator.get_state().equal(
        expected_generator.get_state()
    ) and torch.get_rng_state().equal(default)


def test_threads_share_out_the_masks_that_one_thread_would_draw():
    """Half of the threads sample with eager, so both sides have to hold the same lock."""

    def sample_masks(sample, count):
        return [sample(torch.empty(50_000), 0.5).bool().numpy().tobytes() for _ in range(count)]

    torch.manual_seed(0)
    expected = sample_masks(torch.Tensor.bernoulli_, 200)
    torch.manual_seed(0)
    with ThreadPoolExecutor(4) as pool:
        shares = pool.map(
            sample_masks, [draws.bernoulli_like, torch.Tensor.bernoulli_] * 2, [50] * 4
        )
    assert sorted(mask for share in shares for mask in share) == sorted(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every mask is left to PyTorch")
def test_the_lock_is_the_one_that_eager_waits_for():
    assert has_known_layout()
    generator = torch.Generator()
    lock = ctypes.c_void_p(get_mutex_and_state_addresses(generator)[0])
    with ThreadPoolExecutor(1) as pool:
        assert load_c_library().pthread_mutex_trylock(lock) == 0
        future = pool.submit(torch.rand, 1, generator=generator)
        finished, _ = wait([future], timeout=0.1)
        load_c_library().pthread_mutex_unlock(lock)
    assert not finished and future.result().equal(torch.rand(1, generator=torch.Generator()))


DRAWS = {
    "rand": lambda x: (torch.rand(x.shape), torch.rand_like(x), torch.rand_like(x.double())),
    "randn": lambda x: (torch.randn(x.shape), torch.randn_like(x), torch.randn_like(x.double())),
    "in_place": lambda x: ((x + 1).uniform_(-2, 0.1), (x + 1).normal_(3, 0.1)),
    "normal": lambda x: (
        torch.normal(1.0, 2.0, x.shape),
        torch.randn_like(x.T),
        torch.rand_like(x.T),
    ),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("shape", [(3, 5), (64, 128), (101, 203)])
def test_uniform_and_normal_draws_have_eagers_bits(name, shape):
    def function(x):
        return torch.rand(7), DRAWS[name](x), torch.randn(5)

    compiled = torch.compile(function, backend="spotweld")
    assert_agrees(compiled, function, [torch.zeros(shape)], identical=True)


UNIFORM_LIMIT = pytest.mark.xfail(
    torch.__version__ < "2.13",
    reason="uniform_ in torch 2.11 can return its upper bound, so generated code would differ",
    raises=AssertionError,
)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="needs AVX2")
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every draw is left to PyTorch")
@pytest.mark.parametrize(
    "sample_like", [torch.randn_like, pytest.param(torch.rand_like, marks=UNIFORM_LIMIT)]
)
def test_large_draws_do_not_reach_pytorch(sample_like):
    compiled = torch.compile(lambda x: sample_like(x) + x, backend="spotweld")
    compiled(x := torch.zeros(9001))
    with torch.profiler.profile() as profile:
        compiled(x)
    assert not {event.name for event in profile.events()} & {"aten::normal_", "aten::uniform_"}
