"""Small image data sets, written in the formats that people have."""

import contextlib
import gzip
import http.server
import struct
import threading
import zlib

import numpy as np
from PIL import Image

COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


def picture(path, colour=(128, 128, 128), size=(24, 20), seed=None, format=None):
    """A noisy patch of one colour. Each file name gives other noise, unless `seed` is set."""
    if seed is None:
        seed = zlib.crc32("/".join(path.parts[-3:]).encode("utf-8", "surrogateescape"))
    noise = np.random.default_rng(seed).integers(-25, 26, (size[1], size[0], 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8)).save(path, format)
    return path


def class_folders(root, each=5, colours=COLOURS):
    for name, colour in colours.items():
        for number in range(each):
            picture(root / name / f"{number}.png", colour)
    return root


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def mnist_files(folder, train=120, test=20):
    """Writes the four files, and returns the arrays by file name."""
    rng = np.random.default_rng(0)
    arrays = {}
    for part, count in (("train", train), ("t10k", test)):
        arrays[f"{part}-images-idx3-ubyte"] = rng.integers(0, 256, (count, 28, 28)) * (rng.random((28, 28)) < 0.2)
        arrays[f"{part}-labels-idx1-ubyte"] = np.arange(count) % 10
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(idx(array)))
    return arrays


def cifar_batches(each=10):
    """{name: (pixels (n, 3072), labels)} for the six batches."""
    rng = np.random.default_rng(0)
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    return {name: (rng.integers(0, 256, (each, 3072), np.uint8), [i % 10 for i in range(each)]) for name in names}


def cifar_binary(root, each=10):
    folder = root / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    for name, (pixels, labels) in cifar_batches(each).items():
        records = (bytes([label]) + row.tobytes() for label, row in zip(labels, pixels, strict=True))
        (folder / f"{name}.bin").write_bytes(b"".join(records))
    return root


@contextlib.contextmanager
def serving(files, before=lambda: None):
    """A loopback server of {name: bytes}. Yields its address and the list of names asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.lstrip("/")
            asked.append(name)
            before()
            if name not in files:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(files[name])))
            self.end_headers()
            self.wfile.write(files[name])

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
