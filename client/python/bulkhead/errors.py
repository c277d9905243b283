"""The ways in which a request can end without a result."""

from bulkhead.job_pb2 import Outcome


class Error(Exception):
    """The base of all that this package raises for a request."""

    outcome: Outcome | None = None  # with its attempts, if a server ended the job


class Invalid(Error):
    """The request is wrong: no worker could do it."""


class Declined(Error):
    """This worker cannot do the call; another may."""

    def __init__(self, message: str, reason: int = 0, need_bytes: int = 0) -> None:
        super().__init__(message)
        self.reason = reason  # a stage_pb2.DeclineReason
        self.need_bytes = need_bytes


class Cancelled(Error):
    """The work was cancelled before it ended."""


class Lost(Error):
    """The other side is not running, has exited, or stayed silent for too long."""


class Unavailable(Error):
    """The server cannot take the job now. Trying again may help."""


class Busy(Unavailable):
    """The server's queue is full."""


class Expired(Error):
    """The job's deadline, or the server's, has passed."""


class Failed(Error):
    """Every worker that might run a stage declined or died. Trying again will not help."""
