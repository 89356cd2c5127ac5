"""Every failure that a user sees. Each message gives the cause and the remedy."""


class LeasedError(Exception):
    """The base of leased's errors. `exit_status` is what `leased` and `leasectl` exit with."""

    exit_status = 1


class BadInput(LeasedError, ValueError):
    """A value, file or message is malformed."""

    exit_status = 2


class TooBig(LeasedError):
    """No card of this host could ever hold the request."""

    exit_status = 65


class Unreachable(LeasedError):
    """The daemon does not answer."""

    exit_status = 69


class NoDriver(LeasedError):
    """There is no NVIDIA driver, or no GPU."""

    exit_status = 72


class CannotStart(LeasedError):
    """The daemon cannot have its socket, state folder or port."""

    exit_status = 73


class Refused(LeasedError):
    """The wait ended without a lease: a time limit, a deadlock, a lost card or a cancellation."""

    exit_status = 75


class Denied(LeasedError):
    """The caller lacks the right, or is over a limit."""

    exit_status = 77


BY_NAME = {kind.__name__: kind for kind in LeasedError.__subclasses__()}


def other_protocol(client: int, daemon: int) -> str:
    """Word the error for a client and a daemon whose protocols differ, with the upgrade step."""
    step = (
        "Upgrade leased where this job runs"
        if client < daemon
        else "Upgrade the daemon's leased, and restart it: sudo systemctl restart leased. "
        "A daemon of your own leaves by itself after five idle minutes"
    )
    return f"this client speaks protocol {client}, and the daemon {daemon}. {step}."
