import os
import re

from onward.report.outlet import Outlet


def test_a_reader_that_is_far_behind_gets_the_newest_output_and_is_told_of_the_gap():
    reading, writing = os.pipe()
    outlet = Outlet(writing)
    for number in range(20):
        outlet.write(b"<%d>".ljust(1 << 20) % number)
    outlet.write(b"end")
    assert not outlet.wait(0)

    with open(reading, "rb", buffering=0) as pipe:
        chunks = [b""]
        while not chunks[-1].endswith(b"end"):
            chunks.append(pipe.read(1 << 20))
    assert outlet.wait(60)
    os.close(writing)

    before, _, after = b"".join(chunks).partition(b"was not read in time")
    assert len(re.findall(rb"<\d+>", before)) <= 1
    assert re.findall(rb"<(\d+)>", after)[-14:] == [b"%d" % n for n in range(6, 20)]
