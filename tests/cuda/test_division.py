"""Dividing chains of row ops among blocks."""

from math import prod

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from magnitude_plugins.backends.cuda.division import divide
from magnitude_plugins.backends.gpu import RowOp, RowOperand, slices_of


@given(st.data())
def test_a_slice_of_a_view_reads_only_its_own_part(data):
    """The views are numpy's own: slices, transpositions and broadcasts of a row."""
    stored = data.draw(st.lists(st.integers(1, 6), min_size=2, max_size=3))
    view = np.arange(width := prod(stored)).reshape(stored)
    view = view[tuple(slice(data.draw(st.integers(0, min(size - 1, 1))), None) for size in stored)]
    view = view.transpose(data.draw(st.permutations(range(len(stored)))))
    view = np.broadcast_to(view[..., None], (*view.shape, data.draw(st.integers(1, 3))))
    strides = tuple(stride // view.itemsize for stride in view.strides)
    slices = slices_of(width, view.shape, strides, int(view.flat[0]))
    parts = view.reshape(slices, -1) // (width // slices)
    assert (parts == np.arange(slices)[:, None]).all()


def test_the_heads_of_a_row_are_slices():
    assert slices_of(64 * 65, (64, 64), (65, 1)) == slices_of(64 * 65, (64,), (65,), 64) == 64


def test_a_small_op_is_repeated_so_that_a_wide_one_can_be_divided():
    ranking = RowOp(inputs=[RowOperand("scores", 32)], output="chosen", width=4)
    spread = RowOperand("chosen", 4, aligned=False)
    wide = RowOp(inputs=[spread], output="places", width=8192, segments=8192)
    for rows, narrowest, parts in (1, 128, 64), (2048, 2048, 4):
        division = divide([ranking, wide], rows, narrowest)
        assert (division.parts, set(division.whole)) == (parts, {ranking})


def test_a_prompt_hardly_repeats_a_wide_op():
    norm = RowOp(inputs=[RowOperand("x", 8192)], output="normed", width=8192)
    scaled = RowOp(inputs=[RowOperand("normed", 8192)], output="y", width=8192, segments=8192)
    assert divide([norm, scaled], 1, 128).parts > 1
    assert divide([norm, scaled], 2048, 2048).parts <= 2
