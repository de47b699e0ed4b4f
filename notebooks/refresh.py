"""Run notebooks and keep their output, light enough to read on a code host.

python notebooks/refresh.py NOTEBOOK...
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def refresh(path: Path) -> None:
    notebook, started = nbformat.read(path, 4), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        NotebookClient(notebook, store_widget_state=False, record_timing=False).execute(cwd=scratch)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        # Progress and warnings name the machine's own paths.
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    notebook.metadata.pop("language_info", None)
    nbformat.write(notebook, path)
    print(f"{path}: {time.monotonic() - started:.0f} s, {path.stat().st_size // 1024} KiB", flush=True)


if __name__ == "__main__":
    os.environ |= {"LUMOS_MI_QUIET": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    for name in sys.argv[1:]:
        refresh(Path(name))
