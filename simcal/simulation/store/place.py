"""Where a store's files lie. A `Place` is a folder here, and a URL or a Zarr store in remote.py."""

from __future__ import annotations

import abc
import contextlib
import errno
import io
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import filelock

from simcal.errors import InputError
from simcal.files import DRAFTS, WriteError, sync_to_disk, whole_file
from simcal.simulation import sizes

LOCK = "lock"
Files = Mapping[str, bytes]
"""Contents by name."""
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP


class Place(abc.ABC):
    """A place holds files, whose names have slashes on any system. `str` gives its name for messages.

    A failure is an OSError whose `filename` starts with `address`.
    """

    address: str
    """This names the place from any working folder. It holds no password."""

    def __str__(self) -> str:
        return self.address

    @property
    def name(self) -> str:
        """The last part of the address."""
        return Path(self.address).name

    @abc.abstractmethod
    def below(self, subfolder: str) -> Place: ...

    @abc.abstractmethod
    def for_workers(self) -> Place | None:
        """Return the place as another process may try to reach it, or None if it would only get a copy."""

    @abc.abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if it is not there."""

    def open(self, name: str) -> BinaryIO:
        """Open a file, to read parts of it."""
        if (content := self.read(name)) is None:
            raise FileNotFoundError(name)
        return io.BytesIO(content)

    @abc.abstractmethod
    def has(self, name: str) -> bool: ...

    @abc.abstractmethod
    def entries(self) -> set[str]:
        """Return the files and subfolders at the top. If the place is itself a file, that is its entry."""

    @abc.abstractmethod
    def names(self, subfolder: str) -> set[str]:
        """Return the files at any depth in a subfolder. Their names start with it."""

    @abc.abstractmethod
    def write(self, files: Files, *, whole: bool = False) -> None:
        """Write files in any order. An interruption may cut one short, unless `whole` is asked for."""

    @abc.abstractmethod
    def delete(self, names: Collection[str]) -> None:
        """Delete those of these files that are there."""

    @abc.abstractmethod
    def move_up(self, subfolder: str, names: Collection[str]) -> None:
        """Give files of a subfolder the same `names` at the top. Each is always whole in one of the two."""

    @abc.abstractmethod
    def locked(self) -> contextlib.AbstractContextManager[Place]:
        """Keep other writers out, and give the place to write to. It is refused if one is at work."""

    def remove(self, subfolder: str) -> None:
        self.delete(self.names(subfolder))

    def check_room(self, needed: float, remedy: str) -> None:  # noqa: B027
        """Refuse a run of `needed` bytes, if the place is known to be too small."""

    def sync(self, names: Collection[str]) -> None:  # noqa: B027
        """Wait until these files would outlast a power cut."""

    def drop_drafts(self) -> None:  # noqa: B027
        """Delete the drafts that a killed writer has left."""

    def in_use(self) -> InputError:
        return InputError(f"another run is writing {self}: wait for it, or choose another place")


class Folder(Place):
    """A folder on a local or mounted disk."""

    def __init__(self, path: Path) -> None:
        self._shown, self._path = path, path.absolute()
        self.address = str(self._path)

    def __str__(self) -> str:
        return str(self._shown)

    def below(self, subfolder: str) -> Folder:
        return Folder(self._path / subfolder)

    def for_workers(self) -> Folder:
        return self

    def read(self, name: str) -> bytes | None:
        try:
            return (self._path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def open(self, name: str) -> BinaryIO:
        return (self._path / name).open("rb")

    def has(self, name: str) -> bool:
        return os.path.isfile(self._path / name)

    def entries(self) -> set[str]:
        if not self._path.is_dir():
            return {self._path.name} if self._path.exists() else set()
        return {each.name for each in self._path.iterdir() if not each.match(DRAFTS)}

    def names(self, subfolder: str) -> set[str]:
        files = (self._path / subfolder).rglob("*")
        return {file.relative_to(self._path).as_posix() for file in files if file.is_file()}

    def write(self, files: Files, *, whole: bool = False) -> None:
        for name, content in files.items():
            file = self._path / name
            if whole or file.exists():
                with whole_file(file, sync=False) as draft:
                    draft.write_bytes(content)
                continue
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            except OSError as error:
                raise WriteError(f"cannot write {file}: {error.strerror}") from error

    def delete(self, names: Collection[str]) -> None:
        """Delete the subfolders that this leaves empty too."""
        for name in names:
            (self._path / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self._path / parent).rmdir()

    def move_up(self, subfolder: str, names: Collection[str]) -> None:
        for name in names:
            (self._path / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(self._path / subfolder / name, self._path / name)

    def remove(self, subfolder: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._path / subfolder)

    def check_room(self, needed: float, remedy: str) -> None:
        sizes.check_disk(needed, self._shown, remedy)

    def sync(self, names: Collection[str]) -> None:
        for name in names:
            sync_to_disk(self._path / name)

    def drop_drafts(self) -> None:
        for draft in [*self._path.glob(DRAFTS), *self._path.glob(f"*/**/{DRAFTS}")]:
            shutil.rmtree(draft, ignore_errors=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Folder]:
        self._path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self._path / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise self.in_use() from None
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise
            raise InputError(
                f"the file system of {self} has no locks, which keep two runs from writing there at once: "
                "store the run on a local disk, and copy it over when it is finished"
            ) from None
        with held:
            yield self
