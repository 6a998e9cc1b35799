"""Who we talk to: titles, the archive's address, the callers that may send, and certificates."""

import re
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path

from ldct_ext.errors import InputError


def ae_title(text: str) -> str:
    """By PS3.5 table 6.2-1, in which spaces at either end do not count."""
    title = text.strip()
    if not (0 < len(title) <= 16 and title.isascii() and title.isprintable()) or "\\" in title:
        raise InputError(f"'{text}' is not an AE title: give 1 to 16 ASCII characters, without a backslash")
    return title


@dataclass(frozen=True)
class Address:
    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        parts = re.fullmatch(r"(.+)@\[?([\w.:-]+)\]?:([0-9]{1,5})", text)
        if not parts or not 0 < int(parts[3]) < 65536:
            raise InputError(f"--send-to must be TITLE@HOST:PORT, such as PACS@archive:104, not '{text}'")
        return cls(ae_title(parts[1]), parts[2], int(parts[3]))

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.title}@{host}:{self.port}"


@dataclass(frozen=True)
class Caller:
    """An entry of --allow. A part that is None matches anyone."""

    title: str | None
    network: IPv4Network | IPv6Network | None

    @classmethod
    def parse(cls, text: str) -> "Caller":
        title, at, place = text.strip().rpartition("@")
        with suppress(ValueError):
            network = ip_network(place, strict=False)
            return cls(ae_title(title) if title else None, network)
        if at or re.fullmatch(r"[0-9]+\.[0-9./*]*", place):  # a mistyped address must not pass for a title
            raise InputError(f"--allow takes TITLE, ADDRESS or TITLE@ADDRESS, with an IP address or network: '{text}'")
        return cls(ae_title(place), None)

    def matches(self, title: str, host: str) -> bool:
        address = ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address  # as a socket on :: sees an IPv4 caller
        return self.title in (None, title) and (self.network is None or address in self.network)


def allowed_callers(entries: list[str], host: str) -> list[Caller]:
    """Those who may send to a node that listens on `host`."""
    if entries:
        return [Caller.parse(text) for entry in entries for text in entry.split(",")]
    if not _is_loopback(host):
        raise InputError(f"listening on '{host}' needs --allow, with the callers that may send")
    return [Caller(None, None)]


def _is_loopback(host: str) -> bool:
    try:
        return all(ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host '{host}' is not an address or a known name") from error


@dataclass(frozen=True)
class Certificates:
    certificate: Path | None
    key: Path | None
    authority: Path | None

    def for_sending(self) -> ssl.SSLContext:
        """The archive must prove its host name, to the given authority or else to one of the system's."""
        return self._context(ssl.Purpose.SERVER_AUTH)

    def for_listening(self) -> ssl.SSLContext:
        """With an authority, each caller must show a certificate from it."""
        if not self.certificate:
            raise InputError("--listen-tls needs --tls-cert")
        context = self._context(ssl.Purpose.CLIENT_AUTH)
        context.verify_mode = ssl.CERT_REQUIRED if self.authority else ssl.CERT_NONE
        return context

    def _context(self, purpose: ssl.Purpose) -> ssl.SSLContext:
        if self.key and not self.certificate:
            raise InputError("--tls-key needs --tls-cert")
        try:
            context = ssl.create_default_context(purpose, cafile=self.authority)
        except OSError as error:
            raise InputError(f"{self.authority}: cannot be read as PEM certificates: {error.strerror}") from error
        try:
            if self.certificate:
                context.load_cert_chain(self.certificate, self.key, password="")  # never prompt
        except OSError as error:
            files = f"{self.certificate} and {self.key}" if self.key else self.certificate
            raise InputError(f"{files}: not a PEM certificate with its unencrypted key: {error.strerror}") from error
        return context
