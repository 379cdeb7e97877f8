"""A store at a URL or in a Zarr store is as safe as a folder."""

import importlib.util
import json
import os
import threading
import time
import uuid

import fsspec
import pytest
import xarray as xr
import zarr
from fsspec.implementations.local import LocalFileSystem
from stand_ins import HESTON

import simcal as sc
from simcal.simulation.store import remote
from simcal.simulation.store.blocks import Permit, Saved
from simcal.simulation.store.folder import place_of


class Server(LocalFileSystem):
    """Like SFTP, it has folders, and writes into none that is missing."""

    protocol = "server"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("server://"))


fsspec.register_implementation("server", Server)


def simulate(store, **options):
    settings = {"times": [0.5, 1], "paths": 32, "chunk_size": 16, "keep": ["spot", "variance"]}
    return sc.simulate(HESTON, **settings | options, store=store)


def replace(store, overwrite=True):
    return simulate(store, seed=2, keep=["spot", "forward"], overwrite=overwrite)


def contents(store):
    place = place_of(store)
    names = {name for entry in place.entries() for name in (entry, *place.names(entry)) if place.has(name)}
    return {name: place.read(name) for name in names - {"lock"}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The files of both runs, as folders hold them."""
    folder = tmp_path_factory.mktemp("runs")
    simulate(folder / "old"), replace(folder / "new")
    return {name: contents(folder / name) for name in ("old", "new")}


@pytest.fixture
def url():
    yield (url := f"memory://{uuid.uuid4().hex}/run.zarr")
    if (memory := fsspec.filesystem("memory")).exists(url):
        memory.rm(url, recursive=True)


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(remote, "RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(remote, "LAPSE_SECONDS", 0.2)


@pytest.fixture
def bucket(monkeypatch):
    """An S3 server on loopback. Its address and made-up keys are set before any client exists."""
    if not all(map(importlib.util.find_spec, ("s3fs", "moto", "flask", "flask_cors"))):
        pytest.skip("s3fs, or moto's server, is not installed")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    settings = {
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "key": "a",
        "secret": "b",
    }
    monkeypatch.setitem(fsspec.config.conf, "s3", settings | {"client_kwargs": {"region_name": "eu-west-1"}})
    system = fsspec.filesystem("s3")
    assert system.endpoint_url == settings["endpoint_url"]
    system.mkdir("runs")
    yield "s3://runs"
    server.stop()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["memory", "zarr", "folders", "s3"])
def test_any_store_has_a_folders_bytes_and_keeps_the_users_files(runs, url, tmp_path, request, kind):
    store = {"memory": url, "zarr": zarr.storage.MemoryStore(), "folders": f"server://{tmp_path}/run"}.get(
        kind
    )
    if kind == "s3":
        store = f"{request.getfixturevalue('bucket')}/run.zarr"
        with pytest.raises(sc.InputError, match=r"cannot write s3://mistyped/.*bucket does not exist"):
            simulate("s3://mistyped/run.zarr")
    simulate(store)
    assert contents(store) == runs["old"]
    place_of(store).write(mine := {"variance/note.txt": b"mine", "notes/a": b"mine"})
    with pytest.raises(sc.InputError, match="holds another run"):
        replace(store, overwrite=False)
    run = replace(store)
    assert contents(store) == runs["new"] | mine
    if isinstance(store, str):
        store = zarr.storage.FsspecStore.from_url(store)
        xr.testing.assert_equal(sc.open_run(store, verify=False).spot, run.spot)
    xr.testing.assert_equal(xr.open_zarr(store).spot, run.spot)


class Failing(zarr.storage.WrapperStore):
    """It takes only so many further changes, other than those of a lease."""

    left, chunks = 10**9, 0

    def _count(self, key):
        self.left -= not key.startswith("lock/")
        if self.left < 0 and not key.startswith("lock/"):
            raise ConnectionError("the line is down")

    async def set(self, key, value):
        self._count(key)
        self.chunks += key.startswith("replacement.part/spot/c/")
        await super().set(key, value)

    async def delete(self, key):
        self._count(key)
        await super().delete(key)


@pytest.mark.slow
def test_one_run_is_whole_wherever_an_overwrite_is_cut_off(runs):
    store, seeds = Failing(zarr.storage.MemoryStore()), []
    place_of(store).write(runs["old"])
    for attempt in range(40):
        store.left = 5 + 2 * attempt
        try:
            replace(store, overwrite=2 not in seeds)
            break
        except sc.InputError as error:
            failure = str(error)
        assert "the line is down. What is done is kept" in failure
        seeds.append(json.loads(sc.open_run(store).recipe)["seed"])  # which checks every file
    assert seeds == sorted(seeds)
    assert min(seeds.count(0), seeds.count(2)) > 1
    assert store.chunks == 2  # no block was computed again
    assert contents(store) == runs["new"]


def test_a_url_that_holds_other_files_is_left_alone(url):
    fsspec.filesystem("memory").pipe(f"{url}/thesis.tex", b"mine")
    for store in (url, f"{url}/thesis.tex"):
        with pytest.raises(sc.InputError, match="not a simcal run"):
            simulate(store, overwrite=True)
    assert contents(url) == {"thesis.tex": b"mine"}


def test_damage_at_a_url_is_named(runs, url):
    place_of(url).write(runs["old"] | {"spot/c/1/0": runs["old"]["spot/c/0/0"]})
    with pytest.raises(sc.InputError, match="damaged: spot/c/1/0"):
        sc.open_run(url)


@pytest.mark.slow
def test_what_if_reads_its_rows_at_a_url(url):
    market, old, new = sc.Market(100, 0.0), *(sc.Forward(id, expiry=1, strike=100) for id in "ab")
    book = sc.Portfolio([old], [sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4))])
    run = simulate(url, market=market, portfolio=book)
    change = sc.what_if(run, sc.Scenario(HESTON, [0.5, 1], market=market), [new], portfolio=book)
    assert not change.attrs["revalued"]
    assert change.cva.sel(case="after").item() == pytest.approx(2 * run.cva.values.item(), rel=1e-6)


def test_a_live_writer_keeps_others_out(runs, url, monkeypatch):
    monkeypatch.setattr(remote, "RENEWAL_SECONDS", 0.02)
    place_of(url).write(runs["old"])
    with place_of(url).locked(), pytest.raises(sc.InputError, match="another run is writing"):
        replace(url)
    assert contents(url) == runs["old"]
    assert not [each for each in threading.enumerate() if each.name.startswith("simcal")]


@pytest.mark.slow
def test_a_silent_writer_is_taken_over_and_can_change_nothing_afterwards(
    runs, url, quick_leases, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(remote.Lease, "_keep", lambda *_: None)  # as if its process were paused
        paused = (claim := place_of(url).locked()).__enter__()
    start = time.monotonic()
    with place_of(url).locked() as second:
        assert time.monotonic() - start > remote.LAPSE_SECONDS
        second.write(runs["old"])
    with pytest.raises(sc.InputError, match="another run has taken over"):
        paused.delete(["zarr.json"])
    claim.__exit__(None, None, None)
    assert contents(url) == runs["old"]


def test_a_task_that_outlives_its_run_writes_nothing(tmp_path):
    with Permit.given(Saved(place_of(tmp_path), 0), True) as permit:
        assert permit.write_block(0, {"spot/c/0/0": b"in time"})
    with Permit.given(Saved(place_of(tmp_path), 0), True):
        assert permit.write_block(0, {"spot/c/0/0": b"too late"}) is None
    assert (tmp_path / "spot/c/0/0").read_bytes() == b"in time"


@pytest.mark.parametrize(
    ("store", "message"),
    [
        ("nosuch://me:secret@place/run?key=secret", "cannot read nosuch://me@place/run.*Protocol not known"),
        ("simplecache::memory://a/run", "a cache would hide changes"),
        ("memory://a/run*", "would match other files"),
        (zarr.storage.MemoryStore(read_only=True), "cannot write.*read-only"),
    ],
)
def test_a_store_that_cannot_serve_is_refused_without_showing_a_password(store, message):
    with pytest.raises(sc.InputError, match=message) as refusal:
        simulate(store)
    assert "secret" not in str(refusal.value)


def test_a_folder_has_one_lock_under_all_its_names(tmp_path):
    for store in (f"file://{tmp_path}", zarr.storage.LocalStore(tmp_path)):
        with place_of(tmp_path).locked(), pytest.raises(sc.InputError, match="another run is writing"):
            simulate(store)
