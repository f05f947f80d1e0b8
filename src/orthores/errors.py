"""The error that the command line shows as one message, without a traceback."""

__all__ = ["InputError"]


class InputError(ValueError):
    """A setting or a file is wrong. The message names it and the cause."""
