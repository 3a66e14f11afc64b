"""Says which config each problem gets, and why not the others."""

from dataclasses import dataclass
from typing import Literal

from sdpa_graph.engines.registry import Choice, excluded_engines
from sdpa_graph.planning import tuning
from sdpa_graph.planning.plan import NAME_SEPARATOR, Plan, describe_target
from sdpa_graph.planning.shortlist import Shortlist


@dataclass(frozen=True, slots=True)
class Verdict:
    step: int  # which of the graph's fused operations it is about, in the order that they run
    name: str  # of a config, or of a family of kernels or an engine that is refused as a whole
    status: Literal["chosen", "ranked", "refused"]
    reason: str
    estimate_us: float | None = None
    workspace_bytes: int | None = None
    shared_bytes: int | None = None  # the most that one block of its kernels uses


@dataclass(frozen=True, slots=True)
class Explanation:
    target: str
    plan: str | None  # the chosen plan's name, or None if no plan fits
    verdicts: tuple[Verdict, ...]

    def __str__(self) -> str:
        lines = [f"{self.target}: {self.plan or 'no plan fits'}"]
        several = any(verdict.step for verdict in self.verdicts)
        for verdict in self.verdicts:
            step = f"step {verdict.step}  " if several else ""
            lines.append(f"  {step}{verdict.status:<8}{verdict.name}: {verdict.reason}")
        return "\n".join(lines)


def _why_chosen(shortlist: Shortlist, n: int, choice: Choice, first: Choice) -> str:
    name, request = choice.config.name, shortlist.request
    if name in request.filters.configs:
        return "select_config() names it"
    if choice.config != first.config:
        return "build_plan_at_index() chose it"
    if name == tuning.recall(shortlist.lowered.problems[n], shortlist.target):
        return "autotuning measured it fastest"
    if name in request.preferred:
        return "it was chosen when the plan was tuned or serialized"
    engine = "the fallback engine" if request.fallback_first else "the first engine that runs the problem"
    return f"it is modelled fastest in {engine}, at {choice.estimate_us:.1f} µs"


def _why_lower(choice: Choice, chosen: Choice) -> str:
    if choice.engine != chosen.engine:
        return f"{chosen.engine} goes before {choice.engine}; modelled at {choice.estimate_us:.1f} µs"
    return f"it is modelled at {choice.estimate_us:.1f} µs, against {chosen.estimate_us:.1f}"


def explain(shortlist: Shortlist, in_use: Plan | None) -> Explanation:
    verdicts, names = [], []
    for n in range(len(shortlist.lowered.problems)):
        refusals = excluded_engines()
        steps = list(shortlist.steps(n, refusals))
        for choice, program in steps:
            chosen = in_use.choices[n] if in_use else steps[0].choice
            shared = max((launch.kernel.shared_bytes for launch in program.launches), default=0)
            costs = choice.estimate_us, program.workspace_bytes, shared
            if choice.config == chosen.config:
                names.append(choice.config.name)
                verdicts.append(
                    Verdict(n, names[-1], "chosen", _why_chosen(shortlist, n, choice, steps[0].choice), *costs)
                )
            else:
                verdicts.append(Verdict(n, choice.config.name, "ranked", _why_lower(choice, chosen), *costs))
        verdicts += (Verdict(n, name, "refused", reason) for name, reason in dict.fromkeys(refusals))
    plan = NAME_SEPARATOR.join(names) if len(names) == len(shortlist.lowered.problems) else None
    return Explanation(describe_target(shortlist.target), plan, tuple(verdicts))
