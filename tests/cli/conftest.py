import sys
from pathlib import Path

import pytest
from programs import SPARED, nothing
from small_scenario import SCENARIO

from simcal.cli.main import main


@pytest.fixture
def simcal(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder. Gives its output, its `notes` or, if it `fails`, its message."""
    monkeypatch.chdir(tmp_path)
    Path("small.toml").write_text(SCENARIO)
    for name in SPARED:
        monkeypatch.setattr(name, nothing)

    def command(*arguments, fails=False, notes=False):
        monkeypatch.setattr(sys, "argv", ["simcal", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        assert bool(ending.value.code) == fails, ending.value.code
        return ending.value.code if fails else capsys.readouterr()[notes]

    return command
