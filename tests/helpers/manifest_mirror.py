"""A loopback server for GPUMETH_MANIFEST_URL."""

import functools
import http.server
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import unquote

from gpumeth.io import http as web


@contextmanager
def serve_mirror(directory, monkeypatch):
    """Serve `directory` as the manifest mirror and yield its mutable state.

    The next requests get the status codes in `error_statuses`. With `should_truncate`, response
    bodies end after 1,000 bytes.
    """
    state = SimpleNamespace(
        directory=directory, requests=[], error_statuses=[], should_truncate=False
    )
    directory.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def send_head(self):
            state.requests.append(unquote(self.path[1:]))
            if state.error_statuses:
                return self.send_error(state.error_statuses.pop(0))
            return super().send_head()

        def copyfile(self, source, output):
            output.write(source.read(1000 if state.should_truncate else -1))

    handler = functools.partial(Handler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("GPUMETH_MANIFEST_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(web, "_INITIAL_BACKOFF_SECONDS", 0.002)
        yield state
        server.shutdown()
