"""The ways in which a request can end without a result."""


class Error(Exception):
    """The base of all that this package raises for a request."""


class Invalid(Error):
    """No worker could do this."""


class Declined(Error):
    """This worker cannot do the call; another may."""

    def __init__(self, message: str, reason: int = 0, need_bytes: int = 0) -> None:
        super().__init__(message)
        self.reason = reason  # a stage_pb2.DeclineReason
        self.need_bytes = need_bytes


class Cancelled(Error):
    """The work was cancelled before it ended."""


class Lost(Error):
    """The other side exited, or stayed silent for too long."""
