"""What the commands' `--plot` options share."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import CannotRun, needs_extra, printable


def check(path: Path, extra: str) -> None:
    """Finds what would stop the drawing, before the long work."""
    with needs_extra(extra):
        from matplotlib.backend_bases import FigureCanvasBase
    if (path.suffix[1:].lower() or "png") not in FigureCanvasBase.get_supported_filetypes():
        raise CannotRun(f"cannot draw a {path.suffix} file; use .png, .svg or .pdf")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise CannotRun(f"cannot write {path}")


@contextmanager
def axes(path: Path, caption: Sequence[str] = ()) -> Iterator[Any]:
    from matplotlib.figure import Figure

    lines = [line for text in caption for line in textwrap.wrap(printable(text), 130)]
    figure = Figure(figsize=(9, 4 + 0.15 * len(lines)), layout="constrained")
    if lines:
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", fontsize="small", parse_math=False)
    yield figure.subplots()
    figure.legend(loc="outside upper center", ncols=3)
    with path.open("wb") as file:  # given a name without a suffix, matplotlib would add one
        figure.savefig(file, format=path.suffix[1:] or "png")
