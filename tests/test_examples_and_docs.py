"""Every example runs with --small, and every Python block of the README and the manual runs."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]


def run_python(folder, *arguments):
    folders = os.pathsep.join(map(str, (ROOT, ROOT / "tests" / "startup")))
    environment = os.environ | {"PYTHONPATH": folders, "MPLBACKEND": "agg"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode and not find_spec("tensorflow") and re.search("tensorflow|keras", done.stderr, re.I):
        pytest.skip("needs the train extra")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(example, tmp_path):
    assert run_python(tmp_path, example, "--small").strip()


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_python_blocks(page, tmp_path):
    text = page.read_text("utf-8")
    blocks = PYTHON_BLOCK.findall(text)
    assert len(blocks) == text.count("```python")
    # From -c, and not from a file, which the workers of a dask cluster would import and run again.
    run_python(tmp_path, "-c", "\n".join(blocks))
