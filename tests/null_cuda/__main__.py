"""python -m tests.null_cuda [--gpus N] COMMAND...: run a command on the null CUDA runtime."""

import argparse
import os
import sys

from . import Machine, UnavailableError

parser = argparse.ArgumentParser(
    prog="python -m tests.null_cuda", description="Run a command on the null CUDA runtime."
)
parser.add_argument("--gpus", type=int, default=Machine.gpus)
parser.add_argument("--memory-mb", type=int, default=Machine.memory_mb, help="of each GPU")
parser.add_argument("--odd-gpu", type=int, metavar="NUMBER", help="this GPU is another model")
parser.add_argument("--old-driver", action="store_true", help="the GPUs are listed, but CUDA does not start")
parser.add_argument("--nccl-log", type=os.path.abspath, metavar="FILE", help="gets a line for each NCCL call")
parser.add_argument("--if-available", action="store_true", help="where the runtime cannot be built, say so and succeed")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = vars(parser.parse_args())
command, optional = options.pop("command"), options.pop("if_available")
if not command:
    parser.error("give a command")
try:
    os.execvpe(command[0], command, Machine(**options).environment())
except UnavailableError as error:
    print(f"Not run: {error}.", file=sys.stderr)
    sys.exit(0 if optional else 1)
