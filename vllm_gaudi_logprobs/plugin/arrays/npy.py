"""Arrays as base64 `.npy`, which is how vLLM's own array fields travel."""

import base64
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

# In bytes. The server buffers about this much for each client that has stopped reading.
_ENCODED_AT_ONCE = 3 * 2**14


def header(blocks: Sequence[NDArray[Any]]) -> bytes:
    """Of the file of the blocks' concatenation. Their bytes follow it."""
    shape = (sum(map(len, blocks)), *blocks[0].shape[1:])
    fields = {"descr": blocks[0].dtype.str, "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()


def cut(block: NDArray[Any], nbytes: int = _ENCODED_AT_ONCE) -> Iterator[NDArray[Any]]:
    """Views of about that size, of whole rows."""
    step = max(1, nbytes // max(1, block[:1].nbytes))
    return (block[first : first + step] for first in range(0, len(block), step))


def to_base64(parts: Iterable[bytes]) -> Iterator[bytes]:
    """An empty part gives a step too, in which the caller can pause."""
    held = b""  # base64 takes three bytes at a time
    for part in parts:
        for first in range(0, len(part) or 1, _ENCODED_AT_ONCE):
            held += part[first : first + _ENCODED_AT_ONCE]
            whole = len(held) - len(held) % 3
            yield base64.b64encode(held[:whole])
            held = held[whole:]
    yield base64.b64encode(held)


def parse_integers(text: str) -> NDArray[Any]:
    """Raises `ValueError` for anything else. Unlike `np.load`, it allocates nothing on trust."""
    try:
        data = base64.b64decode(text, validate=True)
        file = io.BytesIO(data)
        is_first = npy_format.read_magic(file) == (1, 0)
        read = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
        shape, is_fortran, dtype = read(file)
    except Exception as error:  # the header is Python source, so it can raise nearly anything
        raise ValueError("it is not a base64 .npy array") from error
    if dtype.kind not in "iu":
        raise ValueError(f"its dtype must be an integer type, not {dtype.name}")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(data) - file.tell():
        raise ValueError("its data does not have the size that its header claims")
    flat = np.frombuffer(data, dtype, offset=file.tell())
    try:
        return flat.reshape(shape, order="F" if is_fortran else "C")
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError("its header claims a shape that no array can have") from error
