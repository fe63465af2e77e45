"""How long `make demo` takes after installing, against `python -c "import torch"`.

The two take turns. The demo is the two commands that make then runs, with its runs put elsewhere.
"""

import tempfile
from pathlib import Path

from benchmarks.measuring import against, heading, median, row, seconds

ROUNDS, IMPORTS = 4, 3
SOURCE = Path(__file__).parents[1] / "src"


def main():
    demos, imports = [], []
    for _ in range(ROUNDS):
        imports.append(median(seconds("-c", "import torch") for _ in range(IMPORTS)).value)
        with tempfile.TemporaryDirectory() as root:
            compiling = seconds("-m", "compileall", "-q", SOURCE)
            demos.append(compiling + seconds("-m", "onward", "demo", "--root", root))
    heading()
    row("`make demo`, against `import torch`", against(demos, imports, ".1f"))


if __name__ == "__main__":
    main()
