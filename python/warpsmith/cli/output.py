"""Tables, JSON and progress bars for the commands."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import rich.box
import rich.table
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ..bench.report import Table

Item = TypeVar("Item")


def print_json(report: object) -> None:
    print(json.dumps(report, indent=1))


def print_table(table: Table) -> None:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(table.header):
        drawn.add_column(heading, justify="right" if index else "left", overflow="fold")
    for line in table.lines:
        drawn.add_row(*line)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table.title, style="bold")
    console.print(drawn)


def with_progress(items: Sequence[Item], label: Callable[[Item], str]) -> Iterator[Item]:
    """The bar redraws only between items: a thread that drew it would disturb the host's times."""
    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=len(items))
        for done, item in enumerate(items):
            progress.update(task, completed=done, description=label(item), refresh=True)
            yield item
