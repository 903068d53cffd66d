"""Loopback endpoints that the tests start themselves."""

import socket
import threading
from contextlib import contextmanager


def find_free_udp_port():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serve_tcp(*payloads):
    """Send each of `payloads` to one connection and close it; then keep the port open and idle."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(20)

        def send_payloads():
            for data in payloads:
                with server.accept()[0] as connection:
                    connection.sendall(data)

        thread = threading.Thread(target=send_payloads, daemon=True)
        thread.start()
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"
        thread.join()
