"""The compile cache, and with it the private parts of Numba that it rests on."""

import concurrent.futures

import numba
import pytest

import simcal.kernels.simd
from simcal.kernels import jit


def double(x):
    return 2 * x


double.__module__ = jit.__name__  # only the package's own kernels are cached


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMCAL_CACHE_DIR", str(tmp_path))
    return tmp_path


def compilations(value=1.5):
    """How often a process that has not met the kernel compiles it."""
    fresh = jit.kernel(double)
    assert fresh(value) == 2 * value
    return sum(fresh.stats.cache_misses.values())


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: bytes(len(content)),
        lambda content: content[:1000] + bytes(512) + content[1512:],
    ],
    ids=["empty", "truncated", "zeroed", "partly zeroed"],
)
def test_a_damaged_file_costs_one_compilation(cache, damage):
    assert [compilations(), compilations()] == [1, 0]
    (file,) = cache.rglob("*.bin")
    file.write_bytes(damage(file.read_bytes()))
    assert [compilations(), compilations()] == [1, 0]


def test_the_code_of_another_signature_is_never_run(cache):
    assert compilations(1.5) == compilations(3) == 1
    first, second = cache.rglob("*.bin")
    first.write_bytes(second.read_bytes())
    assert compilations(1.5) + compilations(3) == 1


def test_free_threaded_python_has_a_cache_of_its_own(cache, monkeypatch):
    for suffix, expected in [("314", 1), ("314t", 1), ("314", 0)]:
        monkeypatch.setattr(jit, "EXTENSION_SUFFIXES", [f".cpython-{suffix}-x86_64-linux-gnu.so"])
        assert compilations() == expected


def test_writers_at_once_leave_one_whole_file(cache):
    compiled = jit.kernel(double)
    compiled(1.5)
    ((signature, code),) = compiled.overloads.items()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: compiled._cache.save_overload(signature, code), range(32)))
    assert len([path for path in cache.rglob("*") if path.is_file()]) == 1
    assert compilations() == 0


def test_numba_versions_and_processors_are_kept_apart(cache, monkeypatch):
    codegen = jit.kernel(double).targetctx.codegen()
    assert compilations() == 1
    monkeypatch.setattr(numba, "__version__", "0.1")
    assert compilations() == 1
    monkeypatch.setattr(type(codegen), "magic_tuple", lambda _: ("another processor",))
    assert compilations() == 1
    monkeypatch.undo()
    assert len(list(cache.iterdir())) == 3


def test_a_change_in_an_imported_file_or_number_changes_the_digest(monkeypatch):
    sources = {"user": "from simcal.kernels.simd import LANES64", "simcal.kernels.simd": ""}
    monkeypatch.setattr(jit, "_source", lambda name: sources.get(name, ""))
    digest = jit.source_digest.__wrapped__
    before = digest("user")
    sources["simcal.report.html"] = "# not imported"
    assert digest("user") == before
    sources["simcal.kernels.simd"] = "# changed"
    changed = digest("user")
    monkeypatch.setattr(simcal.kernels.simd, "LANES64", 4)
    assert len({before, changed, digest("user")}) == 3
