"""`ldct serve` as a process, between DCMTK and Orthanc."""

import signal
import socket
from contextlib import ExitStack

import numpy as np
import pytest
from dicom_peers import (
    LOOPBACK,
    Orthanc,
    certificate,
    free_port,
    node,
    program,
    run,
    running,
    storescp,
    storescu,
    storescu_command,
    wait_for,
)
from pydicom.uid import generate_uid
from samples import ct_series, images_in, noisy

import ldct_ext

SETTLE = 2
STRENGTH = 0.8


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    with Orthanc(tmp_path_factory.mktemp("orthanc")).running() as archive:
        yield archive


@pytest.fixture(scope="module")
def served(tmp_path_factory, orthanc):
    spool = tmp_path_factory.mktemp("node") / "spool"
    with node(spool, orthanc.port, "--settle", SETTLE, "--strength", STRENGTH) as process:
        yield process


@pytest.fixture
def study():
    return generate_uid()


def assert_same_images(received, source, **settings):
    """The UIDs and the pixels of `ldct denoise`, each once."""
    target = source.with_name(f"{source.name}-denoised")
    ldct_ext.denoise(source, target, **settings)
    expected = images_in(target)
    assert [image.SOPInstanceUID for image in received] == [image.SOPInstanceUID for image in expected]
    assert all(np.array_equal(a.pixel_array, b.pixel_array) for a, b in zip(received, expected, strict=True))


def test_it_answers_an_echo_to_its_own_title_alone(served):
    assert run(program("echoscu"), "-aec", "LDCT", LOOPBACK, served.port).returncode == 0
    assert "Called AE Title Not Recognized" in run(program("echoscu"), "-aec", "OTHER", LOOPBACK, served.port).stdout


def test_a_series_that_orthanc_routes_comes_back_as_a_second_series_and_goes_no_further(
    served, orthanc, study, tmp_path
):
    source = ct_series(tmp_path / "scan", 5, StudyInstanceUID=study, AccessionNumber="ACCESSION7")
    storescu(orthanc.port, source)
    orthanc.call("modalities/ldct", ["LDCT", LOOPBACK, served.port], "PUT")
    whole_study = [orthanc.find("Study", study)[0]["ID"]]
    orthanc.call("modalities/ldct/store", whole_study)
    line = rf"5 slices, noise (\S+) -> (\S+) HU, denoised in \S+ s, sent to PACS@{LOOPBACK}:{orthanc.port}"
    ((before, after),) = served.wait_for_log(line)
    assert float(after) < float(before)
    assert_same_images(orthanc.denoised_images(study), source, strength=STRENGTH)

    orthanc.call("modalities/ldct/store", whole_study)  # the source again, and our own output with it
    served.wait_for_log("dropped: already the result of ldct denoise")
    served.wait_until_idle()
    assert [len(series["Instances"]) for series in orthanc.find("Series", study)] == [5, 5]
    for identifier in ("HEADER-ID", "Phant", "ACCESSION7", "19991231", study, images_in(source)[0].SeriesInstanceUID):
        assert identifier not in served.log


def test_late_images_join_the_series_in_the_archive(served, orthanc, study, tmp_path):
    files = sorted(ct_series(tmp_path / "scan", 6, StudyInstanceUID=study).iterdir())
    for part in (files[:4], files[3:]):
        storescu(served.port, *part)
        served.wait_until_idle()
    assert [len(series["Instances"]) for series in orthanc.find("Series", study)] == [6]


