"""The files of figures and tables, and what the page needs of each."""

import base64
import gc
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Iterable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

# Imported before any fork, or each figure's process would import it again.
import matplotlib.backends.backend_pdf  # noqa: F401

from orthores.reports.style import Plot
from orthores.reports.table import FORMATS, Table
from orthores.storage.files import atomic_file, write_text

_DPI = 160
_PROCESSES = min(2 * (os.cpu_count() or 1), 8)  # so that one slow figure leaves no core idle


def save_all(items: Iterable[Plot | Table], out: Path) -> list[dict[str, Any]]:
    """Rendering takes most of a report's time, so figures render while the next are made."""
    entries, rendering = [], deque[tuple[Plot, BaseProcess]]()

    def finish_oldest() -> None:
        plot, process = rendering.popleft()
        process.join()
        if process.exitcode:
            save_plot(plot, out)  # which raises the error here

    for item in items:
        entry: dict[str, Any] = {"title": item.title, "caption": item.caption}
        if isinstance(item, Table):
            for extension, convert in FORMATS.items():
                write_text(out / f"{item.name}.{extension}", convert(item))
            entry |= {"table": item.narrowed, "files": [f"{item.name}.{e}" for e in FORMATS]}
        else:
            entry["files"] = [f"{item.name}.png", f"{item.name}.pdf"]
            entry["width"] = round(100 * item.figure.get_figwidth())
            if len(rendering) == _PROCESSES:
                finish_oldest()
            if sys.platform == "linux" and not multiprocessing.current_process().daemon:
                rendering.append((item, _start_saving(item, out)))
            else:
                save_plot(item, out)
        entries.append(entry)
    while rendering:
        finish_oldest()
    for entry in entries:
        if "table" not in entry:
            entry["image"] = base64.b64encode((out / entry["files"][0]).read_bytes()).decode()
    return entries


def save_plot(plot: Plot, out: Path) -> None:
    if layout := plot.figure.get_layout_engine():  # solved once for both files, as it is slow
        layout.execute(plot.figure)
        plot.figure.set_layout_engine(None)
    with atomic_file(out / f"{plot.name}.png") as file:
        plot.figure.savefig(file, format="png", dpi=_DPI)
    with atomic_file(out / f"{plot.name}.pdf") as file:
        plot.figure.savefig(file, format="pdf", metadata={"CreationDate": None})


def _start_saving(plot: Plot, out: Path) -> BaseProcess:
    """In a fork, since a figure's formatters do not pickle."""

    def save() -> None:
        gc.disable()  # the process ends with its figure
        try:
            save_plot(plot, out)
        except (Exception, KeyboardInterrupt):
            sys.exit(1)

    process = multiprocessing.get_context("fork").Process(target=save)
    process.start()
    return process
