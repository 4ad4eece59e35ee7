"""Running an action in a child process, and killing it at a chosen rename."""

import itertools
import os
import signal
import traceback
from pathlib import Path


def run_in_child(action):
    """Run `action` in a forked process, and return its exit status: negative for a signal."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def kill_at_rename(rename_index, action):
    """Kill `action` at rename number `rename_index`. Return False if it finished before that."""

    def run_until_killed():
        counter, original_replace = itertools.count(), Path.replace

        def replace_or_kill(source, target):
            if next(counter) == rename_index:
                os.kill(os.getpid(), signal.SIGKILL)
            return original_replace(source, target)

        Path.replace = replace_or_kill
        action()

    status = run_in_child(run_until_killed)
    assert status in (0, -signal.SIGKILL)
    return status != 0
