"""Stops the private Redis when the last process of its broker has gone, however that one ended.

Redis inherits the reading end of a pipe, and the broker and its workers hold the writing end. When the
last of them closes it, the kernel signals Redis. A parent-death signal would come too early, since
the workers of a killed supervisor still need Redis to requeue their messages.
"""

import fcntl
import os
import signal
import sys

# Redis syncs and exits on this signal or on SIGTERM. See process.py for why it never hears SIGTERM.
STOP_SIGNAL = signal.SIGINT


class Lifeline:
    def __init__(self) -> None:
        self.redis_end, self.broker_end = os.pipe()

    def tie_as_redis(self) -> None:
        """For the child process to call just before it becomes Redis."""
        if sys.platform == "linux":  # elsewhere the signal cannot be chosen, and the next broker stops it
            fcntl.fcntl(self.redis_end, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self.redis_end, fcntl.F_SETSIG, STOP_SIGNAL)
            fcntl.fcntl(self.redis_end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        os.close(self.redis_end)
        os.close(self.broker_end)
