"""Running what may crash in a copy of this process, which starts far sooner than a new one."""

import faulthandler
import os
import warnings


def succeeds(action):
    """Whether it returns, rather than raising or ending the process. What it prints is dropped."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, whose locks the child never takes
        child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] == 0
    try:
        faulthandler.disable()
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        action()
        os._exit(0)
    finally:
        os._exit(1)
