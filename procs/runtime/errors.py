"""Failures that end a command with a message and no traceback."""


class Failure(Exception):
    """The message names the cause and the fix."""

    exit_status = 1


class UsageError(Failure):
    """A setting or an argument is wrong."""

    exit_status = 2
