"""How a command that runs until told to stop is told."""

import os
import signal


def stop_pipe() -> int:
    """Becomes readable upon a signal to stop, whichever thread the kernel gave it to."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    return reader
