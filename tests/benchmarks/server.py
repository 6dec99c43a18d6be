"""A loopback server that stands in for the hosts of the data sets."""

import contextlib
import http.server
import threading


@contextlib.contextmanager
def serving(folder, monkeypatch):
    """Serves `folder` as the mirror. Files that are named in the server's `cut` stop halfway."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = folder / self.path.lstrip("/")
            self.server.asked.append(path.name)
            if not path.exists():
                return self.send_error(404)
            content = path.read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # The probe hangs up after the headers.
                self.wfile.write(content[: len(content) // (1 + (path.name in self.server.cut))])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.cut, server.asked = set(), []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("GPM_TF_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv("GPM_TF_OFFLINE")
        try:
            yield server
        finally:
            server.shutdown()
