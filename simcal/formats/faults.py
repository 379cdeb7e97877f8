"""Several faults of the input in one error, each with its place."""

import contextlib
from collections.abc import Iterable, Iterator

from simcal.errors import InputError


class Faults:
    """Collects faults, so that a reader can go on and then tell them all."""

    def __init__(self, found: Iterable[str] = ()) -> None:
        self.found = list(found)

    @contextlib.contextmanager
    def noting(self, place: str = "") -> Iterator[None]:
        """Keep the faults of a block, with their `place`, and carry on after it."""
        try:
            yield
        except InputError as error:
            self.found += [f"{place}: {each}" if place else each for each in faults_of(error)]

    def refuse(self) -> None:
        """Raise one error with a line for each fault, if there are any. Its `faults` lists them."""
        if found := list(dict.fromkeys(self.found)):
            error = InputError(found[0] if len(found) == 1 else "\n".join([f"{len(found)} faults:", *found]))
            vars(error)["faults"] = found
            raise error from None


def faults_of(error: InputError) -> list[str]:
    return getattr(error, "faults", [str(error)])


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Add the place in a file to each fault of an error."""
    with (faults := Faults()).noting(place):
        yield
    faults.refuse()
