"""`ldct serve`, and the options with which it and `ldct denoise` send to an archive."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ldct_ext.apps.commands.options import Add, add_model_options, command
from ldct_ext.errors import InputError

if TYPE_CHECKING:
    from ldct_ext.apps.node.archive import Archive
    from ldct_ext.apps.node.peers import Certificates

TLS_FILES = ("tls_cert", "tls_key", "tls_ca")


def add_send_options(add: Add, required: bool = False) -> None:
    add("--send-to", required=required, metavar="TITLE@HOST:PORT", help="the DICOM archive to send the results to")
    add("--title", default="LDCT", help="our own AE title (default: LDCT)")
    add("--send-tls", action="store_true", help="send over TLS")
    add("--tls-cert", type=Path, metavar="PEM", help="our certificate")
    add("--tls-key", type=Path, metavar="PEM", help="its private key, unless that is in the same file")
    add("--tls-ca", type=Path, metavar="PEM", help="the authorities that must have signed our peers' certificates")


def archive_from(options: dict[str, Any]) -> "Archive | None":
    """Take the options of `add_send_options` out of `options`, and return the archive that they name, if any."""
    certificates = _certificates(options)
    address, title, send_tls = (options.pop(key) for key in ("send_to", "title", "send_tls"))
    if any([options.pop(key) for key in TLS_FILES]) and not (send_tls or options.get("listen_tls")):  # noqa: C419
        raise InputError("certificates are given, but TLS is off: add --send-tls or, for ldct serve, --listen-tls")
    if address is None:
        if send_tls:
            raise InputError("--send-tls needs --send-to")
        return None
    if not find_spec("pynetdicom"):
        raise InputError("DICOM networking needs the pacs extra: pip install 'ldct-ext[pacs]'")
    from ldct_ext.apps.node.archive import Archive
    from ldct_ext.apps.node.peers import Address, ae_title

    return Archive(Address.parse(address), ae_title(title), certificates.for_sending() if send_tls else None)


def _certificates(options: dict[str, Any]) -> "Certificates":
    from ldct_ext.apps.node.peers import Certificates

    return Certificates(*(options[key] for key in TLS_FILES))


def serve(spool: Path, host: str, port: int, allow: list[str], **options: Any) -> None:
    for key in ("settle", "max_associations", "max_object_mb", "max_spool_gb"):
        if not 0 < options[key] < math.inf:
            raise InputError(f"--{key.replace('_', '-')} must be a positive number, not {options[key]}")
    if not 0 <= port < 65536:
        raise InputError(f"--port must be from 0 to 65535, not {port}")
    certificates = _certificates(options)
    archive = archive_from(options)
    assert archive
    from ldct_ext.apps.node.peers import allowed_callers
    from ldct_ext.apps.node.receiver import Listening
    from ldct_ext.apps.node.service import run_node

    listening = Listening(
        title=archive.entity.ae_title,
        host=host,
        port=port,
        callers=allowed_callers(allow, host),
        tls=certificates.for_listening() if options.pop("listen_tls") else None,
        max_associations=options.pop("max_associations"),
        max_object_bytes=options.pop("max_object_mb") * 10**6,
    )
    run_node(spool, listening, archive, max_spool_bytes=options.pop("max_spool_gb") * 1e9, **options)


def register(commands: Any) -> None:
    add = command(commands, serve, "be a DICOM node: receive CT series, denoise them and send them to an archive")
    add("spool", metavar="SPOOL", type=Path, help="the folder where series wait")
    add("--port", type=int, default=11112, help="the port to listen on (default: 11112)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1); a wider one needs --allow")
    add("--allow", action="append", default=[], metavar="CALLERS", help="TITLE, ADDRESS or TITLE@ADDRESS, with commas")
    add("--settle", type=float, default=10, metavar="S", help="seconds with no image that end a series (default: 10)")
    add_send_options(add, required=True)
    add("--listen-tls", action="store_true", help="take only TLS connections")
    add("--max-associations", type=int, default=32, metavar="N", help="callers at once (default: 32)")
    add("--max-object-mb", type=int, default=4500, metavar="MB", help="the largest object (default: 4500)")
    add("--max-spool-gb", type=float, default=100, metavar="GB", help="the most that may wait (default: 100)")
    add_model_options(add)
