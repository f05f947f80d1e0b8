"""A reader can follow the source: its imports point one way, and `fit` enters few files."""

import importlib
import inspect
import os
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import torch

from tests.commands import ROOT, forked, status_of

PACKAGE = str(ROOT / "src/orthores")
MAX_ENTERED_FILES = 65


def test_no_imports_form_a_cycle():
    """Those inside functions and those for the type checker count too."""
    graph = grimp.build_graph("orthores", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(imports) > 100
    TopologicalSorter(imports).prepare()  # raises with the cycle


def _list_what_fit_enters(folder):
    os.chdir(folder)
    for name in [name for name in sys.modules if name.partition(".")[0] == "orthores"]:
        del sys.modules[name]
    entered = set()

    def note(frame, event, _):
        code = frame.f_code
        if code.co_flags & inspect.CO_OPTIMIZED and code.co_filename.startswith(PACKAGE):
            entered.add(code.co_filename)

    def stop(*args, **options):
        Path("entered").write_text("\n".join(sorted(entered)))
        os._exit(0)

    torch.Tensor.backward = stop
    sys.settrace(note)
    importlib.import_module("orthores.cli").main(["fit", "--config=configs/quickstart.yaml"])


def test_fit_enters_few_files_before_its_first_backward_pass(tmp_path):
    assert status_of(forked(_list_what_fit_enters, tmp_path)) == 0
    entered = (tmp_path / "entered").read_text().splitlines()
    assert f"{PACKAGE}/training/task.py" in entered and len(entered) <= MAX_ENTERED_FILES
