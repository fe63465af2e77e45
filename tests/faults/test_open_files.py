"""What a script writes to a file that it never closes."""

import gzip

SCRIPT = """
import gzip
import onward

early = open("early.txt", "w")
run = onward.start()
late, packed = open("late.txt", "w"), gzip.open("packed.gz", "wt")


def note(step):
    for file in (early, late, packed):
        file.write(str(step))


for step in run.steps(3):
    note(step)
"""


def test_a_forked_attempt_writes_them_out_at_its_end(lab):
    lab.onward("run", "--device", "cpu", lab.write("train.py", SCRIPT)).finish()

    assert (lab.folder / "early.txt").read_text() == (lab.folder / "late.txt").read_text() == "012"
    assert gzip.decompress((lab.folder / "packed.gz").read_bytes()) == b"012"
