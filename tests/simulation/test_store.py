import json
import threading

import dask
import filelock
import numpy as np
import pytest
import xarray as xr
from stand_ins import HESTON, TIMES, Smoother, fill_the_disk

import simcal as sc

pytestmark = pytest.mark.filterwarnings("error")


def simulate(store=None, **options):
    settings = {"model": HESTON, "times": TIMES, "paths": 70, "calibrator": Smoother(), "chunk_size": 16}
    return sc.simulate(**settings | options, store=store)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != "lock")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run.zarr"


@pytest.fixture
def unfinished(store, monkeypatch):
    """The header and three of five blocks, each of seven variables and a marker."""
    with monkeypatch.context() as patch:
        fill_the_disk(patch, 1 + 3 * 8 + 2)
        with pytest.raises(sc.InputError, match=r"No space left.*resumes"):
            simulate(store)
    return store


def test_plain_xarray_opens_the_bits_of_the_lazy_run(store):
    market = sc.Market(date="2024-01-02")
    stored = simulate(store, market=market)
    xr.testing.assert_equal(xr.open_zarr(store), simulate(market=market))
    assert stored.status.dtype == np.uint8
    assert stored.seconds_per_step.sel(calibrator="Smoother") == 70 * stored.seconds_per_node.item() > 0
    assert json.loads(stored.recipe)["models"]["underlying"]["kappa"] == 1.5
    assert json.loads(stored.versions)["numpy"] == np.__version__


def test_only_the_chosen_variables_are_kept(store):
    run = simulate(store, keep=["params"])
    assert [name for name in run if "path" in run[name].dims] == ["params"]
    with pytest.raises(sc.InputError, match="each of keep must be one of 'spot'"):
        simulate(store, keep=["parms"])


def test_no_reader_opens_an_unfinished_store(unfinished):
    with pytest.raises(sc.InputError, match="unfinished"):
        sc.open_run(unfinished)
    with pytest.raises(FileNotFoundError):
        xr.open_zarr(unfinished)


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
def test_resuming_computes_only_missing_and_damaged_blocks(unfinished, overwrite):
    (unfinished / "spot/c/1/0").write_bytes(b"")
    before = {file: file.stat().st_ino for file in unfinished.glob("params/c/*/0/0")}
    run = simulate(unfinished, chunk_size=50, overwrite=overwrite)
    assert sorted(file.parts[-3] for file in before if file.stat().st_ino == before[file]) == ["0", "2"]
    xr.testing.assert_equal(run.drop_dims("calibrator"), simulate())


@pytest.mark.slow
@pytest.mark.parametrize("writes", [0, 1, 8, 9, 40, 41, 45, 60, 70])
def test_a_full_disk_at_any_point_leaves_a_store_that_resumes(store, monkeypatch, writes):
    with monkeypatch.context() as patch:
        fill_the_disk(patch, writes)
        with pytest.raises(sc.InputError, match="No space left"):
            simulate(store)
    assert not (store / "zarr.json").exists()
    simulate(store)
    xr.testing.assert_equal(sc.open_run(store).drop_dims("calibrator"), simulate())


class Edited(Smoother):
    def fit(self, vols, grid, start=None):
        return super().fit(vols * 1.001, grid, start)


Edited.__name__ = "Smoother"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed"),
        ({"paths": 71}, "paths"),
        ({"market": sc.Market(rate=0.01)}, "markets"),
        ({"keep": ["spot"]}, "keep"),
        ({"calibrator": None}, "calibrator"),
        ({"calibrator": Edited()}, "results of the first path"),
    ],
)
def test_another_run_does_not_resume(unfinished, change, named):
    before = contents(unfinished)
    with pytest.raises(sc.InputError, match=f"differs in {named}"):
        simulate(unfinished, **change)
    assert contents(unfinished) == before


def test_a_result_is_replaced_only_when_asked(store):
    simulate(store)
    before = contents(store)
    simulate(store)
    with pytest.raises(sc.InputError, match="--overwrite"):
        simulate(store, seed=2)
    assert contents(store) == before
    xr.testing.assert_equal(
        simulate(store, seed=2, keep=["spot"], overwrite=True).spot, simulate(seed=2).spot
    )
    assert not (store / "params").exists()


@pytest.mark.slow
def test_overwriting_leaves_the_users_files_in_a_store(store):
    simulate(store)
    (store / "notes").mkdir()
    (store / "notes" / "report.html").write_text("mine")
    simulate(store, seed=2, overwrite=True)
    assert (store / "notes" / "report.html").read_text() == "mine"


@pytest.mark.slow
def test_an_unfinished_store_of_an_earlier_format_starts_again(unfinished):
    header = unfinished / "simcal.json"
    header.write_text(header.read_text().replace('"format": 2', '"format": 1'))
    xr.testing.assert_equal(simulate(unfinished).params, simulate().params)
    assert json.loads(header.read_text())["format"] == 2


def test_an_altered_chunk_size_does_not_mix_blocks(unfinished):
    header = unfinished / "simcal.json"
    header.write_text(header.read_text().replace('"chunk_size": 16', '"chunk_size": 17'))
    xr.testing.assert_equal(simulate(unfinished).spot, simulate().spot)


@pytest.mark.parametrize("name", ["thesis.tex", "simcal.json"])
def test_a_folder_of_other_files_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for place in (tmp_path, tmp_path / name):
        with pytest.raises(sc.InputError, match="not a simcal run"):
            simulate(place, overwrite=True)
    assert contents(tmp_path) == {name: b"{}"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_runs_never_write_at_once(unfinished, overwrite):
    before = contents(unfinished)
    with filelock.FileLock(unfinished / "lock"), pytest.raises(sc.InputError, match="another run is writing"):
        simulate(unfinished, overwrite=overwrite)
    assert contents(unfinished) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["params/c/2/0/0", "time/c/0", "zarr.json", "simcal.json", "checksums.json"])
@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_damage_gets_a_clear_error(store, name, damage):
    simulate(store)
    data = bytearray((store / name).read_bytes())
    data[-3] ^= 1
    (store / name).write_bytes(data if damage == "flip" else data[: len(data) // 2])
    if damage == "delete":
        (store / name).unlink()
    with pytest.raises(sc.InputError, match=r"damaged|unfinished|not a simcal run"):
        sc.open_run(store)


def test_a_newer_format_is_refused(store):
    simulate(store)
    (store / "simcal.json").write_text('{"format": 3}')
    with pytest.raises(sc.InputError, match="has format 3"):
        sc.open_run(store)


@pytest.mark.parametrize(
    ("chunk_size", "message"), [(2000, r"need 7\.\d+ TiB of disk"), (10**8, r"need .* TiB of memory")]
)
def test_a_run_that_cannot_fit_is_refused_with_its_size(store, chunk_size, message):
    with pytest.raises(sc.InputError, match=message):
        simulate(store, times=np.arange(1, 121) / 120, paths=2 * 10**8, chunk_size=chunk_size)
    assert not store.exists()


def test_an_error_in_a_block_stops_the_other_threads(store):
    class Broken(Smoother):
        def fit(self, vols, grid, start=None):
            if threading.current_thread() is not threading.main_thread():
                raise KeyError("mine")
            return super().fit(vols, grid, start)

    with dask.config.set(num_workers=2), pytest.raises(KeyError, match="mine"):
        simulate(store, calibrator=Broken())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("simcal")]
