"""Failures whose message is meant for the user, without a traceback."""


class AliquotError(Exception):
    exit_status = 1


class InputError(AliquotError):
    """Bad usage or unreadable input. The message names the file, the place in it and the cause."""

    exit_status = 2
