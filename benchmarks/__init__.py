"""Lockstep beside its rivals. `python -m benchmarks --help` lists the parts; docs/performance.md has the method."""

import sys
from pathlib import Path

# The generated motion data and the two network namespaces are those of the tests.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
