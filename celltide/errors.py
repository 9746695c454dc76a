"""Errors whose message is meant for the user."""


class CelltideError(Exception):
    """An error that the user can correct. The message names the cause and the position."""


class ConfigurationError(CelltideError):
    """A setting, a secret key, or a server's configuration is missing, invalid or in conflict."""


class InvalidArgumentError(CelltideError):
    """An argument of a command, a method or a request is invalid."""


class InvalidInputError(CelltideError):
    """An input file, mapping or reference table cannot be read unambiguously."""


class OutputError(CelltideError):
    """An output file or a temporary file cannot be written."""


class InvalidStateError(CelltideError):
    """The operation is not possible in the namespace's current state."""


class FencedError(CelltideError):
    """A commit was rejected whole: the writer no longer owns what it tried to change."""


class StoreUnreachable(CelltideError):
    """The store did not respond, or rejected a write. A commit may or may not have been applied."""


class NoDataYet(CelltideError):
    """The question is valid, but nothing has been ingested or published that answers it."""


class UnknownArea(CelltideError):
    """No area or zone has this name or covers this point."""

    def __init__(self, message: str, area: str | None = None) -> None:
        """`area` is the name that was looked up, or None for a point."""
        super().__init__(message)
        self.area = area


class UnknownSubscriber(CelltideError):
    """The window holds no record of this subscriber."""


class JobFailedError(CelltideError):
    """A model job failed. The other jobs have published their results."""


class NotDurableError(CelltideError):
    """A crash could still undo committed writes. They were made by ``since_s``, on the store's clock."""

    def __init__(self, message: str, since_s: int) -> None:
        super().__init__(message)
        self.since_s = since_s
