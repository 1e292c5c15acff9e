"""Time an image folder's first and second opening, at several sizes.

    python benchmarks/image_index.py --files 10000 100000 1000000 --scratch /some/local/disk

Each measurement is a new process. CPU time includes its workers. Memory is the peak of the process, and the private
memory that a loader worker adds while it reads the whole set.
"""

import argparse
import io
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLASSES = 100
SIZE = 16


def make_folder(root: Path, files: int) -> None:
    from PIL import Image

    buffer = io.BytesIO()
    header = 54
    Image.new("RGB", (SIZE, SIZE)).save(buffer, "BMP")
    blank = buffer.getvalue()
    for label in range(CLASSES):
        folder = root / f"class_{label:03}"
        folder.mkdir(parents=True)
        for number in range(files // CLASSES):
            (folder / f"IMG_{number:07}.bmp").write_bytes(blank[:header] + os.urandom(len(blank) - header))


def cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def open_folder(root: Path) -> dict[str, float]:
    from lockstep.datasets import image_folder

    wall = time.perf_counter()
    cpu = cpu_seconds()
    data = image_folder(root, SIZE)
    return {
        "wall": time.perf_counter() - wall,
        "cpu": cpu_seconds() - cpu,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "files": sum(map(len, data.values())),
    }


def worker_memory(root: Path) -> dict[str, float]:
    """Return the anonymous memory that a forked worker dirties by reading every picture and label."""
    from lockstep.datasets import image_folder

    def dirty() -> float:
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1024

    images = image_folder(root, SIZE)["train"]
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        for index in range(len(images)):
            images[index]
        os.write(writer, str(dirty()).encode())
        os._exit(0)
    os.waitpid(child, 0)
    return {"worker": float(os.read(reader, 100))}


def in_new_process(job: str, root: Path) -> dict[str, float]:
    environment = os.environ | {"LOCKSTEP_CACHE": str(root.parent / "cache")}
    command = [sys.executable, __file__, "--job", job, "--scratch", str(root)]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def measure(files: int, scratch: Path | None, repeats: int) -> str:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        root = Path(folder, "data")
        make_folder(root, files)
        first = in_new_process("open", root)
        later = [in_new_process("open", root) for _ in range(repeats)]
        worker = in_new_process("worker", root)["worker"]
    walls = [run["wall"] for run in later]
    return (
        f"{first['files']:>9,} files | first: {first['wall']:.1f} s, {first['cpu']:.1f} s CPU, {first['peak']:.0f} MB"
        f" | cached: {statistics.median(walls):.2f} s ({min(walls):.2f} to {max(walls):.2f}),"
        f" {statistics.median(run['cpu'] for run in later):.2f} s CPU, {max(run['peak'] for run in later):.0f} MB"
        f" | a worker adds {worker:.1f} MB | load {os.getloadavg()[0]:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--scratch", type=Path, help="where to write the files; a million take 5 GB")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--job", choices=["open", "worker"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps((open_folder if arguments.job == "open" else worker_memory)(arguments.scratch)))
        return
    for files in arguments.files:
        print(measure(files, arguments.scratch, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
