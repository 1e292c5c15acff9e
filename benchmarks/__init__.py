"""Lockstep beside its rivals. `python -m benchmarks --help` lists the parts; docs/performance.md has the method."""

import os
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]

# The generated data, the two network namespaces and the null CUDA runtime are those of the tests.
sys.path.append(str(REPOSITORY / "tests"))
# Each side is forked, which a process that has started CUDA cannot be. Some libraries look for a GPU on import.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
