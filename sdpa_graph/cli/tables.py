"""Tables for a terminal, a pipe or a Markdown page."""

from typing import NamedTuple

import rich.box
import rich.console
import rich.table


class Table(NamedTuple):
    titles: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # the rest hold numbers


def print_table(table: Table) -> None:
    shown = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for index, title in enumerate(table.titles):
        shown.add_column(title, justify="left" if index < table.text_columns else "right", overflow="fold")
    for row in table.rows:
        shown.add_row(*row)
    console = rich.console.Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a row stays on one line, for grep
    console.print(shown)


def as_markdown(table: Table) -> str:
    rule = ["---" if index < table.text_columns else "--:" for index in range(len(table.titles))]
    return "".join(f"| {' | '.join(row)} |\n" for row in (table.titles, rule, *table.rows))
