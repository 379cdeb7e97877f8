"""Net files: safetensors, which holds no code, with a format version and a checksum."""

import functools
import hashlib
import json
import os
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from simcal.errors import InputError
from simcal.files import PathLike, user_path, write_whole
from simcal.nets.network import Network

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent / "shipped"
MAX_BYTES = 2**28


def _contents(net: Network) -> tuple[dict[str, np.ndarray], str]:
    tensors = {f"array.{name}": array for name, array in net.arrays.items()}
    for i, (matrix, bias) in enumerate(zip(net.matrices, net.biases, strict=True)):
        tensors |= {f"matrix.{i}": matrix, f"bias.{i}": bias}
    header = json.dumps({"activations": net.activations, "about": net.about}, sort_keys=True)
    return {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}, header


def _checksum(tensors: dict[str, np.ndarray], header: str) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.shape}{tensor.dtype}".encode() + tensor.tobytes())
    return digest.hexdigest()


def net_hash(net: Network) -> str:
    return _checksum(*_contents(net))


def check_target(path: PathLike, overwrite: bool) -> None:
    """Refuse a path that `save_net` could not write, so that a command can fail before it trains."""
    if (path := user_path(path)).is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} exists: choose another name, or ask to overwrite a file")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"the folder {path.parent} is missing or cannot be written to")


def save_net(net: Network, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a `Network` to `path` as safetensors. The file appears whole or not at all.

    An existing file is replaced only with `overwrite`.
    """
    check_target(path, overwrite)
    tensors, header = _contents(net)
    metadata = {"simcal_net": str(FORMAT_VERSION), "header": header, "sha256": _checksum(tensors, header)}
    write_whole(path, safetensors.numpy.save(tensors, metadata))


def load_net(path: PathLike) -> Network:
    """Read the `Network` that `save_net` wrote to `path`. A damaged file or another format is refused."""
    if not (path := user_path(path)).is_file():
        raise InputError(f"there is no net file {path}")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size:,} bytes, and a net file at most {MAX_BYTES:,}")
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(f"{path} is truncated, or is not a simcal net file: {error}") from None
    if (version := metadata.get("simcal_net")) != str(FORMAT_VERSION):
        found = f"has net format {version}" if version else "is not a simcal net file"
        raise InputError(f"{path} {found}; this simcal reads net format {FORMAT_VERSION}")
    if _checksum(tensors, metadata.get("header", "")) != metadata.get("sha256"):
        raise InputError(f"{path} was altered or damaged: its checksum does not match")
    header = json.loads(metadata["header"])
    matrices, biases = (
        [tensors[f"{part}.{i}"] for i in range(len(header["activations"]))] for part in ("matrix", "bias")
    )
    arrays = {
        name.removeprefix("array."): array for name, array in tensors.items() if name.startswith("array.")
    }
    return Network(matrices, biases, header["activations"], arrays, header["about"])


@functools.cache
def shipped(name: str) -> Network:
    """Read the net of this name that comes with simcal."""
    return load_net(SHIPPED / f"{name}.safetensors")


def shipped_hashes() -> dict[str, str]:
    return {file.stem: net_hash(shipped(file.stem)) for file in sorted(SHIPPED.glob("*.safetensors"))}
