"""Real DICOM peers for the node's tests, on free loopback ports."""

import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pydicom
import pytest
from pynetdicom import AE, AllStoragePresentationContexts, evt

LOOPBACK = "127.0.0.1"
DEADLINE_SECONDS = 240
# Below the range that the system hands out, so that nothing else takes a port before its server does.
PORTS = iter(random.SystemRandom().sample(range(20_000, 30_000), 1000))


def program(name):
    """The system's own: pynetdicom puts programs with DCMTK's names beside Python."""
    folders = [folder for folder in os.get_exec_path() if Path(folder) != Path(sys.executable).parent]
    path = shutil.which(name, path=os.pathsep.join(["/usr/bin", "/usr/sbin", *folders]))
    return path or pytest.skip(f"{name} is not installed")


def free_port():
    return next(port for port in PORTS if not is_listening(port))


def wait_for(condition):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def running(*command, output=subprocess.DEVNULL):
    with subprocess.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT) as process:
        try:
            yield process
        finally:
            process.kill()


def storescu_command(port, *paths, options=()):
    return [program("storescu"), "-v", "-aec", "LDCT", "+sd", "+r", *options, LOOPBACK, port, *paths]


def run(*command):
    words = list(map(str, command))
    return subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=DEADLINE_SECONDS)


def storescu(port, *paths, options=(), fails=False):
    result = run(*storescu_command(port, *paths, options=options))
    assert bool(result.returncode) == fails, result.stdout
    return result.stdout


@contextmanager
def storescp(folder, port=None, options=()):
    """Every image that comes gets a file of its own, so that a repeat shows."""
    folder.mkdir(exist_ok=True)
    port = port or free_port()
    with running(program("storescp"), "-od", folder, "--unique-filenames", "-fe", ".dcm", *options, port) as process:
        wait_for(lambda: is_listening(port) or process.poll() is not None)
        assert process.poll() is None
        yield port


@contextmanager
def scripted_archive(answer):
    """An archive whose status for each image is answer(event), since no real one fails to order."""
    entity = AE()
    entity.supported_contexts = AllStoragePresentationContexts
    server = entity.start_server((LOOPBACK, 0), block=False, evt_handlers=[(evt.EVT_C_STORE, answer)])
    try:
        yield server.server_address[1]
    finally:
        entity.shutdown()


class Orthanc:
    def __init__(self, folder):
        self.folder, self.port, self.http_port = folder, free_port(), free_port()

    @contextmanager
    def running(self):
        self.folder.mkdir(exist_ok=True)
        config = {"StorageDirectory": str(self.folder), "DicomAet": "PACS", "DicomPort": self.port}
        config |= {"HttpPort": self.http_port, "RemoteAccessAllowed": False, "AuthenticationEnabled": False}
        (self.folder / "orthanc.json").write_text(json.dumps(config))
        with running(program("Orthanc"), self.folder / "orthanc.json") as process:
            wait_for(lambda: (is_listening(self.port) and is_listening(self.http_port)) or process.poll() is not None)
            assert process.poll() is None
            yield self

    def call(self, path, body=None, method=None):
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"http://{LOOPBACK}:{self.http_port}/{path}", data, method=method)
        with build_opener(ProxyHandler({})).open(request, timeout=DEADLINE_SECONDS) as response:
            return response.read()

    def find(self, level, study_uid):
        query = {"Level": level, "Query": {"StudyInstanceUID": study_uid}, "Expand": True}
        return json.loads(self.call("tools/find", query))

    def denoised_images(self, study_uid):
        instances = self.find("Instance", study_uid)
        images = [pydicom.dcmread(BytesIO(self.call(f"instances/{instance['ID']}/file"))) for instance in instances]
        denoised = [image for image in images if image.ImageType[0] == "DERIVED"]
        return sorted(denoised, key=lambda image: image.ImagePositionPatient[2])


class Node:
    """`ldct serve`, in a process of its own."""

    def __init__(self, spool, process, log_file):
        self.spool, self.process, self.log_file = spool, process, log_file
        self.port = int(self.wait_for_log(r"listening as .* port (\d+)")[0])

    @property
    def log(self):
        return self.log_file.read_text()

    def wait_for_log(self, pattern, count=1):
        def matches():
            assert self.process.poll() is None, self.log
            return len(found := re.findall(pattern, self.log)) >= count and found

        return wait_for(matches)

    def wait_until_idle(self):
        wait_for(lambda: not any(any((self.spool / state).iterdir()) for state in ("incoming", "outgoing", "scratch")))


@contextmanager
def node(spool, archive_port, *options):
    log_file = spool.with_suffix(".log")
    command = [sys.executable, "-m", "ldct_ext", "serve", spool, "--port", 0]
    with (
        log_file.open("w") as log,
        running(*command, "--send-to", f"PACS@{LOOPBACK}:{archive_port}", *options, output=log) as process,
    ):
        yield Node(spool, process, log_file)


def certificate(folder, name, address=LOOPBACK):
    """A self-signed certificate, which is its own authority, and its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", 2, "-subj", f"/CN={name}"]
    assert not run(*command, "-addext", f"subjectAltName=IP:{address}", "-keyout", key, "-out", certificate).returncode
    return certificate, key
