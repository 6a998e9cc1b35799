"""What pynetdicom's sockets lack: timeouts, a limit on what a peer sends, and prompt acknowledgements."""

import socket
import ssl
from contextlib import suppress

from pynetdicom import evt
from pynetdicom.association import Association

TIMEOUT_SECONDS = 60
LARGEST_COMMAND = 1 << 20  # bytes; an association request with all 128 contexts is far smaller


class Connection:
    """Takes over the reading of an association's socket. Make it when the socket opens."""

    def __init__(self, association: Association, server_tls: ssl.SSLContext | None = None) -> None:
        transport = association.dul.socket
        assert transport and transport.socket
        if server_tls:
            # pynetdicom would shake hands on the listening thread, where one silent caller would block all others.
            transport.socket = server_tls.wrap_socket(transport.socket, server_side=True, do_handshake_on_connect=False)
        self.socket = transport.socket
        self.socket.settimeout(TIMEOUT_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.largest_message, self.message_bytes = LARGEST_COMMAND, 0
        self.error: OSError | None = None
        transport.recv = self._receive  # type: ignore[method-assign,assignment]
        association.bind(evt.EVT_DIMSE_RECV, self._end_message)

    def cut(self) -> None:
        """End the association from any thread, whatever it is waiting for."""
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # SSLSocket's own would go on without TLS

    def _end_message(self, event: evt.Event) -> None:
        self.message_bytes = 0

    def _receive(self, count: int) -> bytearray:
        """`count` bytes, or fewer if the peer has closed. An error makes pynetdicom drop the connection."""
        data = bytearray()
        try:
            self.message_bytes += count
            if self.message_bytes > self.largest_message:
                raise ConnectionError(f"a message is past the limit of {self.largest_message / 1e6:.0f} MB")
            while len(data) < count and (chunk := self._next_chunk(count - len(data))):
                data += chunk
        except OSError as error:
            self.error = self.error or error
            raise
        return data

    def _next_chunk(self, most: int) -> bytes:
        # DCMTK, and so Orthanc, holds back the end of a message until we acknowledge its start: 40 ms an image.
        if hasattr(socket, "TCP_QUICKACK"):
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, True)
        return self.socket.recv(min(most, 1 << 20))