def test_four_senders_at_once_each_with_a_part_of_every_series(orthanc, tmp_path):
    studies = [generate_uid() for _ in range(3)]
    sources = [ct_series(tmp_path / f"scan{n}", 8, 20 + n, StudyInstanceUID=uid) for n, uid in enumerate(studies)]
    files = sorted((path for source in sources for path in source.iterdir()), key=lambda path: path.name)
    # No series can settle until the restart, however slow the senders are.
    with node(tmp_path / "spool", orthanc.port, "--settle", 1000) as first, ExitStack() as stack:
        senders = [stack.enter_context(running(*storescu_command(first.port, *files[n::4]))) for n in range(4)]
        assert [sender.wait() for sender in senders] == [0] * 4
        assert not [path for path in (first.spool, *first.spool.rglob("*")) if path.stat().st_mode & 0o077]
        with socket.create_connection((LOOPBACK, first.port)) as stalled:
            stalled.sendall(b"\x01\x00\x00")
            first.process.send_signal(signal.SIGTERM)
            assert first.process.wait() == 0
        assert first.log.endswith("stopped\n") and "Traceback" not in first.log
    with node(tmp_path / "spool", orthanc.port, "--settle", 0.1) as second:
        second.wait_for_log("8 slices", count=3)
    for source, uid in zip(sources, studies, strict=True):
        assert_same_images(orthanc.denoised_images(uid), source)


def test_nothing_is_lost_to_kills_or_to_a_stopped_archive(tmp_path):
    count, spool, port = 150, tmp_path / "spool", free_port()
    source = ct_series(tmp_path / "scan", count, slices=[np.roll(noisy(size=128), n) for n in range(count)])
    files = sorted(source.iterdir())

    with node(spool, port, "--settle", 1000) as receiving, (tmp_path / "sender.log").open("w+") as sender_log:
        with running(*storescu_command(receiving.port, *files), output=sender_log) as sender:
            wait_for(lambda: len(list(spool.glob("incoming/*/source/*"))) >= 10)
            receiving.process.kill()
            sender.wait()
        sender_log.seek(0)
        acknowledged = sender_log.read().count("Received Store Response (Success)")
    assert 9 <= acknowledged < count

    with node(spool, port, "--settle", 15) as denoising:
        storescu(denoising.port, *files[acknowledged:])
        wait_for(lambda: any(spool.glob("incoming/*/result/*")))
    assert not any(spool.glob("outgoing/*"))

    with node(spool, port, "--settle", 0.1) as sending:
        sending.wait_for_log(r"not sent to .*Connection refused; next try in 2 s")

    with storescp(tmp_path / "archive", port), node(spool, port) as last:
        last.wait_for_log(f"{count} slices")
        last.wait_until_idle()
    assert_same_images(images_in(tmp_path / "archive"), source)
    assert [path.name for path in spool.rglob("*") if path.is_file()] == ["ldct.lock"]


def test_tls_in_both_directions_with_certificates_on_both_sides(tmp_path):
    (ours, our_key), (peer, peer_key), (stranger, stranger_key) = (
        certificate(tmp_path, name) for name in ("node", "peer", "stranger")
    )
    source, as_peer = ct_series(tmp_path / "scan"), ["+tls", peer_key, peer, "+cf", ours]
    options = ["--listen-tls", "--send-tls", "--tls-cert", ours, "--tls-key", our_key, "--tls-ca", peer]
    with (
        storescp(tmp_path / "archive", options=as_peer) as port,
        node(tmp_path / "spool", port, "--settle", SETTLE, "--allow", f"CT1@{LOOPBACK}", *options) as secure,
        socket.create_connection((LOOPBACK, secure.port)),  # a silent caller holds up no other
    ):
        for refused in ([], ["+tla", "+cf", ours], ["+tls", stranger_key, stranger, "+cf", ours]):
            storescu(secure.port, source, options=["-aet", "CT1", *refused], fails=True)
        storescu(secure.port, source, options=["-aet", "CT2", *as_peer], fails=True)
        assert not any(secure.spool.glob("incoming/*"))
        storescu(secure.port, source, options=["-aet", "CT1", *as_peer])
        secure.wait_until_idle()
        assert "certificate verify failed" in secure.log
    assert len(images_in(tmp_path / "archive")) == 3
