import pytest

import simcal as sc


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Reads quotes from text."""
    path = tmp_path_factory.mktemp("quotes") / "quotes.csv"

    def read(text, **options):
        path.write_bytes(text.encode())
        return sc.read_quotes(path, **options)

    return read


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Writes text to a file, and gives its path."""
    path = tmp_path_factory.mktemp("table") / "table.csv"

    def written(text):
        path.write_bytes(text.encode())
        return path

    return written
