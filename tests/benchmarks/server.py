"""A loopback server that stands in for the hosts of the data sets."""

import contextlib
import http.server
import threading


@contextlib.contextmanager
def serving(folder, monkeypatch):
    """Serves `folder` as the mirror. The server's `faults` are what each file meets next."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = folder / self.path.lstrip("/")
            self.server.asked.append(path.name)
            if not path.exists():
                return self.send_error(404)
            content = path.read_bytes()
            fault = (self.server.faults.get(path.name) or [None]).pop(0)
            if fault == "busy":
                return self.send_error(503)
            self.send_response(200)
            if fault != "unannounced cut":
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // (2 if fault else 1)])
            if fault == "stall":
                self.rfile.read(1)  # Until the client hangs up.

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.asked = {}, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("GPM_TF_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv("GPM_TF_OFFLINE")
        try:
            yield server
        finally:
            server.shutdown()
