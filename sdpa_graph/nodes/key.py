"""A graph's key: a hash of all that was declared, but for names."""

import marshal
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from sdpa_graph.nodes.node import Context, Node, reached
from sdpa_graph.nodes.tensor import NO_UID, Tensor

_MARSHAL_VERSION = 2  # the last whose bytes depend on values alone, not on which objects are shared


def _signature(node: Node[Any], number: Mapping[Tensor, int]) -> list[Any]:
    parts = [node.tag, int(node.compute), *vars(node.options).values(), *node.inputs, *node.outputs]
    for ports in (node.inputs, node.outputs):
        parts += map(number.__getitem__, ports.values())
    for role, trace in node.traces.items():
        parts += role, number[trace.argument], number[trace.result], [_signature(x, number) for x in trace.nodes]
    return parts


def graph_key(
    settings: tuple[Any, ...], context: Context, nodes: Sequence[Node[Any]], declared: Sequence[Tensor]
) -> int:
    number = reached(nodes)
    parts = [settings, *map(int, context)]
    for node in nodes:
        parts.append(_signature(node, number))
    for t in number:
        parts += (
            t._uid, t._dim, t._stride, int(t._dtype), t._virtual, t._by_value, t._alignment, int(t._reordering),
            t._ragged_offset and number[t._ragged_offset], t._constant, t._compile_time,
        )  # fmt: skip
    # An unused tensor counts only by holding a UID that another tensor would otherwise be given.
    if (unused := set(declared).difference(number)) and any(t._uid == NO_UID for t in number):
        parts += [(uid,) for uid in sorted(t._uid for t in unused) if uid != NO_UID]
    return xxhash.xxh3_64_intdigest(marshal.dumps(parts, _MARSHAL_VERSION))
