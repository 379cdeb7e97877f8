"""Nothing that a store holds is lost by replacing it, or misread after damage."""

import errno
import multiprocessing
import os
import pickle
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest
import xarray as xr
import zarr
from stand_ins import HESTON, fill_the_disk

import simcal as sc


def simulate(store, **options):
    settings = {"times": [0.5, 1], "paths": 32, "chunk_size": 16, "keep": ["spot", "variance"]}
    return sc.simulate(HESTON, **settings | options, store=store)


def replace(store):
    return simulate(store, seed=2, keep=["spot", "forward"], overwrite=True)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != "lock")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {"old": simulate(folder / "old").compute(), "new": replace(folder / "new").compute(), "in": folder}


@pytest.fixture
def store(runs, tmp_path):
    return shutil.copytree(runs["in"] / "old", tmp_path / "run.zarr")


def test_an_interrupted_overwrite_keeps_the_earlier_run_and_resumes(runs, store, monkeypatch):
    with monkeypatch.context() as patch:
        fill_the_disk(patch, 5)
        with pytest.raises(sc.InputError, match="No space"):
            replace(store)
    xr.testing.assert_identical(sc.open_run(store), runs["old"])
    done = (store / "replacement.part/spot/c/0/0").stat()
    replace(store)
    assert (store / "spot/c/0/0").stat().st_mtime_ns == done.st_mtime_ns
    assert contents(store) == contents(runs["in"] / "new")


@pytest.mark.slow
def test_one_run_is_whole_wherever_the_exchange_is_interrupted(runs, store, monkeypatch):
    """Each attempt gets one step further than the last."""

    def limited(step):
        def call(path, *more, **options):
            if Path(path).is_relative_to(store) and ".simcal-" not in str(path) and not next(steps, False):
                raise KeyboardInterrupt
            return step(path, *more, **options)

        return call

    seen = []
    while not seen or (store / "replacement.whole").exists() or (store / "replacement.part").exists():
        steps = iter([True] * (3 if seen else 0))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", limited(os.replace))
            patch.setattr(os, "unlink", limited(os.unlink))
            try:
                simulate(store, seed=2, keep=["spot", "forward"], overwrite=seen[-1:] != ["new"])
            except KeyboardInterrupt:
                assert len(seen) < 50
        seen += [name for name in ("old", "new") if sc.open_run(store).identical(runs[name])] or [None]
    assert (seen[0], set(seen)) == ("old", {"old", "new"})
    assert seen.count("new") > 3
    assert contents(store) == contents(runs["in"] / "new")


def test_refused_input_changes_nothing_and_does_not_block_the_corrected_run(store, tmp_path):
    before, put = contents(store), sc.American("put", expiry=1, strike=100, option="put")
    book = sc.Portfolio([put], pricing=sc.Pricing(pilot_paths=0))
    for place in (store, tmp_path / "fresh"):
        with pytest.raises(sc.InputError, match="pilot"):
            simulate(place, portfolio=book, overwrite=True)
    assert contents(store) == before
    assert simulate(tmp_path / "fresh").sizes["path"] == 32


def test_overwriting_deletes_only_what_simcal_wrote(runs, store):
    for name in ("blocks/a.txt", "netted/mine.csv", "variance/c/note", "spot/plot.png", "code/c/main.c"):
        (store / name).parent.mkdir(parents=True, exist_ok=True)
        (store / name).write_text("mine")
    (store / "empty").mkdir()
    zarr.create_array(store / "my_array", data=np.arange(3.0))
    earlier = contents(runs["in"] / "old")
    mine = {name: data for name, data in contents(store).items() if name not in earlier}
    replace(store)
    assert contents(store) == contents(runs["in"] / "new") | mine
    assert (store / "empty").is_dir()


def test_a_users_array_with_a_name_that_the_new_run_needs_is_kept(runs, store, tmp_path):
    zarr.create_array(store / "forward", data=np.arange(3.0))
    with pytest.raises(sc.InputError, match="new run needs its name: move it"):
        replace(store)
    xr.testing.assert_identical(sc.open_run(store), runs["old"])
    assert zarr.open_array(shutil.move(store / "forward", tmp_path / "mine"))[2] == 2
    xr.testing.assert_identical(replace(store), runs["new"])


@pytest.mark.parametrize("name", ["simcal.json", "checksums.json", "zarr.json"])
def test_a_damaged_store_can_be_overwritten_as_its_message_says(runs, store, name):
    (store / name).write_bytes(b"")
    with pytest.raises(sc.InputError, match=r"damaged.*--overwrite"):
        sc.open_run(store)
    xr.testing.assert_identical(replace(store), runs["new"])


def test_only_the_files_that_are_read_are_checked_without_verify(runs, store):
    (store / "spot/c/1/0").unlink()
    run = pickle.loads(pickle.dumps(sc.open_run(store, verify=False)))  # as a cluster's worker gets it
    xr.testing.assert_equal(run.spot[:16], runs["old"].spot[:16])
    with pytest.raises(sc.InputError, match="damaged: spot/c/1/0"):
        run.spot.compute()


def test_a_run_that_was_opened_before_it_was_replaced_gives_none_of_the_new_numbers(store):
    opened = sc.open_run(store)
    replace(store)
    with pytest.raises(sc.InputError, match="replaced after it was opened"):
        opened.spot.compute()


def test_a_store_may_lie_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    xr.testing.assert_equal(simulate("~/run.zarr"), sc.open_run("~/run.zarr"))
    assert os.listdir() == ["home"]


@pytest.mark.parametrize("error", [OSError(errno.ENOLCK, "No locks available"), NotImplementedError()])
def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch, error):
    def acquire(*_, **__):
        raise error

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire)
    with pytest.raises(sc.InputError, match=r"has no locks.*local disk"):
        simulate(tmp_path)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_run_after_its_parent(runs, tmp_path):
    child = multiprocessing.get_context("fork").Process(target=lambda: simulate(tmp_path).compute())
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
