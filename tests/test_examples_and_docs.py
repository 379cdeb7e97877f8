"""Every example and benchmark runs at a small size, and so does the code of the manual."""

import multiprocessing
import re
import runpy
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import guides
import programs
import pytest
from benchmark_inputs import OUTSIDE_DATA
from programs import ROOT

PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The commands of the daily batch run in an example. ORE's page has Python that must also run without ORE.
FOLLOWED = sorted(guides.GUIDES.keys() - {"daily-batch.md"})
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8") and (page.name not in FOLLOWED or page.name == "ore.md")
]
BENCHMARKS = ROOT / "examples" / "benchmarks"
TABLES = runpy.run_path(str(BENCHMARKS / "remake_tables.py"))
# These are only loaded, which finds a name that has moved. The rest are run.
ONLY_LOADED = {
    "parts of others": "ore_peer ore_peer_trades portfolio_book printing remake_tables speed_peers",
    "run by tests of their own": "portfolio_calibrators portfolio_nested runs_kills runs_scaling",
}
SMALLER_STILL = {
    "accuracy.py": "--scale 0.0002",
    "portfolio_errors.py": "--only exposure --seeds 2 --paths 64",
    "portfolio_sensitivities.py": "--check --small",
}
EXTRAS = {"tensorflow": "tensorflow|keras", "ORE": r"\bORE\b"}


@pytest.fixture(scope="module")
def python():
    """Calls a function of `programs` in the process that these tests share."""

    def call(*arguments):
        try:
            return process.submit(*arguments).result()
        except Exception as error:
            for module, words in EXTRAS.items():
                if not find_spec(module) and re.search(words, str(error), re.I):
                    pytest.skip(f"needs {module}")
            raise

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), programs.start) as process:
        yield call


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(python, example, tmp_path):
    assert python(programs.run_roughly, tmp_path, example, "--small").strip()


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_python_blocks(python, page, tmp_path):
    text = page.read_text("utf-8")
    blocks = PYTHON_BLOCK.findall(text)
    assert len(blocks) == text.count("```python")
    python(programs.run_source_roughly, tmp_path, "\n".join(blocks))


@pytest.mark.slow
@pytest.mark.parametrize("page", FOLLOWED)
def test_a_guide_can_be_followed_in_one_folder(python, page, tmp_path):
    python(guides.follow, tmp_path, page)


def test_each_guide_with_commands_or_files_is_followed():
    menu = (ROOT / "docs/site/mkdocs.yml").read_text("utf-8").split("- Tutorials:")[1].split("- Methods:")[0]
    for name in re.findall(r"[\w-]+\.md", menu):
        languages = {language for language, _ in guides.Page(name).blocks}
        assert name in guides.GUIDES or languages <= {"python"}, f"{name} needs a function in guides.py"


def test_the_daily_batchs_commands_are_those_of_its_example():
    ((_, commands),) = guides.Page("daily-batch.md").blocks
    example = (ROOT / "examples/desk_days.py").read_text("utf-8")
    for line in filter(None, commands.splitlines()):
        assert line.replace("simcal ", 'simcal("', 1) in example


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(BENCHMARKS.glob("*.py")), ids=lambda path: path.name)
def test_benchmark(python, script, tmp_path):
    if script.stem in " ".join(ONLY_LOADED.values()).split():
        python(programs.run_source, BENCHMARKS, f"import {script.stem}")
        return
    options = SMALLER_STILL.get(script.name, "").split() or TABLES["small_options"](script.name)
    if script.stem in OUTSIDE_DATA:
        options = OUTSIDE_DATA[script.stem](tmp_path)
    assert re.search(r"\d", python(programs.run_roughly, tmp_path, script, *options))


def test_each_table_has_a_name_of_its_own_and_a_script():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    tables = {each["name"]: each["command"].split()[0] for each in TABLES["TABLE"].finditer(text)}
    assert len(tables) == text.count("<!-- table ") == text.count("<!-- end -->") > 0
    assert all((BENCHMARKS / script).exists() for script in tables.values())


def test_tables_are_remade_one_by_one_and_a_failure_keeps_the_old_one(tmp_path):
    def remake(*options):
        return programs.run_file(tmp_path, BENCHMARKS / "remake_tables.py", "--docs", tmp_path, *options)

    page, scripts = tmp_path / "page.md", {"a": r"print('| \\1 |')", "bad": "exit(1)", "c": "print(' 3')"}
    for name, code in scripts.items():
        (tmp_path / f"{name}.py").write_text(code)
    table = "Above {0}\n<!-- table {0}: {1}/{0}.py -->\nold\n<!-- end -->\n"
    page.write_text(old := "".join(table.format(name, tmp_path) for name in scripts))
    remake("--only", "a", "--small")
    assert page.read_text() == old
    with pytest.raises(RuntimeError, match=r"keep their old figures: bad$"):
        remake("--only", "page")
    first, second, third = page.read_text().split("Above ")[1:]
    assert f"-->\n\n| \\1 |\n\n*`{tmp_path}/a.py`: simcal " in first
    assert "Above " + second == table.format("bad", tmp_path)
    assert "```text\n 3\n```" in third
    remake("--only", "bad", "--output", tmp_path / "bad.py")
    assert "old" not in page.read_text().replace(str(tmp_path), "")
