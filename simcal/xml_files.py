"""The one reader of XML, with limits that refuse a file before it takes much memory."""

from __future__ import annotations

from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser

from simcal.errors import InputError
from simcal.files import PathLike, user_path

# An ORE portfolio of 100,000 trades has about 200 MB and 5 million elements, and nests about 12 deep.
MAX_BYTES, MAX_ELEMENTS, MAX_DEPTH = 2**28, 8_000_000, 64
_PIECE_BYTES = 2**18


class _LimitedTree:
    """Builds the tree for the parser, and stops it at the first element past a limit."""

    def __init__(self) -> None:
        self._builder, self._depth, self._elements = TreeBuilder(), 0, 0
        self.data, self.close = self._builder.data, self._builder.close

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        self._elements += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(f"its elements are nested more than {MAX_DEPTH} deep")
        if self._elements > MAX_ELEMENTS:
            raise ValueError(f"it has more than {MAX_ELEMENTS:,} elements: split it")
        self._builder.start(tag, attributes)

    def end(self, tag: str) -> None:
        self._depth -= 1
        self._builder.end(tag)

    def doctype(self, name: str, public_id: str | None, system_id: str | None) -> None:
        # Its entities could expand a small file to any size.
        raise ValueError("it has a <!DOCTYPE ...> declaration: take that out")


def read_xml(path: PathLike, *, max_bytes: int = MAX_BYTES) -> Element:
    """Return the root element of an XML file. One that is missing, malformed or past a limit is refused."""
    file, parser = user_path(path), XMLParser(target=_LimitedTree())
    try:
        if file.stat().st_size > max_bytes:
            raise ValueError(f"it is larger than {max_bytes >> 20} MB")
        with file.open("rb") as opened:
            while piece := opened.read(_PIECE_BYTES):
                parser.feed(piece)
        return parser.close()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ParseError as error:
        raise InputError(f"cannot read {path}, which is not well-formed XML: {error}") from None
    except (ValueError, LookupError) as error:  # LookupError is for an unknown encoding
        raise InputError(f"cannot read {path}: {error}") from None
