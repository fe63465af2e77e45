"""The stores' conditional writes, and the lease that rests on them."""

import http.server
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from onward.config.settings import tidy
from onward.errors import OnwardError, UsageError
from onward.mirror import lease
from onward.mirror.bucket import Conflict, Unreachable
from onward.mirror.cloud import cause_in
from onward.mirror.connect import folder_of, open_bucket
from onward.mirror.index import Piece
from onward.mirror.lease import Lease, LeaseLost, parse_head
from onward.mirror.mirror import Mirror
from onward.mirror.transfer import go_on
from tests.faults.s3_server import KEY, client_environment, free_ports


def taken(url, bucket=None, said=None):
    held = Lease(bucket or open_bucket(url), url)
    held.take((said if said is not None else []).append, go_on)
    return held


def head_of(url):
    return parse_head(open_bucket(url).read("head"), url)


def test_of_writers_that_race_for_each_version_one_wins(url):
    bucket, together = open_bucket(url), threading.Barrier(6)

    def race(content, tag):
        together.wait()
        try:
            return content, bucket.swap("head", content, tag)
        except Conflict:
            return None

    tag = None
    with ThreadPoolExecutor(6) as pool:
        for turn in range(3):
            contents = [f"{turn} {number}".encode() for number in range(6)]
            ((content, tag),) = filter(None, pool.map(race, contents, [tag] * 6))
            assert bucket.read("head").content == content


def test_a_writer_that_pauses_in_a_folder_cannot_win_a_number_that_was_cleared(
    folder_url, monkeypatch
):
    bucket, link = open_bucket(folder_url), os.link
    first = bucket.swap("head", b"first", None)

    def late(*paths):
        monkeypatch.undo()
        tag = first
        for _ in range(5):
            tag = bucket.swap("head", b"theirs", tag)
        link(*paths)

    monkeypatch.setattr(os, "link", late)
    with pytest.raises(Conflict):
        bucket.swap("head", b"late", first)
    assert bucket.read("head").content == b"theirs"


def test_a_live_holder_keeps_others_out_and_one_that_lets_go_does_not(url):
    holder, said = taken(url), []

    with pytest.raises(UsageError, match=f"in use by process {os.getpid()} on"):
        Lease(open_bucket(url), url).take(said.append, holder.renew)
    holder.release()
    taken(url, said=said)

    assert len(said) == 1
    assert head_of(url).turn == 2


def test_a_silent_holder_is_replaced_and_can_then_write_nothing(url, monkeypatch):
    assert lease.LASTS + 10 < 60
    monkeypatch.setattr(lease, "LASTS", 0.2)
    late = taken(url)
    late.commit(Piece("1-1", "a"))

    taken(url).commit(Piece("2-1", "b"))

    for write in (late.renew, late.release, lambda: late.commit(Piece("1-2", "c"))):
        with pytest.raises(LeaseLost):
            write()
    assert [index.label for index in head_of(url).indexes] == ["2-1", "1-1"]


def test_a_lease_that_ran_out_long_ago_is_not_waited_for(folder_url):
    taken(folder_url)
    os.utime(folder_of(folder_url) / "head/1", (0, time.time() - lease.LASTS - 1))
    said = []

    assert taken(folder_url, said=said).head.turn == 2
    assert not said


def test_a_write_whose_answer_was_lost_is_not_taken_for_another_holders(url, monkeypatch):
    bucket = open_bucket(url)
    holder, swap = taken(url, bucket), bucket.swap

    def unanswered(*arguments):
        swap(*arguments)
        raise Unreachable("no answer")

    with monkeypatch.context() as patch, pytest.raises(Unreachable):
        patch.setattr(bucket, "swap", unanswered)
        holder.commit(Piece("1-1", "a"))
    holder.commit(Piece("1-2", "b"))

    assert head_of(url).indexes[0].label == "1-2"


def test_a_mirror_without_its_head_is_not_empty(url):
    open_bucket(url).put("files/run.json@1-1", b"{}")

    with pytest.raises(OnwardError, match="holds the files of a run, but not its `head`"):
        taken(url)


def refusal(url):
    with pytest.raises(OnwardError) as caught:
        Mirror(url, print, go_on).open()
    return caught.value.exit_code, str(caught.value)


def test_a_disk_that_is_not_mounted_is_not_an_empty_mirror(tmp_path):
    code, text = refusal(f"file://{tmp_path}/unmounted/run")

    assert code == 2 and f"there is no folder {tmp_path}/unmounted" in text
    assert not os.listdir(tmp_path)


@pytest.mark.system
def test_a_missing_bucket_and_wrong_keys_are_named_at_the_start(s3_url, monkeypatch):
    code, text = refusal("s3://no-such-bucket/run")
    assert code == 2 and "NoSuchBucket" in text

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-made-up-secret")
    code, text = refusal(s3_url)
    assert code == 2 and "SignatureDoesNotMatch" in text and KEY not in text


def point_at(port, monkeypatch):
    for name, value in client_environment(port).items():
        monkeypatch.setenv(name, value)


def test_a_server_that_is_away_is_not_an_empty_mirror(monkeypatch):
    point_at(port := free_ports(1)[0], monkeypatch)

    code, text = refusal("s3://runs/a")

    assert code == 1 and f"no answer from 127.0.0.1:{port}" in text


@pytest.mark.parametrize("honoured", ["If-None-Match", "If-Match"])
def test_a_server_that_ignores_a_condition_is_refused(honoured, monkeypatch):
    objects = {}

    class Careless(http.server.BaseHTTPRequestHandler):
        def tag(self):
            return f'"{hash(objects.get(self.path))}"'

        def answer(self, code, body=b""):
            self.send_response(code)
            self.send_header("ETag", self.tag())
            self.send_header("Last-Modified", self.date_time_string())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def do_PUT(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path in objects and self.headers[honoured] not in (None, self.tag()):
                return self.answer(412)
            objects[self.path] = body
            return self.answer(200)

        def do_GET(self):
            self.answer(200, objects.get(self.path, b"<ListBucketResult></ListBucketResult>"))

        def do_POST(self):
            asked = self.rfile.read(int(self.headers["Content-Length"]))
            key = re.search(rb"<Key>.*</Key>", asked)[0]
            self.answer(200, b"<DeleteResult><Deleted>%s</Deleted></DeleteResult>" % key)

    with http.server.HTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        point_at(server.server_port, monkeypatch)
        try:
            code, text = refusal("s3://runs/a")
        finally:
            server.shutdown()

    assert code == 2 and "ignores the conditions of a write" in text


@pytest.mark.parametrize(
    "message",
    [
        "Error performing PUT https://a.example/c/head?sig=hunter2 in 1s - error sending request",
        "status code: 403 Forbidden: <Code>Denied</Code><AWSAccessKeyId>hunter2</AWSAccessKeyId>",
        "Error performing GET http://me:hunter2@a.example/b in 3ms",
    ],
)
def test_no_cause_quotes_a_credential(message):
    assert "hunter2" not in cause_in(message)


@pytest.mark.parametrize(
    "wrong",
    [
        "s3://me:hunter2@b/r",
        "az://c/r?sig=hunter2",
        "/a/b",
        "file://a/b",
        "http://a/b",
        "s3://b/../c",
    ],
)
def test_a_wrong_url_is_refused_without_its_credential(wrong):
    with pytest.raises(UsageError, match="expected s3://BUCKET/PATH") as caught:
        tidy({"mirror": wrong})

    assert "hunter2" not in str(caught.value)
