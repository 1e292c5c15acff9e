"""Train each job twice on a GPU, and compare the bits: graphs against eager steps, or 3 NCCL ranks against one."""

import argparse
import os
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import torch

import lockstep
from benchmarks.measuring import DRY_RUN, gpu_computes, isolated
from benchmarks.recipes import JOBS, config_for, recipe_for

COMPARISONS = {
    "graphs": ({"nproc": 1, "graphs": True}, {"nproc": 1, "graphs": False}),
    "ranks": ({"nproc": 3, "graphs": True, "backend": "nccl"}, {"nproc": 1, "graphs": True}),
}
_STEPS = 8


def train(name: str, data: Path | None, scratch: Path, nproc: int, **settings: Any) -> dict[str, Any]:
    recipe = recipe_for(name, data, scratch, large=False)
    micro = recipe.config_defaults()["micro_batch_size"]

    def main() -> None:
        if nproc > torch.cuda.device_count():
            # NCCL lets ranks share a GPU if it takes them for separate hosts.
            os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        recipe.build(config).fit()

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        sizes = {"steps": _STEPS, "eval_every": _STEPS // 2, "batch_size": 3 * micro}
        config = config_for(recipe, run_dir=folder, device="cuda", trackers=(), **sizes, **settings)
        lockstep.launch(main, nproc)
        run = lockstep.Run(folder)
        return {
            "bits": (run.summary["weights_sha256"], run.losses(), run.summary["metrics"].get("val")),
            "fallbacks": [line for line in (run.path / "train.log").read_text().splitlines() if "runs eagerly" in line],
        }


def verdict(first: dict[str, Any], second: dict[str, Any], dry_run: bool) -> tuple[bool, str]:
    """Return whether the two runs pass, and what to say of them."""
    if first["fallbacks"]:
        return False, f"FAILED, as not all was captured. {first['fallbacks'][0]}"
    if dry_run:
        return True, "both runs reached their ends; a dry run has no bits to compare"
    if len(set(first["bits"][1].values())) < 2:
        return False, "FAILED, as the loss never changed, so equal bits would prove nothing"
    if first["bits"] != second["bits"]:
        step = next((step for step, loss in first["bits"][1].items() if loss != second["bits"][1].get(step)), None)
        return False, f"FAILED: the bits differ, {f'from step {step} on' if step else 'but not in any training loss'}"
    return True, f"equal weights ({first['bits'][0][:16]}), losses and validation after {_STEPS} steps"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.equal_bits", description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--data", type=Path, help="holds mnist/ and cifar10*/; without them, random pixels stand in")
    options = parser.parse_args()
    dry_run = not gpu_computes()
    failed = False
    torch.set_num_threads(1)  # this process forks the others, and OpenMP's threads do not survive a fork
    if dry_run:
        print(DRY_RUN)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOCKSTEP_CACHE"] = os.path.join(scratch, "cache")
        for name in options.jobs:
            job = partial(train, name, options.data, Path(scratch))
            try:
                runs = [isolated(partial(job, **settings)) for settings in COMPARISONS[options.comparison]]
                passed, said = verdict(*runs, dry_run)
            except (Exception, SystemExit):
                traceback.print_exc()
                passed = False
                said = "FAILED with an error"
            failed = failed or not passed
            print(f"{name}: {said}", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
