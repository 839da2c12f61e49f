"""Complex tensors: eager's values, branch cuts, gradients, strides and aliasing."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, check
from saving import Model, save_and_load

import spotweld

ROWS = torch.tensor([3, 0, 3, 1])
CASES = {
    "arithmetic": lambda z, x: (z * z.flip(0) - x, 2j / z, z.add(x, alpha=1 - 2j), 1 - z, -z / x),
    "parts": lambda z, x: (z.real * z.imag, z.abs(), z.angle(), z.sgn(), z == x, z != 1j),
    "making": lambda z, x: (torch.complex(x, -x), torch.polar(x.exp(), x), x * 1j, x.cdouble()),
    "broadcast": lambda z, x: (
        torch.complex(x[0], x[:, :1]),
        torch.polar(x[:, :1], x[0]),
        z[0] / x,
    ),
    "functions": lambda z, x: (z.exp(), z.log(), z.sqrt(), z.sin(), z.cosh(), z.sigmoid()),
    "powers": lambda z, x: (z**2, z**-1, z**0.5, z.square(), z.rsqrt(), z**0),
    "conjugates": lambda z, x: (
        z.conj() * z,
        z.conj(),
        z.mH[1],
        z.conj().imag + 1,
        z.conj().conj(),
    ),
    "sums": lambda z, x: (z.sum(), z.mean(0), z.cumsum(1), torch.linalg.vector_norm(z, dim=1)),
    "views": lambda z, x: (z.T, z[1:, ::2], (y := z * 2)[0], y, torch.view_as_real(y), z.imag),
    "pairs": lambda z, x: torch.view_as_complex(x.view(4, 3, 2)) * z[:, :3],
    "pairs_at_an_odd_offset": lambda z, x: torch.complex(x[0, 1:-1:2], x[0, 2::2]),
    "copies": lambda z, x: (torch.cat((z, x)), z.roll(1, 1), F.pad(z, (1, 2)), z.tril()),
    "choices": lambda z, x: (
        torch.where(x > 0, z, x.detach()),
        z.masked_fill(x > 0, 2 - 1j),
        z[ROWS],
    ),
    "scatters": lambda z, x: (z.index_add(0, ROWS, z * z), z.index_put((ROWS[1:],), z[:3])),
    "filled": lambda z, x: (torch.ones_like(z) + torch.full((6,), 2j), z.new_zeros(3)),
    "small_products": lambda z, x: (z @ z.mH, z[None] @ z.T[None]),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("form", ["plain", "gradient", "double_transposed", "dynamic"])
def test_agrees(name, form):
    z, x = torch.randn(4, 6, dtype=torch.complex64), torch.randn(4, 6)
    if form == "double_transposed":
        z, x = z.cdouble().T.contiguous().T, x.double()
    args = (tensor.requires_grad_(form == "gradient") for tensor in (z, x))
    check(CASES[name], *args, dynamic=form == "dynamic")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_complex_view_of_a_real_input(dynamic):
    def function(x):
        return torch.view_as_complex(x.unflatten(1, (3, 2)))[1:]

    compiled = torch.compile(function, backend="spotweld", dynamic=dynamic)
    assert_agrees(compiled, function, [torch.randn(4, 6)])


def test_products_of_elements():
    check(lambda z: (z.prod(), z.prod(0), z.prod(1, True)), torch.randn(7, 5, dtype=torch.cfloat))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "name", ["exp", "log", "sqrt", "abs", "angle", "sinh", "cosh", "sin", "cos"]
)
def test_special_values_and_branch_cuts(name, dtype):
    limits = torch.finfo(dtype)
    sizes = [0.0, limits.tiny / 64, 1e-4, 0.6, 0.8, 1, 3, math.log(limits.max) + 0.2, limits.max]
    values = [sign * magnitude for magnitude in (*sizes, math.inf) for sign in (1, -1)] + [math.nan]
    z = torch.view_as_complex(torch.tensor([*itertools.product(values, values)], dtype=dtype))
    function = getattr(torch, name)
    actual, expected = torch.compile(lambda z: function(z), backend="spotweld")(z), function(z)
    if expected.is_complex():
        actual, expected = map(torch.view_as_real, (actual, expected))
        # The standard leaves the sign of an infinity open if the other part is NaN.
        actual, expected = (
            parts.abs().where(expected.isnan().any(1, True), parts) for parts in (actual, expected)
        )
    torch.testing.assert_close(
        actual, expected, rtol=30 * limits.eps, atol=limits.eps, equal_nan=True
    )


def test_division_does_not_overflow_early():
    z = torch.tensor([1e30 + 2e30j, 1e-30 - 1e-30j, 3e38j, 0, 1])
    check(lambda z: (z / z, z[:, None] / z[3:]), z)


def test_work_around_a_transform_fuses():
    def step(wave, energy):
        wave = wave * torch.exp(-0.1j * wave.abs().square())
        return torch.fft.ifft2(torch.fft.fft2(wave) * torch.exp(-0.1j * energy)).abs()

    args = torch.randn(16, 24, dtype=torch.complex64), torch.rand(16, 24)
    check(step, *args, library="_fft_c2c")
    assert len(spotweld.explain(step, *args).kernels) == 3


def test_conjugate_inputs_and_gradients():
    z = torch.randn(5, dtype=torch.complex64, requires_grad=True)
    compiled = torch.compile(lambda z: z * z, backend="spotweld")
    torch.testing.assert_close(compiled(z.conj()), (z * z).conj())
    seed = torch.randn(5, dtype=torch.complex64).conj()
    gradients = (torch.autograd.grad(output, z, seed) for output in (compiled(z), z * z))
    torch.testing.assert_close(*gradients)


def test_an_inverse_stft_of_a_batch_without_centring():
    def invert(z):
        return torch.istft(z, 8, window=torch.ones(8), center=False)

    z = torch.randn(3, 5, 6, dtype=torch.complex64)
    torch.testing.assert_close(torch.compile(invert, backend="spotweld")(z), invert(z))


@pytest.mark.parametrize("length", [8, 32, 1003])
def test_lanes_in_another_order_return_to_their_places(length):
    def function(z, w, x):
        rotated = torch.view_as_real(z * w)
        return rotated, rotated.double(), z * x, z.conj() * torch.arange(length)

    z, w = torch.randint(-99, 99, (2, 5, length, 2)).float().view(torch.cfloat).squeeze(-1)
    for index in range(4):
        check(lambda *args, n=index: function(*args)[n], z, w[0], z.real + 1)


def test_trace():
    z = torch.randn(5, dtype=torch.complex128)
    torch.testing.assert_close(spotweld.trace(lambda z: z.exp() / 2j, z)(z), z.exp() / 2j)


def test_saved(tmp_path):
    def function(model, x, z):
        rotated = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * model.turns
        return torch.view_as_real(rotated).flatten(1), rotated.conj() @ z**1.5

    model = Model(function, turns=torch.randn(12, dtype=torch.complex64))
    args = torch.randn(3, 24), torch.randn(12, 2, dtype=torch.complex64)
    torch.testing.assert_close(save_and_load(tmp_path, model, args)(*args), model(*args))
