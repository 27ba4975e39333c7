"""Print text, tables and progress."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table as RichTable

from impls.bench.reports.formatting import Table


def _make_console(stderr: bool = False) -> Console:
    # Markup is off because names come from users. A pipe gets a width that avoids wrapping.
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else 240
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_paragraph(text: str) -> None:
    print(text, end="\n\n")


def print_table(table: Table) -> None:
    rich_table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(table.headings):
        is_text = index in table.text_columns
        rich_table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        rich_table.add_row(*row)
    console = _make_console()
    console.print(table.title, style="bold")
    if table.rows:
        console.print(rich_table)
    for note in table.notes:
        console.print(note)
    if table.notes:
        console.print()


@contextmanager
def show_progress(description: str, step_count: int) -> Iterator[Callable[[], None]]:
    """Provide a function to call after each step. A refresh thread would disturb the timing."""
    console = _make_console(stderr=True)
    if not console.is_terminal:
        console.print(f"{description} ...")
        yield lambda: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        console.show_cursor()  # SIGINT ends the process before rich could restore the cursor
        task = bar.add_task(description, total=step_count)
        bar.refresh()
        yield lambda: bar.update(task, advance=1, refresh=True)
