"""Closes the groups that a program has not destroyed, when its process ends.

That must happen after the program's own exit handlers, which may still use a group, and before the
interpreter shuts down, since a future's callbacks need it.
"""

import atexit
import functools
import multiprocessing
import multiprocessing.util
import sys

from tandem.torch import _native


class _CloseWhenDropped:
    def __del__(self) -> None:
        _native.close_all()


@functools.cache
def close_groups_at_exit(pid: int) -> None:
    """Arranges that for the process `pid`, which is this one. A forked child calls it again."""
    if multiprocessing.parent_process() is not None:
        # A child of multiprocessing may end without running the handlers of atexit.
        multiprocessing.util.Finalize(None, _native.close_all, exitpriority=-sys.maxsize)
    else:
        # atexit calls the oldest handler last, but drops their arguments only after calling all.
        atexit.register(lambda argument: None, _CloseWhenDropped())
