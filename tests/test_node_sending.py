"""Sending to an archive, and the options that name peers."""

import time

import numpy as np
import pytest
from dicom_peers import LOOPBACK, certificate, free_port, scripted_archive, storescp
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from pynetdicom.dimse import DIMSEServiceProvider
from samples import ct_series, hu_in, images_in, nifti

from ldct_ext.apps.node.archive import Archive, SendError
from ldct_ext.apps.node.peers import Address, Caller, Certificates, allowed_callers
from ldct_ext.errors import InputError


def send(folder, port, tls=None):
    Archive(Address("PACS", LOOPBACK, port), "LDCT", tls).send(sorted(folder.iterdir()))


def test_denoise_sends_its_results_and_a_rerun_sends_what_an_absent_archive_missed(ldct, tmp_path):
    port = free_port()
    command = ("denoise", ct_series(tmp_path / "scan"), tmp_path / "out", "--send-to", f"PACS@{LOOPBACK}:{port}")
    assert "written, but not sent" in ldct(*command, fails=True)
    with storescp(tmp_path / "archive", port):
        output = ldct(*command)
    assert "Already done" in output and f"1 series sent to PACS@{LOOPBACK}:{port}" in output
    assert np.array_equal(hu_in(tmp_path / "archive"), hu_in(tmp_path / "out"))


def test_a_volume_is_written_but_cannot_be_sent(ldct, tmp_path):
    source, target = nifti(tmp_path / "scan.nii"), tmp_path / "out.nii"
    error = ldct("denoise", source, target, "--send-to", f"PACS@{LOOPBACK}:{free_port()}", fails=True)
    assert "only DICOM can be sent" in error and target.exists()


@pytest.mark.parametrize(
    ("option", "syntax"), [("+xi", uid.ImplicitVRLittleEndian), ("+x=", uid.ExplicitVRLittleEndian)]
)
def test_a_file_is_converted_only_for_an_archive_that_needs_it(tmp_path, option, syntax):
    source = ct_series(tmp_path / "scan")
    with storescp(tmp_path / "archive", options=[option]) as port:
        send(source, port)
    images = images_in(tmp_path / "archive")
    assert {(image.file_meta.TransferSyntaxUID, str(image.PatientName)) for image in images} == {
        (syntax, "Phantöm^Made")
    }
    assert np.array_equal(hu_in(tmp_path / "archive"), hu_in(source))


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--refuse", "rejected the association"), ("--abort-during", "hung up|broke"), ("--abort-after", "hung up|broke")],
)
def test_an_archive_that_breaks_off_is_a_failure(tmp_path, option, cause):
    with storescp(tmp_path / "archive", options=[option]) as port, pytest.raises(SendError, match=cause):
        send(ct_series(tmp_path / "scan"), port)


def test_no_response_is_lost_when_pynetdicoms_own_thread_fails_to_pause(tmp_path, monkeypatch):
    send_message = DIMSEServiceProvider.send_msg

    def send_and_lose_the_race(self, *arguments):
        send_message(self, *arguments)
        self.assoc._reactor_checkpoint.set()
        self.assoc.dimse_timeout = 10
        time.sleep(0.3)

    monkeypatch.setattr(DIMSEServiceProvider, "send_msg", send_and_lose_the_race)
    with storescp(tmp_path / "archive") as port:
        send(ct_series(tmp_path / "scan", 2), port)
    assert len(images_in(tmp_path / "archive")) == 2


def test_a_class_that_the_archive_does_not_take_is_named(tmp_path):
    source = ct_series(tmp_path / "scan", SOPClassUID=uid.ColorPaletteStorage)
    with scripted_archive(lambda event: 0) as port, pytest.raises(SendError, match="does not take Color Palette"):
        send(source, port)


@pytest.mark.parametrize(("address", "trusted"), [(LOOPBACK, False), ("127.0.0.2", True)])
def test_nothing_goes_to_an_archive_that_cannot_prove_its_name(tmp_path, address, trusted):
    archive, key = certificate(tmp_path, "archive", address)
    tls = Certificates(None, None, archive if trusted else None).for_sending()
    with (
        storescp(tmp_path / "archive", options=["+tls", key, archive, "-ic"]) as port,
        pytest.raises(SendError, match="certificate verify failed"),
    ):
        send(ct_series(tmp_path / "scan"), port, tls)
    assert not images_in(tmp_path / "archive")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--send-to", "localhost:104"], "TITLE@HOST:PORT"),
        (["--send-to", "PACS@localhost:65536"], "TITLE@HOST:PORT"),
        (["--title", "SEVENTEEN_LETTERS"], "not an AE title"),
        (["--allow", "CT1@scanner"], "IP address"),
        (["--allow", "127.0.0.256"], "IP address"),
        (["--allow", "CT1,"], "not an AE title"),
        (["--settle", "nan"], "--settle must be a positive number"),
        (["--port", "70000"], "--port must be"),
        (["--tls-ca", "ca.pem"], "TLS is off"),
        (["--listen-tls"], "needs --tls-cert"),
        (["--listen-tls", "--tls-cert", __file__], "not a PEM certificate"),
        (["--send-tls", "--tls-ca", "missing.pem"], "missing.pem: cannot be read"),
    ],
)
def test_bad_options_get_one_line_before_anything_starts(ldct, tmp_path, options, cause):
    error = ldct("serve", tmp_path / "spool", "--send-to", f"PACS@{LOOPBACK}:{free_port()}", *options, fails=True)
    assert cause in error and "\n" not in error
    assert not (tmp_path / "spool").exists()


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_listening_beyond_loopback_needs_a_list_of_callers(host):
    with pytest.raises(InputError, match="needs --allow"):
        allowed_callers([], host)
    assert allowed_callers(["CT1"], host) == [Caller("CT1", None)]


def test_an_ipv4_caller_is_known_to_a_socket_of_both_kinds():
    assert Caller.parse(LOOPBACK).matches("CT1", f"::ffff:{LOOPBACK}")


@given(st.from_regex(r"[!-\[]([ -\[]{0,14}[!-\[])?", fullmatch=True), st.ip_addresses(), st.integers(1, 65535))
def test_any_title_and_address_is_read_back(title, host, port):
    address = Address(title, str(host), port)
    assert Address.parse(str(address)) == address
    assert Caller.parse(f"{title}@{host}").title == title
