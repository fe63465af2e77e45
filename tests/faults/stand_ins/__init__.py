"""Small programs with the protocols of the tools that Onward replaces."""

import shutil
from pathlib import Path


def install(lab, **names):
    """Copy stand-ins into the lab under the given names, with the module that they share."""
    for source, target in {"files": "files.py", **names}.items():
        shutil.copy(Path(__file__).with_name(f"{source}.py"), lab.folder / target)


def arm(lab, *faults):
    for fault in faults:
        (lab.folder / f"fault-{fault}").touch()
