"""Describes batches of matrices to the copy engine. A factor that it cannot read is first copied to the workspace."""

import math
from dataclasses import replace
from typing import Annotated

from sdpa_graph.backends.device import Target
from sdpa_graph.backends.launch import WORKSPACE, AddressPatch, Launch, TensorMap
from sdpa_graph.engines.arena import Arena, round_up
from sdpa_graph.engines.hopper.maps import strides_fit
from sdpa_graph.engines.hopper.shared import PANEL_BYTES
from sdpa_graph.engines.params import I32, Count, Map, MappedTensor, Struct
from sdpa_graph.engines.portable.pointwise import PointwiseConfig, PointwiseFamily
from sdpa_graph.engines.tensor_args import CHUNK_BYTES, live_strides
from sdpa_graph.limits import MAX_RANK
from sdpa_graph.problems.expression import Expression, Load
from sdpa_graph.problems.layout import dense_strides
from sdpa_graph.problems.matmul import Pointwise
from sdpa_graph.problems.operand import Operand


class MatricesArg(Struct):
    map: Map  # its axes are (column, row, matrix)
    batch_step: Annotated[tuple[I32, ...], Count(MAX_RANK - 2)]  # how far each batch axis moves along the third


def is_flipped(x: Operand) -> bool:
    """Whether its columns, not its rows, are the contiguous lines."""
    *_, down, along = live_strides(x)
    return along != 1 and (down == 1 or x.dim[-2] == 1 < x.dim[-1])


def by_lines(x: Operand) -> Operand:
    """The same elements, transposed if that makes the rows contiguous."""
    if not is_flipped(x):
        return x
    return replace(x, dim=(*x.dim[:-2], *x.dim[:-3:-1]), stride=(*x.stride[:-2], *x.stride[:-3:-1]))


def _batch_axis(x: Operand) -> tuple[int, int, tuple[int, ...]]:
    """One axis that reaches every matrix: its size, its stride in elements, and each batch axis's step along it."""
    strides = live_strides(x)[:-2]
    unit = math.gcd(*strides)
    steps = tuple(stride // max(unit, 1) for stride in strides)
    return 1 + sum((n - 1) * step for n, step in zip(x.dim, steps, strict=False)), unit, steps


def can_map(x: Operand) -> bool:
    """For its rows as they lie. They may have any length."""
    *outer, inner = live_strides(x)
    aligned = x.alignment % CHUNK_BYTES == 0 and not any(step * x.itemsize % CHUNK_BYTES for step in outer)
    return aligned and (inner == 1 or x.dim[-1] == 1) and strides_fit(x) and _batch_axis(x)[0] < 1 << 31


def readable(x: Operand) -> Operand:
    """A factor by its lines, or if the copy engine cannot read those, their copy in the workspace."""
    if can_map(x := by_lines(x)):
        return x
    *outer, length = x.dim
    unit = (PANEL_BYTES if length * x.itemsize > PANEL_BYTES else CHUNK_BYTES) // x.itemsize
    return Operand(WORKSPACE, x.dtype, x.dim, dense_strides((*outer, round_up(length, unit))))


def mapped_factor(
    x: Operand, lines: int, workspace: Arena, target: Target, fetch: int
) -> tuple[MatricesArg, list[Launch]]:
    """With the launches that must come first."""
    if (copy := readable(x)).uid != WORKSPACE:
        return mapped_matrices(copy, lines, 0, fetch), []
    offset = workspace.take(str(workspace.size), round_up(copy.span * copy.itemsize, PANEL_BYTES), PANEL_BYTES)
    copying = Pointwise(Expression((Load(by_lines(x)),)), copy)
    (launch,) = PointwiseFamily().program(copying, PointwiseConfig(8), target).launches
    patches = tuple(
        AddressPatch(patch.position, WORKSPACE, offset, PANEL_BYTES) if patch.uid == WORKSPACE else patch
        for patch in launch.arguments.patches
    )
    return mapped_matrices(copy, lines, offset), [replace(launch, arguments=replace(launch.arguments, patches=patches))]


def mapped_matrices(x: Operand, lines: int, offset: int = 0, fetch: int = 0) -> MatricesArg:
    """Boxes of `lines` rows of one panel."""
    matrices, unit, steps = _batch_axis(x)
    strides = (live_strides(x)[-2] * x.itemsize, unit * x.itemsize, 0, 0)
    box = (PANEL_BYTES // x.itemsize, lines, 1, 1, 1)
    layout = TensorMap(x.itemsize, (x.dim[-1], x.dim[-2], matrices, 1, 1), strides, box, l2_fetch_bytes=fetch or 128)
    return MatricesArg(map=MappedTensor(x.uid, layout, offset), batch_step=steps)
