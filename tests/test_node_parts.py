"""The node's receiver, spool, denoising and forwarding, stepped by hand between real peers."""

import errno
import hashlib
import logging
import os
import re
import shutil
import socket
import struct
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from threading import Event
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
from dicom_peers import LOOPBACK, program, run, scripted_archive, storescp, storescu, wait_for
from pydicom import uid
from pynetdicom import AE, build_context
from samples import ct_image, ct_series, enhanced_ct, hu_in, images_in, noisy, save

import ldct_ext
from ldct_ext.api import denoising_batch
from ldct_ext.apps.node import denoising, forwarding, intake
from ldct_ext.apps.node.archive import Archive
from ldct_ext.apps.node.peers import Address, allowed_callers
from ldct_ext.apps.node.receiver import Listening, Receiver
from ldct_ext.apps.node.spool import Spool
from ldct_ext.bundle.recordings import quickest_denoiser

LISTENING = Listening("LDCT", LOOPBACK, 0, allowed_callers([], LOOPBACK), None, 32, 10**9)


@pytest.fixture(scope="module")
def make_batch():
    return partial(denoising_batch, denoiser=quickest_denoiser())


@pytest.fixture
def spool(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ldct_ext")
    return Spool(tmp_path / "spool", 1e9)


@contextmanager
def listening(spool, **settings):
    receiver = Receiver(replace(LISTENING, **settings), spool)
    try:
        yield receiver.port
    finally:
        receiver.close()


@pytest.fixture
def port(spool):
    with listening(spool) as port:
        yield port


def associate(port, *contexts, title="CT1", address=LOOPBACK):
    contexts = contexts or [build_context(uid.CTImageStorage, uid.ExplicitVRLittleEndian)]
    return AE(title).associate(LOOPBACK, port, list(contexts), "LDCT", bind_address=(address, 0))


def store(port, image):
    association = associate(port, build_context(image.SOPClassUID, image.file_meta.TransferSyntaxUID))
    status = association.send_c_store(image).get("Status")
    association.release()
    return status


def denoise_all(spool, make_batch):
    worker = denoising.Denoising(spool, make_batch, 0, Event())
    while worker.step():
        pass


def forwarder(spool, port):
    return forwarding.Forwarding(spool, Archive(Address("PACS", LOOPBACK, port), "LDCT"), Event())


def received(spool):
    return list(spool.root.glob("incoming/*/source/*"))


def test_every_lossless_syntax_arrives_as_sent_and_gives_the_same_image(spool, port, make_batch, tmp_path):
    plain = save(ct_image(noisy()), tmp_path / "plain.dcm")
    ldct_ext.denoise(plain, tmp_path / "expected")
    converters = {
        uid.ImplicitVRLittleEndian: ("dcmconv", "+ti"),
        uid.ExplicitVRLittleEndian: ("dcmconv", "+te"),
        uid.ExplicitVRBigEndian: ("dcmconv", "+tb"),
        uid.DeflatedExplicitVRLittleEndian: ("dcmconv", "+td"),
        uid.RLELossless: ("dcmcrle", "+un"),
        uid.JPEGLossless: ("dcmcjpeg", "+el"),
        uid.JPEGLosslessSV1: ("dcmcjpeg", "+e1"),
        uid.JPEGLSLossless: ("dcmcjpls", "+el"),
        uid.JPEG2000Lossless: None,
    }
    for syntax, converter in converters.items():
        path = tmp_path / "converted.dcm"
        if converter:
            assert not run(program(converter[0]), converter[1], plain, path).returncode
        else:
            image = pydicom.dcmread(plain)
            image.compress(syntax, generate_instance_uid=False)
            image.save_as(path)
        profile = tmp_path / "storescu.cfg"
        profile.write_text(
            f"[[TransferSyntaxes]]\n[T]\nTransferSyntax1 = {syntax}\n[[PresentationContexts]]\n[C]\n"
            "PresentationContext1 = CTImageStorage\\T\n[[Profiles]]\n[P]\nPresentationContexts = C\n"
        )
        storescu(port, path, options=["-xf", profile, "P"])
        assert [pydicom.dcmread(path).file_meta.TransferSyntaxUID for path in received(spool)] == [syntax]
        denoise_all(spool, make_batch)
        assert np.array_equal(hu_in(spool.unsent()[-1]), hu_in(tmp_path / "expected")), syntax.name
    assert len({image.SOPInstanceUID for image in images_in(spool.outgoing)}) == 1


@pytest.mark.parametrize(
    ("proposed", "accepted"),
    [
        ([uid.JPEG2000, uid.JPEGLSNearLossless, uid.ImplicitVRLittleEndian], uid.ImplicitVRLittleEndian),
        ([uid.JPEGLSLossless, uid.ExplicitVRLittleEndian], uid.JPEGLSLossless),
        ([uid.MPEG2MPML, uid.JPEGExtended12Bit, uid.JPEG2000], uid.JPEG2000),
        ([uid.HTJ2KLossless], uid.HTJ2KLossless),
    ],
)
def test_the_callers_first_lossless_syntax_is_chosen(port, proposed, accepted):
    association = associate(port, build_context(uid.CTImageStorage, proposed))
    assert association.accepted_contexts[0].transfer_syntax == [accepted]
    association.release()


def test_what_cannot_be_read_is_refused_in_negotiation(port, caplog):
    association = associate(port, build_context(uid.CTImageStorage, uid.MPEG2MPML), build_context("1.2.3.4"))
    assert [context.result for context in association.rejected_contexts] == [4, 3]  # PS3.8 table 9-18
    wait_for(lambda: "CT in a transfer syntax with no decoder" in caplog.text)


def test_the_rest_of_a_study_is_dropped_without_stopping_its_sender(spool, port, tmp_path, caplog):
    others = [
        save(ct_image(noisy(), SOPClassUID=uid.MRImageStorage), tmp_path / "mr.dcm"),
        save(ct_image(noisy(), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), tmp_path / "localizer.dcm"),
    ]
    storescu(port, *others, *others, ct_series(tmp_path / "scan"))
    assert len(received(spool)) == 3
    assert caplog.text.count("dropped: not a CT image (MR Image Storage)") == caplog.text.count("a localizer") == 1


def test_enhanced_ct_passes_through(spool, port, make_batch, tmp_path):
    source = save(enhanced_ct([noisy(n) for n in range(3)], [0, 2, 4]), tmp_path / "enhanced.dcm")
    storescu(port, source, options=["-R"])
    denoise_all(spool, make_batch)
    with storescp(tmp_path / "archive") as archive:
        forwarder(spool, archive).step()
    (image,) = images_in(tmp_path / "archive")
    assert image.SOPClassUID == uid.EnhancedCTImageStorage and image.NumberOfFrames == 3


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_no_path_holds_a_senders_text_and_colliding_uids_replace_nothing(spool, port):
    tags = {"SeriesInstanceUID": "../../up", "StudyInstanceUID": "/root", "SOPInstanceUID": "../image"}
    for patient, z in (("../a", 0), ("../a", 0), ("../a", 2), ("../b", 0)):
        assert store(port, ct_image(noisy(), z, PatientID=patient, **tags)) == 0
    names = [str(path.relative_to(spool.incoming)) for path in received(spool)]
    series = hashlib.sha256(b"../../up").hexdigest()[:12]
    assert len(names) == 3 and len(list(spool.incoming.iterdir())) == 2
    assert all(re.fullmatch(rf"{series}-[0-9a-f]{{8}}/source/[0-9a-f]{{32}}\.dcm", name) for name in names)


@pytest.mark.parametrize(
    ("tags", "status"), [({"SeriesInstanceUID": None}, 0xA900), ({"NumberOfFrames": 30_000, "Rows": 1}, 0xC000)]
)
def test_an_image_that_is_no_ct_image_gets_an_error_status(spool, port, tags, status):
    assert store(port, ct_image(noisy(), **tags)) == status
    assert not received(spool)


def test_an_image_and_its_folders_are_synced_before_it_is_acknowledged(spool, port, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    assert store(port, ct_image(noisy())) == 0
    (path,) = received(spool)
    assert {part.stat().st_ino for part in (path, *path.parents[:3])} <= set(synced)


def no_space(*arguments, **keywords):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("target", "stand_in"), [("os.fsync", no_space), ("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))]
)
def test_a_full_disk_is_a_refusal(spool, port, tmp_path, monkeypatch, target, stand_in):
    source = ct_series(tmp_path / "scan", 1)
    with monkeypatch.context() as patch:
        patch.setattr(target, stand_in)
        assert "Refused: OutOfResources" in storescu(port, source, fails=True)
    assert not list(spool.root.glob("*/*"))
    storescu(port, source)


def test_a_full_spool_refuses_until_a_series_leaves(spool, port):
    spool.limit = 2.5 * noisy().size * 2
    first, second, third = (ct_image(noisy(), SeriesInstanceUID=f"1.2.{n}") for n in range(3))
    assert [store(port, image) for image in (first, second, second, third)] == [0, 0, 0, 0xA700]
    shutil.rmtree(spool.incoming / intake.series_name(first))
    assert store(port, third) == 0


def test_objects_past_the_limit_are_refused_however_they_are_packed(spool, tmp_path, caplog):
    small, large = ct_series(tmp_path / "small", 30, slices=[np.zeros((256, 256))] * 30), np.zeros((1024, 1024))
    padded = ct_image(noisy(), EncapsulatedDocument=bytes(2 * 10**6))
    padded.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    compressed = ct_image(large)
    compressed.compress(uid.JPEGLSLossless)
    with listening(spool, max_object_bytes=10**6) as port:
        storescu(port, save(ct_image(large), tmp_path / "large.dcm"), fails=True)
        wait_for(lambda: "a message is past the limit of 1 MB" in caplog.text)
        assert store(port, padded) == store(port, compressed) == 0xA700
        assert not received(spool)
        storescu(port, small)  # the limit is for each object, not for their sum


def test_a_request_that_claims_gigabytes_is_cut_off_at_once(port, caplog):
    with socket.create_connection((LOOPBACK, port)) as caller:
        caller.sendall(struct.pack(">BBL", 1, 0, 2**28))
        assert caller.recv(1) == b""
    wait_for(lambda: "past the limit of 1 MB" in caplog.text)


def test_callers_past_the_limit_are_told_to_come_back(spool, tmp_path):
    source = ct_series(tmp_path / "scan", 1)
    with listening(spool, max_associations=2) as port:
        held = [associate(port), associate(port)]
        output = storescu(port, source, fails=True)
        assert "Rejected Transient" in output and "Local Limit Exceeded" in output
        for association in held:
            association.release()


def test_only_allowed_callers_are_let_in(spool, caplog):
    callers = allowed_callers([f"CT1@{LOOPBACK}, CT2", "127.0.0.4/30"], LOOPBACK)
    cases = {("CT1", 1): True, ("CT1", 2): False, ("CT2", 2): True, ("CT3", 1): False, ("CT3", 5): True}
    with listening(spool, callers=callers) as port:
        for (title, host), allowed in cases.items():
            association = associate(port, title=title, address=f"127.0.0.{host}")
            assert association.is_established == allowed
            association.release()
    assert "CT1@127.0.0.2: rejected: not in --allow" in caplog.text


def test_an_image_that_comes_during_denoising_is_denoised_with_the_rest(spool, port, make_batch, tmp_path):
    *early, late = sorted(ct_series(tmp_path / "scan", 5).iterdir())
    storescu(port, *early)
    unsent = [late]

    def interrupted(source, target):
        batch = make_batch(source, target)
        if unsent:
            storescu(port, unsent.pop())
        return batch

    denoise_all(spool, interrupted)
    ldct_ext.denoise(tmp_path / "scan", tmp_path / "expected")
    (result,) = spool.unsent()
    assert np.array_equal(hu_in(result), hu_in(tmp_path / "expected"))


def test_a_result_is_held_until_the_quiet_time_is_over(spool, port, make_batch, tmp_path, monkeypatch):
    storescu(port, ct_series(tmp_path / "scan", 1))
    arrival = spool.quietest().quiet_since
    clock = SimpleNamespace(now=arrival)
    clock.monotonic, clock.sleep = lambda: clock.now, lambda seconds: setattr(clock, "now", clock.now + 1)
    monkeypatch.setattr(denoising, "time", clock)
    worker = denoising.Denoising(spool, make_batch, 100, Event())
    while not spool.unsent():
        worker.step() or clock.sleep(1)
    assert 100 <= clock.now - arrival + 1e-6 < 102


def test_a_failed_series_is_kept_with_its_reason_and_can_be_moved_back(spool, port, make_batch, tmp_path, caplog):
    broken = ct_image(noisy(), 9, SeriesInstanceUID="1.2.9")
    broken.PixelData = broken.PixelData[:1000]
    storescu(port, ct_series(tmp_path / "bad", SeriesInstanceUID="1.2.9"), save(broken, tmp_path / "broken.dcm"))
    storescu(port, ct_series(tmp_path / "good"))
    denoise_all(spool, make_batch)
    (failed,) = spool.failed.iterdir()
    assert len(spool.unsent()) == 1 and len(list(failed.glob("source/*"))) == 4 and str(failed) in caplog.text

    named, reason = (failed / "report.txt").read_text().split(": ", 1)
    assert "pixel data" in reason
    (failed / named).unlink()
    failed.rename(spool.incoming / failed.name)
    denoise_all(spool, make_batch)
    assert [len(images_in(folder)) for folder in spool.unsent()] == [3, 3]


def test_an_unforeseen_error_is_quoted_in_the_spool_but_not_in_the_log(spool, port, make_batch, tmp_path, caplog):
    def failing(source, target):
        batch = make_batch(source, target)
        batch.process = lambda stack: float("Phantom^Made")
        return batch

    storescu(port, ct_series(tmp_path / "scan"))
    denoise_all(spool, failing)
    assert "Phantom^Made" in next(spool.failed.glob("*/report.txt")).read_text()
    assert "failed with ValueError" in caplog.text and "Phantom" not in caplog.text


def test_a_series_that_keeps_killing_the_node_is_set_aside(spool, port, make_batch, tmp_path):
    storescu(port, ct_series(tmp_path / "scan"))
    (spool.quietest().folder / "attempts").write_text("x" * denoising.MOST_CRASHES)
    denoise_all(spool, make_batch)
    assert "the node died 5 times" in next(spool.failed.glob("*/report.txt")).read_text()


def test_a_disk_that_fills_during_denoising_only_delays_the_series(spool, port, make_batch, tmp_path, monkeypatch):
    storescu(port, ct_series(tmp_path / "scan"))
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.mkdtemp", no_space)
        denoise_all(spool, make_batch)
    assert spool.quietest().quiet_since > time.monotonic() and not any(spool.failed.iterdir())
    spool.postpone(spool.quietest(), 0)
    denoise_all(spool, make_batch)
    assert len(images_in(spool.outgoing)) == 3


def test_refused_images_alone_are_retried_with_growing_pauses(spool, port, make_batch, tmp_path, monkeypatch):
    storescu(port, ct_series(tmp_path / "refused", 4))
    storescu(port, ct_series(tmp_path / "taken", 1, SeriesNumber=3))
    denoise_all(spool, make_batch)
    clock, offers = SimpleNamespace(now=0), []
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(forwarding, "time", clock)

    def answer(event):
        z = event.dataset.ImagePositionPatient[2]
        offers.append((clock.now, z))
        return {0: 0, 2: 0xA700 if clock.now < 800 else 0, 4: 0xB000, 6: 0x0111}[z]

    with scripted_archive(answer) as archive:
        worker = forwarder(spool, archive)
        worker.step()
        assert len(offers) == 5 and len(spool.unsent()) == 1
        for clock.now in range(1200):
            worker.step()
    assert offers[5:] == [(second, 2) for second in (1, 3, 7, 15, 31, 63, 127, 255, 511, 811)]
    assert not list(spool.root.glob("*/*"))


def test_a_second_node_and_a_folder_of_other_files_are_refused(spool, tmp_path):
    with pytest.raises(ldct_ext.InputError, match="another node"):
        Spool(spool.root, 1e9)
    with pytest.raises(ldct_ext.InputError, match="holds other files"):
        Spool(tmp_path, 1e9)
