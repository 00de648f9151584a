"""Closes a port to other machines, for a server that insists on listening on every interface."""

import socket

import psutil


def confine(port: int) -> bool:
    """Ties this process's listener on `port` to the loopback device. Returns whether it could."""
    try:
        listeners = [
            found
            for found in psutil.Process().net_connections("tcp")
            if found.status == psutil.CONN_LISTEN and found.laddr.port == port
        ]
        for found in listeners:
            with socket.fromfd(found.fd, found.family, found.type) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except (AttributeError, OSError, psutil.Error):  # It takes Linux 5.7, or root.
        return False
    return bool(listeners)
