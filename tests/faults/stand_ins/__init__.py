"""What small programs that save their own checkpoints need, and how to make faults strike them."""

import shutil
from pathlib import Path


def install(lab):
    """Copy the module that the programs share into the lab."""
    shutil.copy(Path(__file__).with_name("files.py"), lab.folder)


def arm(lab, *faults):
    for fault in faults:
        (lab.folder / f"fault-{fault}").touch()
