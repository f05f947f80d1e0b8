from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.studies.tiny import TINY

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
TINY_TEXT = ["--model.width=16", "--data.val_tokens=64", "--trainer.max_steps=4"]
IN_THE_KERNEL = f"""
import sys
sys.path.append({str(ROOT)!r})
import orthores.cli.sweep, tests.studies.tiny
orthores.cli.sweep.run_locally = tests.studies.tiny.fit_in_this_process
"""


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_stored_with_the_outputs_of_one_whole_run(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [out for cell in cells for out in cell.outputs]
    assert any("image/png" in out.get("data", {}) for out in outputs)
    assert not any(out.output_type == "error" for out in outputs)
    assert "site-packages" not in path.read_text(encoding="utf-8")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    flags = [
        *(TINY_TEXT if path.stem == "language_model" else TINY),
        "--model.depth=1",
        "--seeds=0",
    ]
    (parameters,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
    parameters.source += f"\nFLAGS = {flags!r}"
    if path.stem != "your_own_policy":  # there, new processes must find the user's module
        parameters.source += IN_THE_KERNEL
    (tmp_path / "notebooks").mkdir()
    resources = {"metadata": {"path": str(tmp_path / "notebooks")}}
    NotebookClient(notebook, timeout=300, resources=resources).execute()

    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
    assert any("image/png" in data for data in shown)
    assert any("<table" in data.get("text/html", "") for data in shown)
    assert len(list(tmp_path.glob("runs/**/best.ckpt"))) == 2
