"""Run the notebooks that are named, and store their outputs in them."""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

# tqdm's advice to install widgets would store this machine's paths.
os.environ["PYTHONWARNINGS"] = "ignore:IProgress not found"

for path in map(Path, sys.argv[1:]):
    notebook = nbformat.read(path, as_version=4)
    folder = {"metadata": {"path": str(path.parent)}}
    NotebookClient(notebook, resources=folder, record_timing=False, coalesce_streams=True).execute()
    nbformat.write(notebook, path)
