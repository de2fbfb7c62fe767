"""The errors that users see. Each message names the value at fault and the way out."""


class WlabError(Exception):
    """Base of every error that wlab raises on purpose.

    `code` says what went wrong, for programs: it stays the same when the message is reworded. docs/errors.md lists
    the codes.
    """

    exit_status = 1
    code = "error"

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        if code:  # a server of an earlier release sends none
            self.code = code


class Refused(WlabError):
    """The request was understood and turned down. Nothing has changed."""

    code = "refused"


class UsageError(WlabError):
    """The request is malformed, whatever the state of the run."""

    exit_status = 2
    code = "bad_usage"


class NoServer(WlabError):
    """Nothing answers at the address, or the server went away."""

    exit_status = 3
    code = "no_server"
