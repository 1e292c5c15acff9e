"""Kill a random rank of a job at a random moment, again and again, and see how many steps each restart repeats.

    python tests/kills.py --kills 20

The job has no checkpoint interval within its length, so all that it keeps is what the survivors save. In the end its
weights, logs and pictures must be those of one process that was never killed.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from support.jobs import Job, kill, rows_of, summary_of
from torch import nn

import lockstep

RANKS = 3
STEPS_A_KILL = 24
_DATA = torch.Generator().manual_seed(0)
X = torch.randn(120, 6, generator=_DATA)
Y = X.sum(1).sin()


def train(run_dir, steps, notes=None):
    """In `notes`, each rank keeps a file with the last step that it has begun."""
    pid = os.getpid()
    launch, rank = os.environ.get("TORCHELASTIC_RESTART_COUNT"), os.environ.get("RANK")
    note = notes and os.open(notes / f"{launch}-{rank}-{pid}", os.O_WRONLY | os.O_CREAT)

    def step(model, batch, step_number):
        if note and model.training and os.getpid() == pid:  # the checks call it too, in a fork
            os.pwrite(note, b"%8d" % (step_number + 1), 0)
        errors = model(batch[0])[:, 0] - batch[1]
        return {"loss": F.smooth_l1_loss(errors, 0 * errors, reduction="none"), "error": errors.abs()}

    def validate(trainer):
        if trainer.is_leader:
            trainer.log(validated=trainer.step)
        return {}

    settings = {"batch_size": 40, "micro_batch_size": 8, "log_every": 3, "eval_every": 7, "ema": 0.9, "device": "cpu"}
    trainer = lockstep.Trainer(
        lockstep.Config(
            run_dir=run_dir, steps=steps, checkpoint_every="10h", scheduler_interval="step", trackers=(), **settings
        ),
        model=lambda: nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1)),
        optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.003),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995),
        step=step,
        train=lockstep.Tensors(X, Y),
        val=lockstep.Tensors(X[:50], Y[:50]),
        validate=validate,
    )
    for progress in trainer.steps():
        if trainer.is_leader and progress.step % 2:
            trainer.log(drawn=torch.rand(()))
            trainer.log_image("weights", trainer.model[0].weight)


def outcome(run_dir):
    """All that a run leaves, apart from times."""
    run_dir = Path(run_dir)
    files = [run_dir / "metrics.jsonl", *run_dir.glob("*.csv"), *run_dir.glob("*.safetensors")]
    contents = {str(path.relative_to(run_dir)): path.read_bytes() for path in [*files, *run_dir.rglob("*.png")]}
    summary = summary_of(run_dir)
    timed_steps = [row["step"] for row in rows_of(run_dir / "timing.jsonl") if row["step"] < summary["step"]]
    return (
        contents | {"timed steps": timed_steps} | {key: summary[key] for key in ("weights_sha256", "best", "metrics")}
    )


def run_kills(folder, kills, seed, say=print):
    """Return how many steps had been begun and were trained again, for each kill."""
    chance = random.Random(seed)
    notes = folder / "notes"
    notes.mkdir()
    steps = STEPS_A_KILL * (kills + 1)
    victims = [number % RANKS for number in range(kills)]
    chance.shuffle(victims)

    def begun(launch):
        return max((int(path.read_text() or 0) for path in notes.glob(f"{launch}-*")), default=0)

    def wait_for_step(launch, step):
        while begun(launch) < step:
            assert job.status is None, job.output
            time.sleep(0.002)
        return time.monotonic()

    def main():
        lockstep.launch(lambda: train(folder / "killed", steps, notes), RANKS, max_restarts=kills)

    job = Job(main, folder / "log", cwd=folder)
    try:
        for launch, victim in enumerate(victims):
            step = begun(launch - 1) + chance.randrange(1, STEPS_A_KILL // 4)
            step_began = wait_for_step(launch, step)
            time.sleep(chance.uniform(0, 2) * (wait_for_step(launch, step + 1) - step_began))  # at any point of a step
            [note] = notes.glob(f"{launch}-{victim}-*")
            psutil.Process(int(note.name.split("-")[-1])).send_signal(signal.SIGKILL)
            job.wait_until(lambda launch=launch: begun(launch + 1), "the restart")
        assert job.wait() == 0, job.output
    finally:
        kill(job.family())

    # A launch that is killed in its first step is not recorded, so the steps are counted from the output.
    starts = [line for line in job.output.splitlines() if line.startswith(("Training ", "Resuming "))]
    resumed_at = [int(line.split(" at step ")[1].split()[0]) if " at step " in line else 0 for line in starts[1:]]
    repeats = [begun(launch) - step for launch, step in enumerate(resumed_at)]
    for victim, step, repeated in zip(victims, resumed_at, repeats, strict=True):
        say(f"Rank {victim} was killed in step {step + repeated}, and the job went on after step {step}.")

    unbroken = Job(lambda: train(folder / "unbroken", steps), folder / "unbroken.log", cwd=folder)
    assert unbroken.wait() == 0, unbroken.output
    expected, found = outcome(folder / "unbroken"), outcome(folder / "killed")
    assert not [name for name in expected | found if expected.get(name) != found.get(name)]
    return repeats


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="a new folder to keep the runs in")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        home = (flags.folder or Path(temporary)).absolute()
        home.mkdir(exist_ok=True)
        repeated_steps = run_kills(home, flags.kills, flags.seed)
    print(f"The weights, logs and pictures are equal. Steps that were begun twice, for each kill: {repeated_steps}")
    sys.exit(max(repeated_steps) > 2)
