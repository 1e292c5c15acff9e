"""A real S3 server on loopback, and a link to it that can be slowed, cut and taken down."""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from support.jobs import free_ports, wait_for

from lockstep.cluster.signals import die_with_parent

KEY_ID = "LOCKSTEPTESTKEYID7Q2"
SECRET = "k9/only+for+this+test+server+4xW"
BUCKET = "bucket"
_INSTALLED_BY_CI = Path("~/.cache/lockstep-seaweedfs/bin").expanduser()


def program():
    return shutil.which("weed") or shutil.which("weed", path=_INSTALLED_BY_CI)


def environment(port):
    """All that the AWS libraries read, so that they use no real account and ask no other host."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }


def client(port):
    """For looking at the objects without Lockstep."""
    import s3fs

    place = {"endpoint_url": f"http://127.0.0.1:{port}", "client_kwargs": {"region_name": "us-east-1"}}
    return s3fs.S3FileSystem(key=KEY_ID, secret=SECRET, use_listings_cache=False, skip_instance_cache=True, **place)


class Server:
    """SeaweedFS, with one bucket. What it holds outlasts `stop` and `start`."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(exist_ok=True)
        services = [f"{name}.port{kind}" for name in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self._ports = dict(zip(services, free_ports(len(services)), strict=True))
        self.port = self._ports["s3.port"]
        user = {"name": "test", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
        (self._folder / "users.json").write_text(json.dumps({"identities": [user]}))
        self._process = None

    def start(self):
        flags = {"dir": ".", "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
        flags |= {"master.peers": "none", "master.volumeSizeLimitMB": 1024, "volume.max": 100}
        flags |= {"volume.minFreeSpace": "0", "filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
        flags |= {"s3": "true", "s3.config": "users.json", "s3.port.iceberg": 0} | self._ports
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [program(), "server", *(f"-{name}={value}" for name, value in flags.items())],
                cwd=self._folder,
                env={"HOME": str(self._folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=partial(die_with_parent, os.getpid()),
            )
        wait_for(self._answers, "SeaweedFS to listen")
        wait_for(partial(self._stores, client(self.port)), "SeaweedFS to store an object")

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-3000:]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{self.port}/healthz", timeout=5):
            return True

    def _stores(self, files):
        with contextlib.suppress(OSError):
            if not files.exists(BUCKET):
                files.call_s3("create_bucket", Bucket=BUCKET)
            files.pipe_file(f"{BUCKET}/ready", b"yes")
            return files.cat_file(f"{BUCKET}/ready") == b"yes"


@contextlib.contextmanager
def server(folder):
    started = Server(folder)
    try:
        started.start()
        yield started
    finally:
        started.stop()


class Link:
    """Passes connections on to the server.

    Attributes:
        rate: The bytes a second that go up, over all connections. None is no limit.
        cuts: How many of the next uploads to break off in the middle.
        sent: The bytes that have gone up.
    """

    def __init__(self, server_port):
        self._server_port = server_port
        self._sockets = set()
        self._listeners = []
        self._lock = threading.Lock()
        self._is_up = True
        self.rate, self.cuts, self.sent = None, 0, 0
        self.port = self._serve(socket.create_server(("127.0.0.1", 0)))

    def extend_to(self, host):
        """Listen on the loopback of one of `two_hosts` too."""

        def listen():
            with open(f"/proc/{host.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0  # it moves this thread alone
            return socket.create_server(("127.0.0.1", self.port))

        with ThreadPoolExecutor(1) as pool:
            self._serve(pool.submit(listen).result())

    def go_down(self):
        self._is_up = False
        _hang_up(*self._sockets.copy())

    def come_back(self):
        self._is_up = True

    def close(self):
        self.go_down()
        _hang_up(*self._listeners)

    def _serve(self, listener):
        self._listeners.append(listener)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        return listener.getsockname()[1]

    def _accept(self, listener):
        with contextlib.suppress(OSError), listener:
            while True:
                threading.Thread(target=self._connect, args=(listener.accept()[0],), daemon=True).start()

    def _connect(self, near):
        with near, socket.socket() as far:
            self._sockets |= {near, far}
            with contextlib.suppress(OSError):
                if self._is_up:
                    far.connect(("127.0.0.1", self._server_port))
                    for end in (near, far):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    answers = threading.Thread(target=_pass_down, args=(far, near), daemon=True)
                    answers.start()
                    self._pass_up(near, far)
            _hang_up(near, far)
            self._sockets -= {near, far}

    def _pass_up(self, near, far):
        is_doomed = False
        while chunk := near.recv(2**16):
            if chunk.startswith(b"PUT ") and self.cuts > 0:
                self.cuts -= 1
                is_doomed = True
            if is_doomed and not chunk.endswith(b"\r\n\r\n"):  # this has some of the body
                far.sendall(chunk[:-1])
                return
            with self._lock:
                self.sent += len(chunk)
                rate = self.rate
                time.sleep(len(chunk) / rate if rate else 0)
            far.sendall(chunk)


def _pass_down(far, near):
    with contextlib.suppress(OSError):
        while chunk := far.recv(2**16):
            near.sendall(chunk)
    _hang_up(near, far)


def _hang_up(*sockets):
    """Closing is not enough, as forked jobs have copies of these."""
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
