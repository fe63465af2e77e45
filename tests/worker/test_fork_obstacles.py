"""What stands in the way of a late template. Each case has a process of its own."""

import pytest

from tests.scripts.forks import Scripts

SCRIPT = """
import ctypes, mmap, multiprocessing, signal, socket, subprocess, threading
from onward.worker import fork_obstacles as obstacles
from onward.worker.start import end_current_run

end_current_run()  # With no supervisor, its threads write files in this process.
kept, before = [], obstacles.Holdings.now()
{set_up}
found = obstacles.obstacle_in_set_up(before, obstacles.Holdings.now())
report(found or obstacles.obstacle_in_libraries(before))
"""
NATIVE_THREAD = """
libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
libc.pthread_create(ctypes.byref(thread), None, libc.pause, None)
"""


@pytest.mark.parametrize(
    ("set_up", "obstacle"),
    [
        ("kept += [open(__file__), open('/dev/urandom'), multiprocessing.Lock()]", None),
        ("open('log', 'w').close(); subprocess.run(['true'])", None),
        ("kept += [numpy.memmap(__file__, mode='r')]", None),
        ("kept += [open('log', 'a')]", "/log for writing"),
        ("kept += [socket.socket()]", "opens a socket"),
        ("os.pipe()", "opens pipe"),
        ("kept += [open('/proc/self/statm')]", "opens /proc/"),
        ("kept += [subprocess.Popen(['true'])]", "starts a child process"),
        ("signal.alarm(999)", "sets a timer"),
        ("kept += [mmap.mmap(-1, 8)]", "as shared memory"),
        ("kept += [torch.ones(1).share_memory_()]", "for writing"),
        ("import psutil; kept += [psutil.Process()]", "keeps a psutil.Process"),
        (NATIVE_THREAD, "has a library start threads"),
    ],
)
def test_what_a_fork_would_share_or_lack_is_named(tmp_path, set_up, obstacle):
    outcome = Scripts(tmp_path).run(SCRIPT.format(set_up=set_up))

    (found,) = outcome.report
    assert obstacle in found if obstacle else found is None
