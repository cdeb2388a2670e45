"""Gives a real Prometheus a past, and serves small things over TLS on loopback."""

import json
import re
import ssl
import struct
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from aliquot.sandbox.children import Child, free_ports
from aliquot.sandbox.control_plane import answers
from aliquot.sandbox.programs import install
from tests.support.programs.conda import installed


@contextmanager
def empty_prometheus(folder, *flags):
    """Runs one that takes remote writes. Gives its URL."""
    programs = installed(install, "prometheus", "Prometheus", ["prometheus >=2.34"])
    (folder / "prometheus.yaml").write_text("{}")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags += (f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data")
    flags += (f"--web.listen-address={address}", "--web.enable-remote-write-receiver")
    child = Child("prometheus", [programs / "prometheus", *flags], folder)
    try:
        child.wait_until(lambda: answers(f"http://{address}/-/ready"))
        yield f"http://{address}"
    finally:
        child.stop(patience=0)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def label_fields(labels):
    pairs = (field(1, key.encode()) + field(2, text.encode()) for key, text in sorted(labels.items()))
    return b"".join(field(1, pair) for pair in pairs)


def remote_write(url, results):
    """`results` are series as a query returns them."""
    message = b""
    for result in results:
        samples = (
            b"\x09" + struct.pack("<d", float(v)) + b"\x10" + _varint(round(t * 1000)) for t, v in result["values"]
        )
        message += field(1, label_fields(result["metric"]) + b"".join(field(2, each) for each in samples))
    send_write(url, message)


def send_write(url, message):
    snappy = _varint(len(message)) + b"\xfc" + struct.pack("<I", len(message) - 1) + message  # one literal
    headers = {"Content-Encoding": "snappy", "Content-Type": "application/x-protobuf"}
    fetch(urllib.request.Request(f"{url}/api/v1/write", snappy, headers))


def fetch(request):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
        return reply.read()


def managed(url, service):
    """Answers as the Prometheus at `url` does, under the rules that Google or Azure documents for its service.

    Google's matches a metric's name only exactly. Azure's needs one matcher on the name, answers for 32 days at most,
    ignores case, and may answer in lower case. Whether it takes a regular expression is not documented, so here that
    matches nothing.
    """

    def refusal(cause):
        return 400, json.dumps({"status": "error", "errorType": "bad_data", "error": cause}).encode()

    def answer(path, _):
        parts = urlsplit(path)
        fields = dict(parse_qsl(parts.query))
        if parts.path not in ("/api/v1/query", "/api/v1/query_range"):
            return 404, b""
        query = fields["query"]
        if service == "google" and "__name__=~" in query:
            return refusal("=~ is an unsupported match type for the __name__ label")
        if service == "azure":
            if query.count("__name__") + len(re.findall(r"(?:^|\()\w+[{\[]", query)) != 1:
                return refusal("a query must be scoped to one metric")
            if float(fields.get("end", 0)) - float(fields.get("start", 0)) > 32 * 86400:
                return refusal("the range is longer than 32 days")
            fields["query"] = "absent_metric" if "__name__=~" in query else _ignoring_case(query)
        try:
            reply = json.loads(fetch(f"{url}{parts.path}?{urlencode(fields)}"))
        except urllib.error.HTTPError as error:
            return error.code, error.read()
        for result in reply["data"]["result"] if service == "azure" else ():
            result["metric"] = {key.lower(): value.lower() for key, value in result["metric"].items()}
        return 200, json.dumps(reply).encode()

    return answer


def _ignoring_case(query):
    def matcher(found):
        pattern = json.loads(found[2]) if found[1] else re.sub(r"[^\w\s/:-]", r"\\\g<0>", json.loads(found[2]))
        return "=~" + json.dumps(f"(?i){pattern}")

    return re.sub(r'=(~?)("(?:[^"\\]|\\.)*")', matcher, query)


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
