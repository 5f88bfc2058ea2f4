"""The metrics port: Prometheus metrics, and health for probes that cannot show a certificate."""

import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from kvbaton.config.addresses import bind

# By path. The process's gRPC server replaces them once it listens. Each is called on a thread, and may block.
probes: dict[str, Callable[[], bool]] = dict.fromkeys(("/livez", "/readyz"), lambda: False)


class _Handler(WSGIRequestHandler):
    def log_message(self, *_: Any) -> None:
        """A line for each scrape would drown the log."""


def start_http_server(port: int, host: str) -> tuple[ThreadingWSGIServer, threading.Thread]:
    metrics = make_wsgi_app()

    def app(environ: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        if probe := probes.get(environ["PATH_INFO"]):
            respond("200 OK" if probe() else "503 Service Unavailable", [])
            return []
        return metrics(environ, respond)

    server = ThreadingWSGIServer((host, port), _Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = bind(host, port)
    server.server_name, server.server_port = host, server.socket.getsockname()[1]
    server.setup_environ()
    server.set_app(app)
    server.server_activate()
    thread = threading.Thread(target=server.serve_forever, name="metrics", daemon=True)
    thread.start()
    return server, thread
