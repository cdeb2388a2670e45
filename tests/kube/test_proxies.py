"""HTTPS_PROXY and NO_PROXY mean what they mean to kubectl."""

import socketserver
import threading

import pytest

from aliquot.kube.proxies import proxy_for
from tests.support.builders.kubeconfig import write_kubeconfig
from tests.support.planning import run

PROXY = "http://127.0.0.1:3128"


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)


@pytest.mark.parametrize(
    ("server", "direct", "proxied"),
    [
        ("api.corp.test", ["*", "corp.test", ".corp.test", "*.corp.test", "a, API.corp.test:443 "], ["", "rp.test"]),
        ("corp.test:6443", ["corp.test", "corp.test:6443"], [".corp.test", "*.corp.test", "corp.test:443", ":6443"]),
        ("192.0.2.7:6443", ["192.0.2.7", "192.0.2.1/24", "192.0.2.7:6443"], ["2.7", "192.0.2.8/30", "::/0", "a/b"]),
        ("[2001:db8::1]", ["2001:db8:0::1", "[2001:db8::1]:443", "2001:db8::/32"], ["[2001:db8::1]:80", "0.0.0.0/0"]),
        *((host, [""], []) for host in ("localhost:6443", "127.0.0.2", "[::1]:6443")),
    ],
)
def test_which_servers_are_reached_directly(monkeypatch, server, direct, proxied):
    def chosen(exceptions):
        monkeypatch.setenv("no_proxy", exceptions)
        return proxy_for(f"https://{server}")

    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    assert [exceptions for exceptions in (*direct, *proxied) if chosen(exceptions) is None] == direct


def test_which_setting_names_the_proxy(monkeypatch):
    monkeypatch.setenv("https_proxy", "127.0.0.1:1")
    assert (proxy_for("https://a.test"), proxy_for("http://a.test")) == ("http://127.0.0.1:1", None)
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    assert proxy_for("https://a.test") == PROXY
    monkeypatch.setenv("NO_PROXY", "*")
    assert proxy_for("https://localhost", "http://127.0.0.1:2") == "http://127.0.0.1:2"


@pytest.fixture
def refusing_proxy():
    class Refuse(socketserver.StreamRequestHandler):
        def handle(self):
            self.server.asked.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Refuse) as server:
        server.asked, server.address = [], f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    path = write_kubeconfig(tmp_path, {"user": {"token": "cluster-token"}}, server="https://api.invalid:6443")
    monkeypatch.setenv("KUBECONFIG", path)


def test_a_command_asks_the_proxy_and_names_it_without_its_password(monkeypatch, refusing_proxy, kubeconfig):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:secret@{refusing_proxy.address}")
    done = run("top")
    asked = refusing_proxy.asked[0]
    assert asked.startswith("CONNECT api.invalid:6443 ") and "Proxy-Authorization: Basic bWU6c2VjcmV0" in asked
    assert "cluster-token" not in asked and "secret" not in done.stderr
    assert done.returncode == 1 and f"through the proxy {refusing_proxy.address}: 403 Forbidden" in done.stderr


def test_prometheus_is_asked_through_it_too(monkeypatch, refusing_proxy, kubeconfig):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:secret@{refusing_proxy.address}")
    window = ("--since", "2026-03-02T10:00:00Z", "--until", "2026-03-02T11:00:00Z")
    done = run("diagnose", "ml/chat", "--prometheus", "https://prometheus.invalid", *window)
    assert any(asked.startswith("CONNECT prometheus.invalid:443 ") for asked in refusing_proxy.asked)
    assert "secret" not in done.stdout + done.stderr


@pytest.mark.parametrize("proxy", ["socks5://me:secret@127.0.0.1:1", "http://me:secret@127.0.0.1:port", "http://"])
def test_a_proxy_that_cannot_be_used_is_bad_usage(monkeypatch, kubeconfig, proxy):
    monkeypatch.setenv("HTTPS_PROXY", proxy)
    done = run("top")
    assert done.returncode == 2 and "HTTPS_PROXY must be" in done.stderr and "secret" not in done.stderr
