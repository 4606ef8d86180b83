"""Runs models in headless Chromium: on onnxruntime-web, LiteRT.js and transformers.js.

QUANTIZE_MODEL_RUNTIMES names the folder into which `install_runtimes.sh` has put them.
WebGPU is the software adapter, so placement and numbers are real, and its times are not.
"""

import base64
import os
import re
import shutil
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlparse

import numpy as np
import pytest

PROVIDERS = ("wasm", "webgpu", "jsep")
_FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--disable-quic", "--no-proxy-server"]
_FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
_TYPES = {".html": "text/html", ".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}
_PAGE = Path(__file__).with_name("browser.html")


class Run(NamedTuple):
    outputs: list  # for each sample, a flat array for each output
    on_cpu: list  # the names of the nodes that WebGPU left
    load_ms: float
    run_ms: float


class Browser:
    def __init__(self, chromium, modules, origin):
        self._chromium, self._modules, self._origin, self._pages, self.files = chromium, modules, origin, {}, {}

    def onnx(self, model, samples, provider, timed=False):
        """`model` is bytes or a path, and each sample a dict of feeds."""
        self.files["/model"] = model
        feeds = [{name: _coded(values) for name, values in sample.items()} for sample in samples]
        found = self._call(provider, "runOnnx", provider, feeds, timed)
        placed = found["log"].partition("placed on [CPUExecutionProvider]")[2].partition("placed on [")[0]
        is_all = provider != "wasm" and "All nodes placed on [CPUExecutionProvider]" in found["log"]
        left = re.findall(r"AssignedToAnEp\]\s+(\w+ \(.*)\)", placed) if provider != "wasm" else []
        return Run(_arrays(found), ["all"] if is_all else left, found["load"], found["run"])

    def tflite(self, model, samples, accelerator):
        """Each sample is a list of inputs in order."""
        self.files["/model"] = model
        found = self._call("litert", "runLiteRt", accelerator, [list(map(_coded, sample)) for sample in samples])
        return Run(_arrays(found), [] if found["isWhole"] or accelerator == "wasm" else ["some"], 0, 0)

    def pipeline(self, task, folder, given, options=None, arguments=None):
        """Return what transformers.js's pipeline gives, and the names of the ONNX files that it fetched."""
        self.files |= {f"/models/own/{x.relative_to(folder)}": x for x in Path(folder).rglob("*") if x.is_file()}
        given = {"sound": _coded(given)} if isinstance(given, np.ndarray) else given
        found = self._call(object(), "runPipeline", task, given, options or {}, arguments or {})
        self.files.clear()
        self._pages.popitem()[1].close()
        return found["result"], sorted(Path(each).name for each in found["fetched"] if each.endswith(".onnx"))

    def _call(self, key, function, *arguments):
        """Each runtime gets a page of its own, since they all register themselves globally."""
        if key not in self._pages:
            self._pages[key] = page = self._chromium.new_page()
            page.goto(f"{self._origin}/index.html")
        return self._pages[key].evaluate(f"given => {function}(...given)", arguments)

    def content(self, path):
        body = _PAGE if path == "/index.html" else self.files.get(path, self._modules / path.lstrip("/"))
        return body if isinstance(body, bytes) else body.read_bytes() if body.is_file() else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        body = self.server.browser.content(path)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Type", _TYPES.get(Path(path).suffix, "application/octet-stream"))
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        with suppress(ConnectionError):  # a page may want only the length
            self.wfile.write(body or b"")

    def log_message(self, *words):
        """Requests are not worth printing."""


def _coded(values):
    return {"type": values.dtype.name, "shape": values.shape, "data": base64.b64encode(values.tobytes()).decode()}


def _arrays(found):
    return [[np.frombuffer(base64.b64decode(each), np.float32) for each in sample] for sample in found["outputs"]]


@contextmanager
def opened():
    modules, chromium = Path(os.environ.get("QUANTIZE_MODEL_RUNTIMES", ""), "node_modules"), shutil.which("chromium")
    if not (chromium and (modules / "onnxruntime-web").is_dir()):
        pytest.skip("needs chromium, and QUANTIZE_MODEL_RUNTIMES: see tests/support/install_runtimes.sh")
    start = pytest.importorskip("playwright.sync_api").sync_playwright
    with start() as playwright, ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        launched = playwright.chromium.launch(executable_path=chromium, args=_FLAGS)
        server.browser = Browser(launched, modules, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.browser
        finally:
            server.shutdown()
