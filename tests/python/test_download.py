"""The `download` fixture turns into a skip only what no test could help."""

import http.server
import socket
import threading

import pytest
from huggingface_hub import constants


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def outcome(download):
    with pytest.raises((pytest.skip.Exception, Exception)) as caught:
        download("some/model")
    return str(caught.value) if caught.type is pytest.skip.Exception else "an error"


@pytest.mark.parametrize(
    ("status", "words"),
    [(403, "does not serve"), (404, "does not serve"), (400, "an error"), (200, "an error")],
)
def test_an_answer_of_the_hub(download, hub, status, words):
    hub.status = status
    assert words in outcome(download)


def test_a_hub_that_is_down(download, hub):
    hub.shutdown()
    hub.socket.shutdown(socket.SHUT_RD)  # it keeps its port, and refuses connections
    assert "unreachable" in outcome(download)
