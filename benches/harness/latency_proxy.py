"""A TCP proxy on loopback that adds network latency."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Queue
from threading import Thread


def start_forwarding(source: socket.socket, sink: socket.socket, delay_seconds: float) -> None:
    delayed_chunks: Queue[tuple[float, bytes]] = Queue(maxsize=1024)

    def receive_chunks() -> None:
        with suppress(OSError):
            while data := source.recv(1 << 20):
                delayed_chunks.put((time.monotonic() + delay_seconds, data))
        delayed_chunks.put((0, b""))

    def send_chunks() -> None:
        with suppress(OSError):
            for send_time, data in iter(delayed_chunks.get, (0, b"")):
                time.sleep(max(0, send_time - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for loop in (receive_chunks, send_chunks):
        Thread(target=loop, daemon=True).start()


@contextmanager
def start_latency_proxy(upstream_port: int, delay_seconds: float) -> Iterator[int]:
    """Yields a port that forwards to `upstream_port`, with a latency of `delay_seconds` in each direction."""

    def accept_connections(listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                upstream = socket.create_connection(("127.0.0.1", upstream_port))
                start_forwarding(client, upstream, delay_seconds)
                start_forwarding(upstream, client, delay_seconds)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=accept_connections, args=[listener], daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)
