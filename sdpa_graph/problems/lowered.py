"""A whole graph as the planner sees it."""

from collections.abc import Mapping
from dataclasses import dataclass

from sdpa_graph.problems import Problem
from sdpa_graph.problems.operand import Operand


@dataclass(frozen=True, slots=True)
class Lowered:
    problems: tuple[Problem, ...]  # in the order that they run
    inputs: tuple[Operand, ...]  # these and the outputs come from the caller's pack
    outputs: tuple[Operand, ...]
    virtuals: tuple[Operand, ...]  # these live in the workspace
    constants: tuple[tuple[Operand, float | int], ...]  # passed by value, by the plan itself
    labels: Mapping[int, str]  # by UID, for errors
