"""A simulated accelerator, `sim`, on which the tests run the lines that a GPU would run.

It is a PrivateUse1 backend (`sim.cpp`) with two devices. `torch.accelerator`, `torch.Stream` and
`torch.Event` work on it, and `torch.sim` (`backend.py`) has the names of `torch.cuda`. As on CUDA:

- Each device has its own generator and memory, and tensors of different devices do not mix.
- A process that is forked after the device has started cannot use it.
- A non-blocking copy into pinned memory (`pin_memory=True`, or `torch.sim.cudart()`) arrives only
  once it is waited for, or polled twice. On a side stream it also reads its source only then, so
  a missing fence gives torn data; so does a source that is freed without `record_stream`.

Torch takes one accelerator for a process's whole life, so these tests have a pytest to themselves:

    pytest tests/device/test_x.py          # any paths in this folder alone
    pytest --sim tests/loop/test_x.py      # other tests, on this device

There the fixtures `start` and `scripts` train on `sim:0`, and every child process that imports
torch has the device too, as under `onward run`. An ordinary pytest passes over this folder, and
`tests/test_on_device.py` runs it in a child. A test may use:

    with torch.sim.counting() as counts:   # counts.waits, counts.launches, counts.peak (bytes)
        ...
    with torch.sim.capped(size):           # allocations beyond it raise OutOfMemoryError
        ...

A *wait* is where CUDA would hold the host up: `item`, a result whose size depends on values, any
`synchronize`, a blocking copy to or from the host, and any copy to pageable memory. A *launch* is
a copy, or an operator that computes; a `_foreach` one counts for each tensor if their types differ.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
_SOURCE = FOLDER / "sim.cpp"


def build():
    """Compile the backend unless that has been done, and return the library's path."""
    version = importlib.metadata.version("torch")
    key = hashlib.sha256(_SOURCE.read_bytes() + version.encode()).hexdigest()[:16]
    library = Path(sys.prefix, "var", "onward-sim", f"{key}.so")
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    torch, partial = Path(importlib.util.find_spec("torch").origin).parent, f"{library}.partial"
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", _SOURCE]
            linking = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", "-o", partial]
            subprocess.run([*command, *linking], check=True, timeout=600)
            os.replace(partial, library)
    return library


def install():
    """Give the device to this process and to its children, as a backend's package would.

    Torch finds it by the entry point in `plugin/`, when it is imported.
    """
    assert "torch" not in sys.modules, "torch was imported before the device was installed"
    build()
    paths = [str(FOLDER / "plugin"), str(FOLDER.parents[1])]
    sys.path += paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), *paths]))


def default_device():
    """Return the device that this process's tests train on."""
    return "sim" if str(FOLDER / "plugin") in sys.path else "cpu"
