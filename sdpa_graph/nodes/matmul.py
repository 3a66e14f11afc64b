"""The matmul node."""

from sdpa_graph.nodes.node import Node, Options
from sdpa_graph.nodes.ports import Ports
from sdpa_graph.problems.dtypes import FP8, SIXTEEN_BIT, DataType
from sdpa_graph.problems.layout import broadcast

# Both 16-bit types hold every value of these.
_NARROW = FP8 | {DataType.INT8, DataType.UINT8, DataType.BOOLEAN}


def factor_type(a: DataType, b: DataType) -> DataType:
    """The narrowest of HALF, BFLOAT16 and FLOAT in which both factors are multiplied without loss."""
    wide = {a, b} - _NARROW or {DataType.HALF}
    return wide.pop() if len(wide) == 1 and wide <= SIXTEEN_BIT else DataType.FLOAT


class MatmulOptions(Options):
    padding: float = 0.0  # cuDNN fills with it only under per-batch size overrides, which Python cannot set


class MatmulNode(Node[MatmulOptions]):
    tag, method, options_type = "MATMUL", "matmul", MatmulOptions
    INPUTS, OUTPUTS = ("A", "B"), ("C",)

    def resolve(self, ports: Ports) -> None:
        a, b = ports.input("A"), ports.input("B")
        if DataType.DOUBLE in (a.dtype, b.dtype):
            ports.unsupported("a factor is DOUBLE, but products are summed in fp32; cast it with identity()")
        shapes = f"{ports.label('A')} has dims {list(a.dim)} and {ports.label('B')} has {list(b.dim)}"
        if min(len(a.dim), len(b.dim)) < 2 or a.dim[-1] != b.dim[-2]:
            ports.fail(f"{shapes}, but they must be (..., M, K) and (..., K, N)")
        if (batch := broadcast(a.dim[:-2], b.dim[:-2])) is None:
            ports.fail(f"{shapes}; on each batch axis they must be equal or 1")
        ports.output("C", (*batch, a.dim[-2], b.dim[-1]))
