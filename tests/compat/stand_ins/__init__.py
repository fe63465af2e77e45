"""Small programs with the protocols of the tools that Onward replaces."""

import shutil
from pathlib import Path

from tests.faults import stand_ins


def install(lab, **names):
    """Copy stand-ins into the lab under the given names, with the module that they share."""
    stand_ins.install(lab)
    for source, target in names.items():
        shutil.copy(Path(__file__).with_name(f"{source}.py"), lab.folder / target)
