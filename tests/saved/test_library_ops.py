"""Ops that are generated only in saved programs, which cannot fall back to ATen."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from saving import Model, save_and_load
from torch import fft
from torch.testing import assert_close

AUTO = torch.export.Dim.AUTO


def save_and_load_function(directory, function, x, varying=()):
    shapes = dict.fromkeys(varying, AUTO), None
    program = save_and_load(
        directory, Model(lambda _, x, y: function(x)), (x, None), dynamic_shapes=shapes
    )
    return lambda x: program(x, None)


def assert_as_accurate(program, function, x):
    """Eager may be exact for a few terms, so its error counts as at least one rounding."""
    actual, eager, exact = program(x), function(x), function(x.double())
    assert actual.dtype is eager.dtype and actual.shape == eager.shape
    rounding = torch.finfo(actual.dtype).eps * exact.norm()
    assert (actual - exact).norm() <= 3 * max((eager - exact).norm(), rounding)


@pytest.mark.parametrize("length", [1, 2, 7, 32, 33, 101, 400, 1024, 2 * 3 * 173, 16000])
def test_transforms_of_any_length(tmp_path, length):
    def transform_and_invert(x):
        spectrum = fft.rfft(x)
        return torch.cat(
            [
                torch.view_as_real(spectrum).flatten(1) / length**0.5,
                fft.irfft(spectrum * 1j, length),
            ],
            1,
        )

    x = torch.randn(5, length)
    assert_as_accurate(
        save_and_load_function(tmp_path, transform_and_invert, x), transform_and_invert, x
    )


TRANSFORMS = {
    "full": lambda x: fft.fft(x, dim=1, norm="forward"),
    "inverse": lambda x: fft.ifft(torch.complex(x, x.flip(0)), 50, 0, "ortho"),
    "planes": lambda x: fft.fftn(x, dim=(2, 0)).real,
    "real planes": lambda x: fft.irfft2(fft.rfft2(x, norm="ortho") * x[..., :21], (35, 41)),
    "Hermitian": lambda x: fft.hfft(torch.complex(x, x * 2), dim=1),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dimensions_and_scalings(tmp_path, name, dtype):
    x = torch.randn(3, 36, 40, dtype=dtype)
    result = save_and_load_function(tmp_path, TRANSFORMS[name], x)(x)
    assert_close(result, TRANSFORMS[name](x), atol=500 * torch.finfo(dtype).eps, rtol=0)


def test_the_real_terms_of_a_spectrum_have_eager_s_angles(tmp_path):
    def compute_angles(x):
        return fft.rfft(x).angle()[:, ::200]

    x = torch.randn(50, 400)
    assert save_and_load_function(tmp_path, compute_angles, x)(x).equal(compute_angles(x))


def test_a_spectrogram_of_any_duration_and_its_inverse(tmp_path):
    def compute_spectrogram(x):
        window = torch.hann_window(400, dtype=x.dtype)
        spectrogram = torch.stft(x, 400, 160, window=window, return_complex=True)
        return spectrogram.abs()

    def invert_spectrogram(x):
        return torch.istft(torch.view_as_complex(x), 64, 16, window=torch.hann_window(64))

    program, frames = (
        save_and_load_function(tmp_path, compute_spectrogram, torch.randn(2, 4000), (0, 1)),
        torch.randn(2, 33, 20, 2),
    )
    for shape in ((2, 4000), (1, 999), (3, 16000)):
        assert_as_accurate(program, compute_spectrogram, torch.randn(shape))
    assert_close(
        save_and_load_function(tmp_path, invert_spectrogram, frames)(frames),
        invert_spectrogram(frames),
    )


def test_a_transform_of_dynamic_length(tmp_path):
    def transform(x):
        return fft.fftn(x, dim=(1, 2)).real

    program = save_and_load_function(tmp_path, transform, torch.randn(2, 9, 48), (0, 1))
    for length in (2, 9, 130):
        assert_as_accurate(program, transform, torch.randn(3, length, 48))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "target", [{"size": (9, 50)}, {"size": (31, 1)}, {"scale_factor": 0.37}], ids=str
)
def test_antialiased_resizing(tmp_path, mode, target):
    def resize(x):
        return F.interpolate(x, mode=mode, antialias=True, **target)

    x = torch.randn(2, 3, 31, 40)
    program = save_and_load_function(tmp_path, resize, x)
    assert_close(program(x), resize(x))
    x[1, 2, 17, 20] = math.inf
    assert program(x).isfinite().equal(resize(x).isfinite())


def test_antialiased_resizing_of_any_image(tmp_path):
    def resize(x):
        return F.interpolate(x, (16, 16), mode="bicubic", antialias=True)

    program = save_and_load_function(tmp_path, resize, torch.randn(1, 3, 31, 40), (2, 3))
    for sides in ((31, 40), (16, 7), (300, 17)):
        x = torch.randn(1, 3, *sides)
        assert_close(program(x), resize(x))
    x = torch.randn(1, 3, 16, 16)
    x[0, 1, 5, 9] = math.inf
    assert program(x).equal(x)


SELECTIONS = {
    "elements": lambda x: x[x > 0] * 2,
    "rows": lambda x: x[x[:, 0] > 0].softmax(1),
    "columns": lambda x: x[:, x[0] > 0].sum(0),
    "broadcast": lambda x: x.masked_select(x[0] > 0),
    "positions": lambda x: x.relu().nonzero(),
    "twice": lambda x: (x[x > 0].sum(), x[x < -1].shape[0]),
    "repeats": lambda x: x.repeat_interleave(x[:, 0].relu().long(), 0),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_lengths_that_come_from_the_data(tmp_path, name):
    function = SELECTIONS[name]
    program = save_and_load_function(tmp_path, function, torch.randn(9, 6), (0,))
    for x in (3 * torch.randn(50, 6), -torch.rand(4, 6), 1 + torch.rand(2, 6)):
        assert_close(program(x), function(x))


def test_bad_repeats_are_errors(tmp_path):
    program = save_and_load_function(
        tmp_path, lambda x: x.repeat_interleave(x, output_size=5), torch.tensor([2, 0, 3])
    )
    assert program(torch.tensor([0, 4, 1])).tolist() == [4, 4, 4, 4, 1]
    for repeats, cause in (([7, -2, 0], "negative"), ([2, 2, 2], "size"), ([1, 0, 0], "size")):
        with pytest.raises(RuntimeError, match=cause):
            program(torch.tensor(repeats))


def test_under_torch_compile_they_stay_with_the_library():
    check(lambda x: fft.rfft(x).abs(), torch.randn(3, 40), library="_fft_r2c")
