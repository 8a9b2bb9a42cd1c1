"""Failures that a user can act on. Each message names its cause and needs no traceback."""


class MagnitudeError(Exception):
    """Base of every expected failure."""


class CheckpointError(MagnitudeError):
    """A model is missing, damaged or inconsistent."""


class UnsupportedError(MagnitudeError):
    """A model or device needs something that no installed plugin provides."""


class OptionError(MagnitudeError, ValueError):
    """An engine option has a value that cannot be used."""


class InsufficientMemoryError(MagnitudeError):
    """A model or a request does not fit in the memory allowed."""


class BusyError(MagnitudeError):
    """The queue is full. The same request may succeed later."""


class RequestError(MagnitudeError, ValueError):
    """A request is malformed. `param` names the field at fault, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflowError(RequestError):
    """A prompt leaves no room in the context. Agents match this wording to start compacting."""

    def __init__(self, tokens: int, maximum: int) -> None:
        super().__init__(f"prompt is too long: {tokens} tokens > {maximum} maximum")
        self.tokens = tokens
        self.maximum = maximum
