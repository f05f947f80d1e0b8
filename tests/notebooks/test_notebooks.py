from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.studies.tiny import TINY

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
FLAGS = [*TINY, "--model.depth", "1", "--seeds", "0"]
IN_THE_KERNEL = f"""
import sys
sys.path.append({str(ROOT)!r})
import orthores.cli.sweep, tests.studies.tiny
orthores.cli.sweep.run_locally = tests.studies.tiny.fit_in_this_process
"""


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (parameters,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
    parameters.source += f"\nFLAGS = {FLAGS!r}"
    if path.stem != "your_own_policy":  # there, new processes must find the user's module
        parameters.source += IN_THE_KERNEL
    (tmp_path / "notebooks").mkdir()
    resources = {"metadata": {"path": str(tmp_path / "notebooks")}}
    NotebookClient(notebook, timeout=300, resources=resources).execute()

    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
    assert any("image/png" in data for data in shown)
    assert any("<table" in data.get("text/html", "") for data in shown)
    assert len(list(tmp_path.glob("runs/**/features.npy"))) == 2
