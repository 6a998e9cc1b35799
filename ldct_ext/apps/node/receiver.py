"""Answer C-ECHO and C-STORE, and put the images in the spool."""

import logging
import ssl
from dataclasses import dataclass
from weakref import WeakSet

from pydicom import Dataset
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from ldct_ext.apps.node import intake
from ldct_ext.apps.node.connection import Connection
from ldct_ext.apps.node.peers import Caller
from ldct_ext.apps.node.spool import Spool
from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.dicom.files import read_dataset
from ldct_ext.scans.dicom.screening import CT_CLASSES

log = logging.getLogger(__name__)
SUCCESS, OUT_OF_RESOURCES, CLASS_MISMATCH, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xA900, 0xC000  # PS3.4 table B.2-1
UNKNOWN_CALLER = (1, 1, 3)  # PS3.8 table 9-21: permanent, by the service user, calling title not recognised
LARGEST_PDU = 1 << 20


@dataclass(frozen=True)
class Listening:
    title: str
    host: str
    port: int
    callers: list[Caller]
    tls: ssl.SSLContext | None
    max_associations: int
    max_object_bytes: int


class Receiver:
    """Listens from when it is made until `close`."""

    def __init__(self, settings: Listening, spool: Spool) -> None:
        self.settings, self.spool = settings, spool
        self.connections: WeakSet[Connection] = WeakSet()
        entity = AE(settings.title)
        entity.require_called_aet = True
        entity.maximum_associations, entity.maximum_pdu_size = settings.max_associations, LARGEST_PDU
        entity.add_supported_context(Verification)  # the rest is granted to each allowed caller
        try:
            server = entity.start_server(
                (settings.host, settings.port), block=False, evt_handlers=[(evt.EVT_CONN_OPEN, self._opened)]
            )
        except OSError as error:
            raise InputError(f"cannot listen on {settings.host} port {settings.port}: {error.strerror}") from error
        assert server
        self.server, self.port = server, server.server_address[1]

    def close(self) -> None:
        """An image in transit is not acknowledged, so it stays its sender's."""
        self.server.shutdown()
        for connection in list(self.connections):
            connection.cut()

    def _opened(self, event: evt.Event) -> None:
        self.connections.add(_Call(event.assoc, self.settings, self.spool).connection)


class _Call:
    """One caller's association."""

    def __init__(self, association: Association, settings: Listening, spool: Spool) -> None:
        self.association, self.settings, self.spool = association, settings, spool
        self.connection = Connection(association, settings.tls)
        self.caller = association.requestor.address
        self.logged: set[str] = set()
        self.has_sent = False
        association.bind(evt.EVT_REQUESTED, self._requested)
        association.bind(evt.EVT_REJECTED, self._rejected)
        association.bind(evt.EVT_ACCEPTED, self._accepted)
        association.bind(evt.EVT_C_STORE, self._store)
        association.bind(evt.EVT_CONN_CLOSE, self._closed)

    def _requested(self, event: evt.Event) -> None:
        requestor = self.association.requestor
        assert requestor.primitive
        title = requestor.primitive.calling_ae_title
        self.caller = f"{one_line(title)}@{requestor.address}"
        if any(caller.matches(title, requestor.address) for caller in self.settings.callers):
            self.association.acceptor.supported_contexts = intake.supported_contexts(requestor.requested_contexts)
        else:
            self._log("rejected: not in --allow")
            self.association.acse.send_reject(*UNKNOWN_CALLER)
            self.association.kill()

    def _rejected(self, event: evt.Event) -> None:
        assert self.association.acceptor.primitive
        self._log(f"rejected: {self.association.acceptor.primitive.reason_str}")

    def _accepted(self, event: evt.Event) -> None:
        self.connection.largest_message = self.settings.max_object_bytes

    def _closed(self, event: evt.Event) -> None:
        if self.connection.error:
            self._log(f"disconnected: {one_line(self.connection.error)}")
        elif (refused := self.association.rejected_contexts) and not self.has_sent:
            # Senders propose far more than they need, so a refusal is news only if it left them nothing to send.
            undecodable = any(context.abstract_syntax in CT_CLASSES for context in refused)
            self._log(f"refused: {'CT in a transfer syntax with no decoder' if undecodable else 'not CT storage'}")

    def _store(self, event: evt.Event) -> int | Dataset:
        self.has_sent = True
        sop_class = event.context.abstract_syntax
        if sop_class not in CT_CLASSES:
            return self._drop(f"not a CT image ({sop_class.name})")
        try:
            return self._store_ct(event)
        except Exception as error:  # a damaged header can fail anywhere in the parser, whose message may quote it
            if isinstance(error, OSError) and error.strerror:
                return self._refuse(OUT_OF_RESOURCES, error.strerror)
            return self._refuse(CANNOT_UNDERSTAND, f"its header cannot be used ({type(error).__name__})")

    def _store_ct(self, event: evt.Event) -> int | Dataset:
        limit, deflated = self.settings.max_object_bytes, event.context.transfer_syntax.is_deflated
        too_large = f"uncompressed, it is past the limit of {limit / 1e6:.0f} MB"
        if deflated and intake.inflates_past(event.encoded_dataset(include_meta=False), limit):
            return self._refuse(OUT_OF_RESOURCES, too_large)
        with self.spool.draft(event.encoded_dataset()) as draft:
            header = read_dataset(draft)
            if header.get("SOPClassUID") != event.context.abstract_syntax:
                return self._refuse(CLASS_MISMATCH, "its SOP class is not the one negotiated")
            if not header.get("SOPInstanceUID") or not header.get("SeriesInstanceUID"):
                return self._refuse(CLASS_MISMATCH, "it lacks its instance or series UID")
            if intake.pixel_bytes(header) > limit:
                return self._refuse(OUT_OF_RESOURCES, too_large)
            if reason := intake.reason_to_drop(header, draft):
                return self._drop(reason)
            self.spool.add(draft, intake.series_name(header), intake.image_name(header), intake.pixel_bytes(header))
        return SUCCESS

    def _drop(self, reason: str) -> int:
        self._log(f"dropped: {reason}", logging.INFO)
        return SUCCESS

    def _refuse(self, status: int, reason: str) -> Dataset:
        self._log(f"refused an image with status {status:04X}: {reason}")
        response = Dataset()
        response.Status, response.ErrorComment = status, reason[:64]
        return response

    def _log(self, message: str, level: int = logging.WARNING) -> None:
        """Once for the association, however many images it applies to."""
        if message not in self.logged:
            self.logged.add(message)
            log.log(level, "%s: %s", self.caller, message)
