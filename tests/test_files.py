import errno
import gzip
import os
from pathlib import Path

import pandas as pd
import pytest

from simcal import InputError, xml_files
from simcal.files import user_path, whole_file, whole_files, write_whole
from simcal.xml_files import read_xml


def contents(folder):
    return {file.name: file.is_file() and file.read_text() for file in folder.iterdir()}


def test_a_tilde_is_the_home_folder_and_other_names_stay():
    assert user_path("~/run.zarr") == Path.home() / "run.zarr"
    for name in ("~$book.xlsx", "C:/runs/a", "C:\\runs\\a", "run-12:30.zarr"):
        assert user_path(name) == Path(name)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("s3://bucket/run", "URL"),
        (Path("gs://bucket/run"), "URL"),
        ("simplecache::s3://bucket/run", "URL"),
        ("a\0b", "NUL"),
        ({}, "not a dict"),
    ],
)
def test_what_is_not_a_local_path_is_refused(path, cause):
    with pytest.raises(InputError, match=cause):
        user_path(path)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_file_and_no_draft(tmp_path, error):
    def write():
        with whole_file(tmp_path / "a.csv") as outer, whole_file(outer) as inner:
            inner.write_text("cu")
            raise error

    write_whole(tmp_path / "a.csv", "good")
    with pytest.raises((InputError, KeyboardInterrupt)) as caught:
        write()
    assert str(caught.value) in ("", f"cannot write {tmp_path / 'a.csv'}: No space left")
    assert contents(tmp_path) == {"a.csv": "good"}


@pytest.mark.parametrize("locked", "abc")
def test_a_set_of_files_is_replaced_together_or_not_at_all(tmp_path, monkeypatch, locked):
    def replace(source, target, replace=os.replace):
        if Path(source).name == locked:  # as when a spreadsheet holds it open on Windows
            raise PermissionError(errno.EACCES, "in use")
        replace(source, target)

    def write():
        with whole_files() as draft_of:
            for name in "abc":
                draft_of(tmp_path / name).write_text("new")

    for name in "ac":
        write_whole(tmp_path / name, "old")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        with pytest.raises(InputError, match=f"{locked}: in use"):
            write()
    assert contents(tmp_path) == {"a": "old", "c": "old"}
    write()
    assert contents(tmp_path) == dict.fromkeys("abc", "new")


def test_a_draft_is_compressed_by_its_name_and_its_folder_is_made(tmp_path):
    with whole_file(tmp_path / "new" / "a.csv.gz") as draft:
        pd.DataFrame({"x": [1]}).to_csv(draft, index=False)
    assert gzip.decompress((tmp_path / "new" / "a.csv.gz").read_bytes()).split() == [b"x", b"1"]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_links_and_permissions_are_kept(tmp_path):
    file, link = write_whole(tmp_path / "private", "old"), tmp_path / "link"
    file.chmod(0o600)
    link.symlink_to(file)
    write_whole(link, "new")
    assert (link.is_symlink(), file.read_text(), file.stat().st_mode & 0o777) == (True, "new", 0o600)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "windows-1252"])
def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path, encoding):
    text = f'<?xml version="1.0" encoding="{encoding}"?><a><!-- note --><b id="1">Société</b></a>'
    root = read_xml(write_whole(tmp_path / "a.xml", text.encode(encoding)))
    assert [(each.tag, each.attrib, each.text) for each in root] == [("b", {"id": "1"}, "Société")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<a>" * 100, "nested more than 64"),
        ("<a>" + "<b/>" * 200, "more than 100 elements"),
        ("<a>" + " " * 2000, "larger than"),
        ('<!DOCTYPE a [<!ENTITY x "y">]><a>&x;</a>', "DOCTYPE"),
        ("<a><b></a>", "not well-formed.*line 1"),
        ("", "not well-formed"),
        ('<?xml version="1.0" encoding="none"?><a/>', "encoding"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_xml_is_refused_with_its_cause(tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr(xml_files, "MAX_ELEMENTS", 100)
    with pytest.raises(InputError, match=cause):
        read_xml(write_whole(tmp_path / "a.xml", text), max_bytes=1000)
