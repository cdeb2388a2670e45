"""Gives a real Prometheus a past, and serves small things over TLS on loopback."""

import ssl
import struct
import threading
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def remote_write(url, results):
    """`results` are series as a query returns them."""
    message = b""
    for result in results:
        labels = (_field(1, key.encode()) + _field(2, text.encode()) for key, text in sorted(result["metric"].items()))
        samples = (b"\x09" + struct.pack("<d", float(v)) + b"\x10" + _varint(t * 1000) for t, v in result["values"])
        message += _field(1, b"".join([*(_field(1, each) for each in labels), *(_field(2, each) for each in samples)]))
    snappy = _varint(len(message)) + b"\xfc" + struct.pack("<I", len(message) - 1) + message  # one literal
    headers = {"Content-Encoding": "snappy", "Content-Type": "application/x-protobuf"}
    fetch(urllib.request.Request(f"{url}/api/v1/write", snappy, headers))


def fetch(request):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
        return reply.read()


@contextmanager
def serving(answer, certificate, key):
    """`answer` takes a GET's path and headers, and returns a status and a body. Gives the port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answer(self.path, self.headers)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
