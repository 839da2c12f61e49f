"""Reading, writing and copying `program.buffers`."""

import copy
import operator
import pickle

import numpy as np
import pytest
import torch
from saving import Model, save

import spotweld
from spotweld.runtime.saved.bfloat16 import encode_bfloat16

ONES = np.ones((2, 3), "float32")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    def accumulate(model, x, _):
        model.calls.add_(1)
        return model.total.add_(x) * 1, model.narrow.add_(x[0]).float()

    buffers = {"total": torch.zeros(3, 2).t(), "narrow": torch.ones(3).bfloat16()}
    model = Model(accumulate, calls=torch.tensor(0), **buffers)
    return save(tmp_path_factory.mktemp("buffers"), model, (torch.ones(2, 3), 0))


@pytest.fixture
def program(path):
    return spotweld.load(path)


def assign_all(program, value):
    program.buffers = {**program.buffers, "total": value}


def assign_by_union(program, value):
    program.buffers |= {"total": value}


@pytest.mark.parametrize(
    "assign",
    [
        lambda program, value: operator.setitem(program.buffers, "total", value),
        lambda program, value: program.buffers.update(total=torch.from_numpy(value)),
        lambda program, value: np.copyto(program.buffers["total"], value),
        assign_all,
        assign_by_union,
    ],
)
def test_the_next_call_sees_an_assignment(assign, program):
    program(ONES, 0)
    assign(program, value := np.arange(6.0).reshape(2, 3))
    assert np.array_equal(program(ONES, 0)[0], value + 1) and value[0, 0] == 0
    assert np.array_equal(program.buffers["total"], value + 1) and program.buffers["calls"] == 2


def test_replaced_arrays_and_snapshots_keep_their_values(program):
    program(ONES, 0)
    snapshot, replaced = copy.deepcopy(program.buffers), dict(program.buffers)
    program.buffers = {name: np.zeros_like(array) for name, array in replaced.items()}
    assert [result.max() for result in program(ONES, 0)] == [1, 1]
    for state in (replaced, snapshot, snapshot):
        program.buffers = state
        assert [result.max() for result in program(ONES, 0)] == [2, 3]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda buffers: buffers.update(calls=7, total=ONES.T), ValueError, r"shape \(2, 3\)"),
        (lambda buffers: buffers.update(calls=1.5), TypeError, "has dtype int64, not float64"),
        (lambda buffers: buffers.update(totals=ONES), KeyError, "not one of the buffers"),
        (lambda buffers: buffers.setdefault("totals", ONES), KeyError, "not one of the buffers"),
        (lambda buffers: buffers.pop("total"), TypeError, "not removed"),
        (lambda buffers: buffers.clear(), TypeError, "not removed"),
        (lambda buffers: buffers["narrow"].fill(2), TypeError, "takes floats, or bits as int16"),
        (lambda buffers: operator.imul(buffers["narrow"], 2), TypeError, "in place to the bits"),
        (lambda buffers: operator.setitem(buffers["narrow"].flat, 0, 2.5), ValueError, "read-only"),
    ],
)
def test_a_bad_change_raises_and_changes_nothing(change, error, message, program):
    with pytest.raises(error, match=message):
        change(program.buffers)
    assert [result.min() for result in program(ONES, 0)] == [1, 2]
    assert program.buffers["calls"] == 1


def test_assigning_only_some_buffers_raises(program):
    with pytest.raises(ValueError, match=r"lacks .*calls"):
        program.buffers = {"total": ONES}


@pytest.mark.parametrize(
    "write",
    [
        lambda buffers: operator.setitem(buffers["narrow"], ..., np.full(3, 1.5, "float32")),
        lambda buffers: operator.setitem(buffers["narrow"][:], slice(3), 1.5),
        lambda buffers: operator.setitem(buffers["narrow"], ..., np.int16(0x3FC0)),
        lambda buffers: buffers["narrow"].fill(1.5),
        lambda buffers: np.copyto(buffers["narrow"], src=1.5),
        lambda buffers: np.put(buffers["narrow"], [0, 1, 2], 1.5),
        lambda buffers: np.putmask(buffers["narrow"], [True] * 3, 1.5),
        lambda buffers: buffers.update(narrow=[1.5] * 3),
        lambda buffers: buffers.update(narrow=torch.full((3,), 1.5).bfloat16()),
    ],
)
def test_a_bfloat16_buffer_takes_floats_by_value(write, program):
    write(program.buffers)
    assert program(ONES, 0)[1].tolist() == [2.5] * 3
    assert torch.from_numpy(program.buffers["narrow"]).view(torch.bfloat16).tolist() == [2.5] * 3
    program.buffers["narrow"][...] = 0
    assert program(ONES, 0)[1].tolist() == [1] * 3


def test_floats_round_to_bfloat16_as_in_eager():
    low_bits = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32")
    values = (np.arange(1 << 16, dtype="uint32")[:, None] << 16 | low_bits).view("float32")
    actual = torch.from_numpy(encode_bfloat16(values)).view(torch.bfloat16)
    expected = torch.from_numpy(values).bfloat16()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_an_argument_must_not_overlap_a_buffer(program):
    with pytest.raises(ValueError, match="the buffer total is modified, so must not overlap x"):
        program(program.buffers["total"].T.reshape(2, 3), 0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_starts_from_the_current_buffers_and_has_its_own(clone, program):
    program(ONES, 0)
    for callee in (clone(program), program):
        assert [result.max() for result in callee(ONES, 0)] == [2, 3]
