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

    if scenario.exists():
        raise InputError(f"{scenario} exists already, and is left as it is: choose another name")
    scenario.parent.mkdir(parents=True, exist_ok=True)
    for target, name in ((scenario, _SCENARIO), *((scenario.with_name(name), name) for name in _DATA)):
        if target.exists():
            print(f"Kept {target}, which was there already")
        else:
            with open(target, "xb") as file:
                file.write((resources.files("simcal.cli") / "templates" / name).read_bytes())
            print(f"Wrote {target}")
    print(f"Next: simcal compare {scenario}, or simcal run {scenario} --out run.zarr")
