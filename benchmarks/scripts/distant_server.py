"""Stands in for the link to an S3 server on another machine, which takes none of this one's time.

It drops each whole piece unread, at so many MiB/s, and passes all else on to a real server on
loopback. Its arguments are that server's port and the rate. It prints its own port.
"""

import http.client
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from onward.format import PIECE_SIZE

PORT, MEBIBYTES_A_SECOND = int(sys.argv[1]), float(sys.argv[2])
link, unused = threading.Lock(), bytearray(PIECE_SIZE)


class Handler(BaseHTTPRequestHandler):
    protocol_version, rbufsize = "HTTP/1.1", 0

    def pass_on(self):
        length = int(self.headers.get("Content-Length", 0))
        if length == PIECE_SIZE:
            with link:
                due = time.monotonic() + length / 2**20 / MEBIBYTES_A_SECOND
                while length:
                    length -= self.connection.recv_into(unused, length, socket.MSG_TRUNC) or length
                time.sleep(max(due - time.monotonic(), 0))
            return self.answer(200, {"ETag": '"dropped"'}, b"")
        content = b""
        while len(content) < length:
            content += self.rfile.read(length - len(content))
        server = http.client.HTTPConnection("127.0.0.1", PORT)
        server.request(self.command, self.path, content, dict(self.headers))
        reply = server.getresponse()
        return self.answer(reply.status, dict(reply.headers), reply.read())

    def answer(self, status, headers, content):
        self.send_response_only(status)
        headers.pop("Transfer-Encoding", None)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = pass_on


with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as near:
    print(near.server_port, flush=True)
    near.serve_forever()
