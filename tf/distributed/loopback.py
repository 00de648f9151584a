"""Closes a port to other machines, for a server that insists on listening on every interface."""

import contextlib
import socket
import threading
from collections.abc import Iterator

import psutil

from ..console import log


@contextlib.contextmanager
def confine(port: int) -> Iterator[None]:
    """Ties the listener that the body opens on `port` to the loopback device.

    TensorFlow's server blocks until every rank has come, so a thread catches the listener.
    """
    body_done, confined = threading.Event(), threading.Event()

    def watch() -> None:
        while not confined.is_set():
            last_look = body_done.wait(0.01)
            try:
                if _tie_to_loopback(port):
                    confined.set()
            except (OSError, AttributeError):  # SO_BINDTODEVICE needs Linux 5.7, or root.
                return
            if last_look:
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        body_done.set()
        watcher.join()
    if not confined.is_set():
        log.warning(
            "tf.distribute listens on every network interface, without authentication, and this"
            " system does not let us close its ports. Use a firewall, or Horovod."
        )


def _tie_to_loopback(port: int) -> bool:
    listeners = [found for found in _sockets_on(port) if found.status == psutil.CONN_LISTEN]
    for found in listeners:
        with socket.fromfd(found.fd, found.family, found.type) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    return bool(listeners)


def _sockets_on(port: int) -> list:
    return [found for found in psutil.Process().net_connections("tcp") if found.laddr.port == port]
