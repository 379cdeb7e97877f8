"""The manual and the schema agree on the keys of the scenario file."""

import re
import tomllib
from pathlib import Path
from typing import get_args

import pytest

from simcal.formats.scenario.schema import ScenarioSection, Section

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "scenario-file.md").read_text("utf-8")
PARTS = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", PAGE, re.MULTILINE))


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
        for field in annotation.model_fields.values():
            yield from sections_in(field.annotation)
    for inner in get_args(annotation):
        yield from sections_in(inner)


def table_of(key):
    return next(sections_in(ScenarioSection.model_fields[key].annotation))


def test_each_key_is_described():
    real_world = (DOCS / "history.md").read_text("utf-8").split("## In a scenario file")[1].split("\n## ")[0]
    code = " ".join(re.findall(r"```[^`]*```|`[^`]+`", PAGE + real_world))
    keys = {key for section in sections_in(ScenarioSection) for key in section.model_fields}
    assert {"paths", "anchor", "counterparty"} <= keys
    assert keys - set(re.findall(r"\w+", code)) == set()


@pytest.mark.parametrize("key", [None, "quotes", "market", "calibrator", "portfolio"])
def test_each_listed_key_exists_and_has_its_default(key):
    fields = (table_of(key) if key else ScenarioSection).model_fields
    part = PARTS[f"`[{key}]`" if key else "Top level"]
    rows = re.findall(r"^\| (`[^|]*) \|([^|]*)\|", part, re.MULTILINE)
    assert rows
    for names, default in rows:
        for name in re.findall(r"`(\w+)", names):
            field = fields[name]
            # Where the schema's default is None, the reader of that key chooses one.
            if "| Default |" in part and not field.is_required() and field.default not in (None, {}, []):
                assert tomllib.loads(f"value = {default.strip(' `')}")["value"] == field.default, name
