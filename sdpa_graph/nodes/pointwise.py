"""The pointwise node."""

import math
from typing import Any, Self

from pydantic import model_validator

from sdpa_graph.nodes.node import Connections, Node, Options
from sdpa_graph.nodes.ports import Ports
from sdpa_graph.problems.layout import broadcast
from sdpa_graph.problems.ops import OPS

_ARITY = {name: op.arity for name, op in OPS.items()} | {"gen_index": 1}


class PointwiseOptions(Options):
    mode: str  # the name of the graph's method
    attributes: tuple[float | None, ...] = ()  # relu's slope and clips, or swish's beta
    axis: int | None = None

    @model_validator(mode="after")
    def _fits_the_mode(self) -> Self:
        if self.mode not in _ARITY:
            raise ValueError(f"{self.mode!r} is not a pointwise op")
        if len(self.attributes) > (OPS[self.mode].attribute_count if self.mode in OPS else 0):
            raise ValueError(f"{self.mode} does not take {len(self.attributes)} numbers")
        if (self.axis is None) == (self.mode == "gen_index"):
            raise ValueError("gen_index, and no other op, takes an axis")
        return self


class PointwiseNode(Node[PointwiseOptions]):
    tag, options_type = "POINTWISE", PointwiseOptions
    INPUTS, OUTPUTS = ("IN_0", "IN_1", "IN_2"), ("OUT_0",)

    def __init__(self, name: str, compute_data_type: Any, options: dict[str, Any], *ports: Connections) -> None:
        self.method = options.get("mode", "pointwise")
        super().__init__(name, compute_data_type, options, *ports)

    def resolve(self, ports: Ports) -> None:
        arity, axis = _ARITY[self.options.mode], self.options.axis
        if len(self.inputs) > arity:
            ports.fail(f"it has {len(self.inputs)} inputs, but takes {arity}")
        if any(value is not None and math.isnan(value) for value in self.options.attributes):
            ports.fail(f"one of its numbers, {list(self.options.attributes)}, is NaN")
        inputs = [ports.value(port) for port in self.INPUTS[:arity]]
        if (dim := broadcast(*(x.dim for x in inputs))) is None:
            shapes = " and ".join(str(list(x.dim)) for x in inputs)
            ports.fail(f"its inputs have dims {shapes}; on each axis they must be equal or 1")
        if axis is not None and not -len(dim) <= axis < len(dim):
            ports.fail(f"axis {axis} is not one of its input's {len(dim)}")
        ports.output("OUT_0", dim, next((x for x in inputs if x.dim == dim), None))
