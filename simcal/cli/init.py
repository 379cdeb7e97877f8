"""simcal init"""

from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

_SCENARIO, _DATA = "scenario.toml", ("example_quotes.csv", "example_portfolio.csv")


def init(
    scenario: Annotated[Path, typer.Argument(help="The scenario file to write.")] = Path(_SCENARIO),
) -> None:
    """Write a commented scenario, with generated quotes and trades."""
    from simcal.errors import InputError
    from simcal.files import user_path, whole_files

    if (scenario := user_path(scenario)).exists():
        raise InputError(f"{scenario} exists already, and is left as it is: choose another name")
    templates = {scenario.with_name(name): name for name in _DATA} | {scenario: _SCENARIO}
    new = [target for target in templates if not target.exists()]
    with whole_files() as draft_of:
        for target in new:
            draft_of(target).write_bytes(
                (resources.files("simcal.cli") / "templates" / templates[target]).read_bytes()
            )
    for target in templates:
        print(f"Wrote {target}" if target in new else f"Kept {target}, which was there already")
    print(f"Next: simcal compare {scenario}, or simcal run {scenario} --out run.zarr")
