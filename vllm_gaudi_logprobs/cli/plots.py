"""What the commands' `--plot` options share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import CannotRun, needs_extra


def check(path: Path, extra: str) -> None:
    """Finds what would stop the drawing, before the long work."""
    with needs_extra(extra):
        from matplotlib.backend_bases import FigureCanvasBase
    if (path.suffix[1:].lower() or "png") not in FigureCanvasBase.get_supported_filetypes():
        raise CannotRun(f"cannot draw a {path.suffix} file; use .png, .svg or .pdf")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise CannotRun(f"cannot write {path}")


@contextmanager
def axes(path: Path) -> Iterator[Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    yield figure.subplots()
    figure.legend(loc="outside upper center", ncols=3)
    with path.open("wb") as file:  # given a name without a suffix, matplotlib would add one
        figure.savefig(file, format=path.suffix[1:] or "png")
