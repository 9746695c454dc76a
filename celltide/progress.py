"""The progress of long commands, on a terminal's standard error.

A command opens the display with `show_progress`. Code at any depth, in any thread, adds a bar to it with
`track_progress` or `count_progress`, which do nothing while no display is open, as in a worker or on a pipe.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_display: Progress | None = None


@contextmanager
def show_progress(title: str) -> Iterator[None]:
    """Show `title`, the elapsed time and every active bar until the block exits, if stderr is a terminal."""
    global _display
    if _display is not None or not sys.stderr.isatty():
        yield
        return
    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[count_text]}"),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    with display:
        display.add_task(title, total=None, count_text="")
        _display = display
        try:
            yield
        finally:
            _display = None


@contextmanager
def count_progress(description: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Show the bar `description` for `total` of `unit`, such as "bytes". A `total` of None is unknown.

    Yield a function that takes the amount done so far.
    """
    if (display := _display) is None or total == 0:
        yield lambda _: None
        return

    def format_count(done_count: int) -> str:
        return f"{done_count:,} of {total:,} {unit}" if total else f"{done_count:,} {unit}"

    task_id = display.add_task(f"  {description}", total=total, count_text=format_count(0))
    try:
        yield lambda done: display.update(task_id, completed=done, count_text=format_count(done))
    finally:
        display.remove_task(task_id)


def track_progress[T](
    items: Iterable[T], description: str, unit: str, total: int | None = None
) -> Iterator[T]:
    """Yield `items`, and count each as one `unit` of the bar `description` once the next is requested.

    `total` defaults to the length of `items`, if it has one. A single item gets no bar.
    """
    total = len(items) if total is None and isinstance(items, Sized) else total
    with count_progress(description, 0 if total == 1 else total, unit) as set_done_count:
        for done_count, item in enumerate(items, 1):
            yield item
            set_done_count(done_count)
