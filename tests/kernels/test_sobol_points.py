import numpy as np
import pytest
from scipy.stats import qmc

from simcal.kernels.sobol_points import direction_numbers, scrambled_points


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMCAL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_kept_points_are_scipys_and_need_no_second_draw(cache, monkeypatch):
    sequence, scrambled = qmc.Sobol(5, scramble=False).random(8), qmc.Sobol(3, rng=0).random(16)
    for _ in range(2):
        np.testing.assert_array_equal(direction_numbers(5, 3), sequence[[1, 3, 7]].T)
        np.testing.assert_array_equal(scrambled_points(3, 16), scrambled)
        monkeypatch.setattr(qmc, "Sobol", None)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:300], lambda x: x[:300] + b"ab" + x[302:]])
def test_a_damaged_file_is_drawn_again(cache, damage):
    points = scrambled_points(3, 16)
    (file,) = cache.rglob("*.npz")
    file.write_bytes(damage(file.read_bytes()))
    np.testing.assert_array_equal(scrambled_points(3, 16), points)


def test_points_need_no_cache(cache):
    cache.write_text("a file in the folder's place")
    np.testing.assert_array_equal(scrambled_points(3, 16), qmc.Sobol(3, rng=0).random(16))
