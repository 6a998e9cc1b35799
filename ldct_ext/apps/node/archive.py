"""Send DICOM files to an archive, by C-STORE."""

import logging
import ssl
import warnings
from collections.abc import Callable, Iterable, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path

from pydicom.filereader import read_file_meta_info
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, build_context, evt
from pynetdicom.association import Association
from pynetdicom.pdu import A_ASSOCIATE_RJ
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, STORAGE_SERVICE_CLASS_STATUS, code_to_category

from ldct_ext.apps.node.connection import TIMEOUT_SECONDS, Connection
from ldct_ext.apps.node.peers import Address
from ldct_ext.errors import one_line
from ldct_ext.jobs.summary import Written

CONNECT_SECONDS = 10
DUPLICATE_INSTANCE = 0x0111  # PS3.7 annex C: the archive has it already


class SendError(Exception):
    """The archive has not accepted everything. The message quotes neither the files nor the archive's comments."""


class Archive:
    def __init__(self, address: Address, own_title: str, tls: ssl.SSLContext | None = None) -> None:
        self.address, self.tls = address, tls
        self.entity = AE(own_title)
        self.entity.connection_timeout, self.entity.dimse_timeout = CONNECT_SECONDS, TIMEOUT_SECONDS
        self.entity.network_timeout = None  # Connection has its own, which a long upload does not run down
        self.connection: Connection | None = None
        self.closed = False

    def send(self, files: Sequence[Path], accepted: Callable[[Path], object] = lambda path: None) -> None:
        """Offer every file, even after a refusal, and call `accepted` with each that the archive takes."""
        if not files:
            return
        association = self._associate({read_file_meta_info(path).MediaStorageSOPClassUID for path in files})
        refusals = []
        try:
            for path in files:
                if refusal := self._store(association, path):
                    refusals.append(refusal)
                else:
                    accepted(path)
        finally:
            association.release()
        if refusals:
            raise SendError(f"it refused {len(refusals)} of {len(files)} images: {refusals[0]}")

    def send_written(self, written: Iterable[Written]) -> tuple[str, list[str]]:
        """Send each series' folder once. Returns a line that says what was sent, and one for each failure."""
        sent, failures = 0, []
        for result in (item.path for item in written):
            try:
                if not result.is_dir():
                    raise SendError("only DICOM can be sent")
                with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote header values
                    self.send(sorted(result.glob("*.dcm")))
                sent += 1
            except SendError as error:
                failures.append(f"{result}: written, but not sent to {self.address}: {error}")
        return f"{sent} series sent to {self.address}", failures

    def close(self) -> None:
        """Make a `send` on another thread fail now, and any later one."""
        self.closed = True
        if self.connection:
            self.connection.cut()

    def _associate(self, sop_classes: set[str]) -> Association:
        # A context for each syntax, so that a file keeps its own where the archive takes both.
        syntaxes = (ExplicitVRLittleEndian, ImplicitVRLittleEndian)
        contexts = [build_context(sop_class, syntax) for sop_class in sop_classes for syntax in syntaxes]
        self.connection = None
        answers: list[object] = []  # pynetdicom itself misses a rejection if the archive hangs up straight after it

        def note_answer(event: evt.Event) -> None:
            answers.append(event.pdu)
            event.assoc.unbind(evt.EVT_PDU_RECV, note_answer)

        # pynetdicom tells only its log why it could not connect.
        transport_log, errors = logging.getLogger("pynetdicom.transport"), BufferingHandler(capacity=100)
        transport_log.addHandler(errors)
        try:
            association = self.entity.associate(
                self.address.host,
                self.address.port,
                contexts,
                self.address.title,
                tls_args=(self.tls, self.address.host) if self.tls else None,
                evt_handlers=[(evt.EVT_CONN_OPEN, self._opened), (evt.EVT_PDU_RECV, note_answer)],
            )
        except (OSError, UnicodeError) as error:
            raise SendError(f"cannot connect: {one_line(error)}") from error
        finally:
            transport_log.removeHandler(errors)
        if association.is_established:
            return association
        if answers and isinstance(answers[0], A_ASSOCIATE_RJ):
            raise SendError(f"it rejected the association: {answers[0].reason_str}")
        if association.rejected_contexts:
            raise SendError(f"it does not take {association.rejected_contexts[0].abstract_syntax.name}")  # type: ignore[union-attr]
        if errors.buffer:
            cause = errors.buffer[-1].getMessage().removeprefix("TCP Initialisation Error: ")
            raise SendError(f"cannot connect: {one_line(cause)}")
        raise self._broken()

    def _opened(self, event: evt.Event) -> None:
        self.connection = Connection(event.assoc)
        _keep_responses_for_sender(event.assoc)
        if self.closed:
            self.connection.cut()

    def _store(self, association: Association, path: Path) -> str | None:
        """Why the archive refused the file, if it did."""
        try:
            status = association.send_c_store(path).get("Status")
        except RuntimeError as error:
            raise self._broken() from error
        except ValueError:
            return "its class or encoding was not accepted"
        if status is None:
            raise self._broken()
        if status == DUPLICATE_INSTANCE or code_to_category(status) in (STATUS_SUCCESS, STATUS_WARNING):
            return None
        _, meaning = STORAGE_SERVICE_CLASS_STATUS.get(status, ("", "unknown"))
        return f"status {status:04X} ({meaning})"

    def _broken(self) -> SendError:
        cause = self.connection and self.connection.error
        return SendError(f"the connection broke: {one_line(cause)}" if cause else "it hung up, or did not answer")


def _keep_responses_for_sender(association: Association) -> None:
    """pynetdicom's own thread polls the queue of responses too, and under load it discards about one in 2,000."""
    get_message = association.dimse.get_msg
    association.dimse.get_msg = lambda block=False: get_message(block) if block else (None, None)  # type: ignore[method-assign]
