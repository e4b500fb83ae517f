"""How a process ended, from its exit status: negative for a signal."""

import signal

UNKNOWN_STATUS = -255  # no signal has this number


def status_in_words(status: int) -> str:
    if status == UNKNOWN_STATUS:
        return "it is gone"
    return f"it died of {signal_name(-status)}" if status < 0 else f"it exited with status {status}"


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"
