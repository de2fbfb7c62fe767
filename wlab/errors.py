"""The errors that users see. Each message names the value at fault and the way out."""


class WlabError(Exception):
    """Base of every error that wlab raises on purpose."""

    exit_status = 1


class Refused(WlabError):
    """The request was understood and turned down. Nothing has changed."""


class UsageError(WlabError):
    """The request is malformed, whatever the state of the run."""

    exit_status = 2


class NoServer(WlabError):
    """Nothing answers at the address, or the server went away."""

    exit_status = 3
