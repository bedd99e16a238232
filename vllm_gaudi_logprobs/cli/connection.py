"""The connection lives in `client`."""

from ..client.connection import _PAUSES, Connection
from ..client.errors import HttpFailure, RequestFailure

__all__ = ["_PAUSES", "Connection", "HttpFailure", "RequestFailure"]
