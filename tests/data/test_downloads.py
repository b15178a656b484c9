"""Downloads from a local server that drops and stalls its connections."""

import hashlib
import io
import multiprocessing
import os
import random
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch

import exp_texture
from common.data.benchmarks import download
from common.system.errors import UserError

PIECE = 1 << 20  # what a faulty answer sends
BODY = random.Random(0).randbytes(3 * PIECE + 5)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Serves `body`. Each answer with a body takes the next of `faults`, and notes in `starts` where it began."""
    host, over = SimpleNamespace(body=BODY, faults=[], starts=[], ranges=True), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if host.ranges else 0
            fault = host.faults.pop(0) if host.faults else None
            host.starts.append(start)
            if fault == "busy":
                return self.send_error(503)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(host.body) - start)
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(host.body) - 1}/{len(host.body)}")
            self.end_headers()
            self.wfile.write(host.body[start : start + PIECE if fault else None])
            if fault == "stall":
                over.wait()

    monkeypatch.setenv("LANGGUIDE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("random.uniform", lambda low, high: 0)  # the pause before a retry
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client may hang up
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        host.url = f"http://127.0.0.1:{server.server_port}/"
        yield host
        over.set()
        server.shutdown()


def test_a_drop_and_a_stall_are_retried_from_where_they_stopped(host, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT", 1)
    host.faults = ["drop", "stall"]
    download.download_file(tmp_path / "data/file", host.url + "file")
    assert host.starts == [0, PIECE, 2 * PIECE]
    assert (tmp_path / "data/file").read_bytes() == BODY and os.listdir(tmp_path / "data") == ["file"]
    (tmp_path / "plain").touch()
    assert (tmp_path / "data/file").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_an_archive_resumes_after_its_process_is_killed(host, tmp_path):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("set/file", BODY)
    host.body, host.faults = buffer.getvalue(), ["stall"]
    arguments = tmp_path / "data/set", "file", host.url + "set.zip", hashlib.md5(host.body).hexdigest()
    process = multiprocessing.get_context("fork").Process(target=download.download_archive, args=arguments)
    process.start()
    while process.is_alive() and sum(path.stat().st_size for path in tmp_path.glob("data/*/*")) < PIECE:
        time.sleep(0.01)
    process.kill()
    process.join()
    assert not (tmp_path / "data/set").exists()
    download.download_archive(*arguments)
    assert host.starts[-1] == PIECE
    assert (tmp_path / "data/set/file").read_bytes() == BODY and os.listdir(tmp_path / "data") == ["set"]


def test_a_failure_keeps_its_bytes_and_says_how_to_start_afresh(host, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "RETRIES", 1)
    host.faults = ["drop", "drop"]
    for host.ranges in True, False:
        with pytest.raises(UserError, match=r"carries on from .*\.download-file; remove that folder"):
            download.download_file(tmp_path / "file", host.url + "file")
    host.ranges = True
    download.download_file(tmp_path / "file", host.url + "file")
    assert host.starts[-1] == 2 * PIECE and (tmp_path / "file").read_bytes() == BODY


def test_an_http_error_is_not_retried_and_leaves_nothing(host, tmp_path):
    host.faults = ["busy"]
    with pytest.raises(UserError, match="503"):
        download.download_file(tmp_path / "data/file", host.url + "file")
    assert host.starts == [0] and not os.listdir(tmp_path / "data")


def test_adain_weights_are_checked_when_downloaded_and_only_remarked_on_when_placed(
    host, tmp_path, monkeypatch, capsys
):
    path, network = tmp_path / "adain/decoder.pth", torch.nn.Linear(1, 1, bias=False)
    torch.save({"weight": torch.tensor([[7.0]])}, buffer := io.BytesIO())
    host.body = buffer.getvalue()
    found = hashlib.sha256(host.body).hexdigest()
    monkeypatch.setattr(exp_texture, "ADAIN_URL", host.url)
    with pytest.raises(UserError, match=f"(?s)checksum {found}, not 379ca41d59f3a37e.*--stylizer fourier"):
        exp_texture.with_weights(network, path)
    assert not os.listdir(path.parent)

    with monkeypatch.context() as published:
        published.setitem(exp_texture.ADAIN_SHA256, path.name, found[:16])
        assert exp_texture.with_weights(network, path).weight.item() == 7
    assert "not the published" not in capsys.readouterr().err
    exp_texture.with_weights(network, path)
    assert f"using {path}, whose SHA-256 is not the published" in capsys.readouterr().err
