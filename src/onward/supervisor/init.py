"""Does the work of init where Onward is process 1, as it often is in a container."""

import os
import signal
import sys


def fork_if_init() -> None:
    """Return in a child if this is process 1, which stays behind to reap orphans.

    The loader workers of each killed attempt become children of process 1, and remain zombies until
    it waits for them. The supervisor cannot wait for just any child, as that would take its own
    children's exit codes from it. Process 1 passes signals on, and exits as the supervisor does.
    """
    if os.getpid() != 1:
        return
    sys.stdout.flush()
    awaited = signal.valid_signals()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if not (supervisor := os.fork()):
        os.setsid()  # Or one Ctrl-C would reach it twice: from the terminal, and passed on.
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return
    while True:
        number = signal.sigwait(awaited)
        if number not in (signal.SIGCHLD, signal.SIGTSTP):  # No shell is there to continue it.
            os.kill(supervisor, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == supervisor:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)
