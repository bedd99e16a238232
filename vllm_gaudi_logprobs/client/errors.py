"""Why there are no scores. The commands tell these apart; a trainer catches `ScoringError`."""

from ..errors import ScoringError


class CannotRun(ScoringError):
    """There can be no result. The message names the cause."""


class Unscorable(CannotRun):
    """One prompt or document has no scores, but others may still get theirs."""


class Malformed(CannotRun):
    """An answer has the wrong entries, whatever their values."""


class HttpFailure(CannotRun):
    """The server answered with an HTTP error."""

    def __init__(self, message: str, status: int = 0) -> None:  # pickle passes only the message
        super().__init__(message)
        self.status = status


class RequestFailure(HttpFailure, Unscorable):
    """The server is alive, and the error is about this one request."""
