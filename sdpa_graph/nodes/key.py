"""A graph's key: a hash of all that was declared, but for names."""

import marshal
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from sdpa_graph.nodes.node import Context, Node, reached
from sdpa_graph.nodes.tensor import NO_UID, Tensor

_MARSHAL_VERSION = 2  # the last whose bytes depend on values alone, not on which objects are shared


def _signature(node: Node[Any], number: Mapping[Tensor, int]) -> tuple[Any, ...]:
    ports = node.inputs | node.outputs
    traces = [
        (role, number[trace.argument], number[trace.result], [_signature(inner, number) for inner in trace.nodes])
        for role, trace in node.traces.items()
    ]
    options = tuple(vars(node.options).values())
    return node.tag, int(node.compute), options, tuple(ports), tuple(map(number.get, ports.values())), traces


def graph_key(
    settings: tuple[Any, ...], context: Context, nodes: Sequence[Node[Any]], declared: Sequence[Tensor]
) -> int:
    number = reached(nodes)
    tensors = [
        (
            t._uid, t._dim, t._stride, int(t._dtype), t._virtual, t._by_value, t._alignment, int(t._reordering),
            t._ragged_offset and number.get(t._ragged_offset, -1), t._constant, t._compile_time,
        )
        for t in number
    ]  # fmt: skip
    # An unused tensor counts only by holding a UID that another tensor would otherwise be given.
    held = [t._uid for t in declared if t not in number and t._uid != NO_UID]
    if held and all(t._uid != NO_UID for t in number):
        held = []
    parts = settings, tuple(map(int, context)), [_signature(node, number) for node in nodes], tensors, sorted(held)
    return xxhash.xxh3_64_intdigest(marshal.dumps(parts, _MARSHAL_VERSION))
