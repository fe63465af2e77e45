"""The writer's process, killed and stopped in the middle of a file."""

import contextlib
import os
import signal
import threading

import psutil
import pytest

from onward.store.checkpoints import file_checksum
from onward.store.slots import map_file
from onward.store.writer import WriterProcess
from tests.faults.harness import wait_for

CONTENT = bytes(range(256)) * 4096


@pytest.fixture
def said():
    return []


@pytest.fixture
def writer(said):
    with contextlib.closing(WriterProcess(said.append)) as writer:
        yield writer


@pytest.fixture
def content(tmp_path):
    (tmp_path / "slot").write_bytes(CONTENT)
    return map_file(tmp_path / "slot")


def process():
    children = psutil.Process().children()
    return next(child for child in children if "store.writer" in " ".join(child.cmdline()))


@pytest.mark.parametrize("kills", [1, 3])
def test_a_file_whose_writer_is_killed_is_written_again(tmp_path, writer, content, said, kills):
    target = tmp_path / "state"
    os.mkfifo(target)  # A writer stays in the middle of it, as the content does not fit.

    def kill():
        for number in range(1, kills + 1):
            with target.open("rb") as half_written:
                half_written.read(1)
                target.unlink()
                if number < kills:
                    os.mkfifo(target)
                process().kill()
                wait_for(lambda number=number: len(said) == number)

    threading.Thread(target=kill, daemon=True).start()
    entry = writer.write(target, content)

    assert said == ["the checkpoint writer was killed by SIGKILL; writing state again"] * kills
    assert target.read_bytes() == CONTENT
    assert list(entry.values()) == [len(CONTENT), file_checksum(target)]


def test_one_writer_comes_through_errors_stop_signals_and_sigstop(tmp_path, writer, content, said):
    with pytest.raises(FileNotFoundError):
        writer.write(tmp_path / "no folder" / "state", content)
    first = process()
    for number in (signal.SIGTERM, signal.SIGUSR2, signal.SIGSTOP):
        first.send_signal(number)
    writer.write(tmp_path / "state", content)

    assert (tmp_path / "state").read_bytes() == CONTENT
    assert process() == first
    assert not said
