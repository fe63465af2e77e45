import json
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# One fork writes to a small and to a large buffer. Its sibling then counts the faults of doing so.
SCRIPT = """
import json, mmap, os, resource, signal
from onward.worker.working_set import fault_in_like

def pages(count):
    buffer = mmap.mmap(-1, (1 + count) * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_NOHUGEPAGE)
    buffer.write(b"a" * len(buffer))
    return buffer

def faults_to_write(buffer):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for offset in range(mmap.PAGESIZE, len(buffer), mmap.PAGESIZE):  # The first keeps them apart.
        buffer[offset] = 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

buffers = {"small": pages(200), "large": pages(2000), "unused": pages(200)}
if not (running := os.fork()):
    faults_to_write(buffers["small"]), faults_to_write(buffers["large"])
    os.kill(os.getpid(), signal.SIGSTOP)
os.waitpid(running, os.WUNTRACED)
if not (spare := os.fork()):
    list(fault_in_like(running))
    assert all(set(buffer[:]) == {ord("a")} for buffer in buffers.values())
    print(json.dumps({name: faults_to_write(b) for name, b in buffers.items()}), flush=True)
    os._exit(0)
os.waitpid(spare, 0)
os.kill(running, signal.SIGKILL)
os.waitpid(running, 0)
assert not list(fault_in_like(running))
"""


def test_a_spare_copies_the_small_pages_of_its_sibling_and_leaves_tensors_shared(lab):
    faults = json.loads(lab.python(lab.write("forks.py", SCRIPT)).finish())
    assert faults["small"] < 20
    assert faults["large"] >= 2000 and faults["unused"] >= 200
