"""A claim that is sent ahead, over a real socket to a real store."""

import contextlib
import threading
from multiprocessing import Pipe

import pytest

from onward.protocol.store_api import Claim, OneWayRequest, StoreClient, dispatch
from onward.runs.paths import STATE_FILE
from onward.store.memory_files import HAS_MEMORY_FILES
from onward.store.slots import Snapshot
from tests.faults.harness import wait_for
from tests.store.test_snapshots import fill, open_store, state_file

pytestmark = pytest.mark.skipif(not HAS_MEMORY_FILES, reason="needs memory files")


class Served:
    """A client whose store has a snapshot of step 3. `claims` are those that came after it."""

    def __init__(self, store):
        (self.connection, theirs), self.store, self.claims = Pipe(), store, []
        self.thread = threading.Thread(target=self._serve, args=[theirs])
        self.thread.start()
        self.client = StoreClient(self.connection)

    def _serve(self, connection):
        with connection, contextlib.suppress(EOFError):
            while request := connection.recv():
                answer = dispatch(request, self.store)
                if isinstance(request, Claim):
                    self.claims.append(request)
                if not isinstance(request, OneWayRequest):
                    connection.send(answer)

    def take(self, step):
        content = state_file(step)
        fill(self.client.claim({STATE_FILE: len(content)}, False, True), {STATE_FILE: content})
        self.client.publish(Snapshot(step, 0, 0), False)
        assert self.client.flush() is None

    def newest(self):
        return self.client.newest().files[STATE_FILE].read_bytes()


@pytest.fixture
def served(tmp_path):
    folder, store = open_store(tmp_path)
    served = Served(store)
    served.take(3)
    served.claims.clear()
    yield served
    served.connection.close()
    served.thread.join()
    store.close()
    folder.close("stopped")


@pytest.mark.parametrize(("step", "claims"), [(6, 1), (7, 2)], ids=["same size", "grown"])
def test_it_serves_the_snapshot_or_gives_way_to_one_of_the_right_size(served, step, claims):
    with served.client.about_to_claim():
        wait_for(lambda: served.claims)
        served.take(step)
    assert len(served.claims) == claims
    assert served.newest() == state_file(step)


def test_its_answer_is_not_taken_for_another_s(served):
    with served.client.about_to_claim():
        assert served.newest() == state_file(3)
    with pytest.raises(ZeroDivisionError), served.client.about_to_claim():
        raise ZeroDivisionError
    assert len(served.claims) == 2
    assert not served.connection.poll()
    assert served.newest() == state_file(3)


def test_the_only_slot_is_not_claimed_ahead(served):
    served.store.keep_one_slot()
    served.take(6)
    with served.client.about_to_claim():
        assert served.newest() == state_file(6)
    assert len(served.claims) == 1
