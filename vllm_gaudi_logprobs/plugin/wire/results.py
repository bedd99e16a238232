"""How the array route's result travels from the engine to the API server, with few copies.

The engine's buffers go straight into vLLM's message, and the API server reads them in place there.
"""

from typing import Any

import numpy as np

from ...scoring.rows import Rows

_BLOCK_BYTES = 2**30  # msgpack cannot hold 4 GiB in one item

Packed = list[list[tuple[str, tuple[int, ...], Any]]]  # by block and part: dtype, shape, bytes


def pack(rows: Rows) -> Packed:
    from msgspec.msgpack import Ext
    from vllm.v1.serial_utils import CUSTOM_TYPE_RAW_VIEW  # vLLM decodes it as a memoryview

    def raw(flat: Any) -> Ext:
        return Ext(CUSTOM_TYPE_RAW_VIEW, flat)

    step = _BLOCK_BYTES // max(part.shape[1] * part.itemsize for part in rows)
    blocks = [rows.cut(first, step) for first in range(0, len(rows.ranks) or 1, step)]
    return [[(part.dtype.str, part.shape, raw(part.ravel())) for part in block] for block in blocks]


def unpack(packed: Packed) -> list[Rows]:
    """Consecutive blocks of rows; there is at least one."""
    views: list[memoryview] = [view for block in packed for _, _, view in block]
    # A view keeps the step's whole message alive. If much of that is other requests' results,
    # take a copy, or one slow client would hold on to them all.
    is_shared = memoryview(views[0].obj).nbytes > 1.25 * sum(view.nbytes for view in views)
    return [
        Rows._make(
            np.frombuffer(bytes(view) if is_shared else view, dtype).reshape(shape)
            for dtype, shape, view in block
        )
        for block in packed
    ]
