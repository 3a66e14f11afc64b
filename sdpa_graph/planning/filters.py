"""What a caller rules in or out before a plan is chosen."""

from dataclasses import dataclass

from sdpa_graph.engines.family import Program
from sdpa_graph.engines.registry import Choice
from sdpa_graph.enums import behavior_note, numerical_note
from sdpa_graph.planning.plan import behavior_notes, numerical_notes


@dataclass(frozen=True, slots=True)
class Filters:
    required_numerical: tuple[numerical_note, ...] = ()
    barred_numerical: tuple[numerical_note, ...] = ()
    required_behavior: tuple[behavior_note, ...] = ()
    barred_behavior: tuple[behavior_note, ...] = ()
    barred_names: tuple[str, ...] = ()  # of engines, families or configs
    workspace_limit: int | None = None
    configs: tuple[str, ...] = ()  # a problem that one of these fits gets that one alone

    def why_not_name(self, choice: Choice) -> str | None:
        if self.barred_names and {choice.engine, choice.config.family, choice.config.name} & set(self.barred_names):
            return "deselect_engines() rules it out"
        return None

    def why_not_notes(self, program: Program, multiplies: bool) -> str | None:
        """`multiplies` is False for a pointwise step beside others, which is not asked to use tensor cores."""
        numerical = numerical_notes(program)
        excused = set() if multiplies else {numerical_note.TENSOR_CORE}
        behavior = behavior_notes(program)
        if lacking := [
            *(set(self.required_numerical) - numerical - excused),
            *(set(self.required_behavior) - behavior),
        ]:
            return f"it lacks the selected note {lacking[0].name}"
        if barred := [*(numerical & set(self.barred_numerical)), *(behavior & set(self.barred_behavior))]:
            return f"it has the deselected note {barred[0].name}"
        return None


NO_FILTERS = Filters()
