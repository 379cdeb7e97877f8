"""Users' paths, and the one way to write an output: whole, or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from simcal.errors import InputError

PathLike = str | os.PathLike[str]
DRAFTS = ".simcal-*.part"  # the folders of drafts, which only a killed process leaves behind
# One slash is enough, since Path makes "s3:/bucket" of "s3://bucket". One letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][\w+.:-]+:[/\\]")


class WriteError(InputError):
    """An output could not be written, as on a full disk. Its `__cause__` is the system's error."""


def user_path(path: PathLike) -> Path:
    """Return the local file or folder that a user means by `path`, in which `~` is the home folder."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str):
        raise InputError(f"give the path of a file or folder, not a {type(path).__name__}")
    if "\0" in text:
        raise InputError(f"the path {text!r} has a NUL character in it: take that out")
    if _URL.match(text):
        raise InputError(
            f"{text} is a URL, and simcal reads and writes only files and folders: "
            "give a path on a local or mounted disk, and copy to or from there"
        )
    return Path(os.path.expanduser(text))


def without_password(text: str) -> str:
    """Hide what URLs hold of secrets: a password, and a query such as a signature."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"(://[^\s/:]*):[^\s/]*@", r"\1@", text))


def write_whole(path: PathLike, content: str | bytes) -> Path:
    """Write text as UTF-8, or bytes, whole or not at all, and return the file's path."""
    with whole_file(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
    return user_path(path)


@contextlib.contextmanager
def whole_file(path: PathLike, *, sync: bool = True) -> Iterator[Path]:
    """Give a draft to write to, which takes the place of `path` if the block ends without an error."""
    with whole_files(sync=sync) as draft_of:
        yield draft_of(path)


@contextlib.contextmanager
def whole_files(*, sync: bool = True) -> Iterator[Callable[[PathLike], Path]]:
    """Give a function from an output's path to its draft. All the outputs are replaced, or none is.

        with whole_files() as draft_of:
            draft_of(folder / "a.csv").write_text(...)
            frame.to_csv(draft_of(folder / "b.csv.gz"))

    A draft has its output's name, in a hidden folder beside it. Missing folders are made. An OSError becomes
    a `WriteError` that names the output. `sync` waits until the drafts are on the disk, so that neither a
    power cut nor a network disk's late refusal can leave a cut file.
    """
    drafts: dict[Path, Path] = {}
    current: Path | None = None

    def draft_of(path: PathLike) -> Path:
        nonlocal current
        current = user_path(path)
        if current.exists() and not (current.is_file() or current.is_dir()):
            return current  # a pipe or a device, such as /dev/stdout, holds nothing to lose
        target = Path(os.path.realpath(current))  # a link keeps pointing at the output
        if target not in drafts:
            drafts[target] = _new_draft_folder(target) / current.name
        return drafts[target]

    try:
        yield draft_of
        for current, draft in drafts.items():
            if sync:
                sync_to_disk(draft)
            with contextlib.suppress(OSError):  # there is no earlier file, or the disk has no permissions
                shutil.copymode(current, draft)
        with contextlib.ExitStack() as undo:
            for count, (current, draft) in enumerate(drafts.items(), 1):
                if count < len(drafts):
                    _set_aside(current, draft, undo)
                os.replace(draft, current)
            undo.pop_all()
    except (OSError, WriteError) as error:
        if current is None:
            raise
        # A WriteError comes from a writer that was given a draft as its output, and so names the draft.
        cause = error.__cause__ if isinstance(error, WriteError) else error
        raise WriteError(f"cannot write {current}: {getattr(cause, 'strerror', None) or cause}") from cause
    finally:
        for draft in drafts.values():
            shutil.rmtree(draft.parent, ignore_errors=True)


def sync_to_disk(file: Path) -> None:
    """Wait until a file's content is on the disk."""
    with open(file, "rb+") as opened:
        try:
            os.fsync(opened.fileno())
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some mounts cannot
                raise OSError(error.errno, error.strerror, str(file)) from None


def _new_draft_folder(target: Path) -> Path:
    if target.is_dir():
        raise OSError(errno.EISDIR, "it is a folder")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix, suffix = DRAFTS.split("*")
    return Path(tempfile.mkdtemp(suffix, prefix, target.parent))


def _set_aside(target: Path, draft: Path, undo: contextlib.ExitStack) -> None:
    """Keep the earlier output until the rest of its set is in place too."""
    if target.exists():
        earlier = draft.with_name("earlier" if draft.name != "earlier" else "former")
        os.replace(target, earlier)
        undo.callback(os.replace, earlier, target)
    else:
        undo.callback(target.unlink, missing_ok=True)
