"""launch(reraise=True): an exception comes back as itself, and the script goes on to its next trial."""

import collections
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import traceback

import psutil
import pytest
import torch
from support.cli import python, succeeded
from support.tiny_run import Points, network, step, train

import lockstep
from lockstep.cluster import world
from lockstep.cluster.launch import replies


class KeywordsError(Exception):
    def __init__(self, step, *, loss):
        super().__init__(f"loss {loss} at step {step}")
        self.loss = loss


class PrefixedError(ValueError):
    def __init__(self, text):
        super().__init__(f"bad: {text}")


class SlotsError(OSError):
    __slots__ = ("limit",)

    def __init__(self, limit):
        super().__init__(28, "No space", "a.txt")
        self.limit = limit


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    step: int


SETTINGS = {"sync_batchnorm": False, "trackers": (), "device": "cpu"}


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


@pytest.mark.parametrize(
    "error",
    [
        KeywordsError(3, loss=0.5),
        PrefixedError("x"),
        SlotsError(7),
        FrozenError(step=4),
        KeyError("a"),
        FileNotFoundError(2, "No such file", "a.txt"),
        ModuleNotFoundError("no x", name="x"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        SyntaxError("bad", ("a.py", 1, 2, "x x")),
        json.JSONDecodeError("bad", "{", 1),
        subprocess.CalledProcessError(3, ["ls"], output="text"),
        ExceptionGroup("two", [KeywordsError(1, loss=2), PrefixedError("y")]),
        lockstep.InputError("bad input"),
        SystemExit("a message"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_is_rebuilt_whatever_its_constructor_takes(error):
    back = replies.load_error(replies.dump_error(error, {}), {})
    assert (type(back), str(back), repr(back), vars(back)) == (type(error), str(error), repr(error), vars(error))
    for name in ("errno", "filename", "name", "limit", "code", "lineno"):
        assert getattr(back, name, None) == getattr(error, name, None)


@pytest.mark.parametrize(("nproc", "raising"), [(1, {0}), (3, {1}), (3, {0, 1, 2})])
def test_a_trial_that_raises_is_saved_and_marked_failed_and_the_next_launch_resumes_it(tmp_path, capfd, nproc, raising):
    class PrunedError(KeywordsError):
        pass

    def main(prune_at):
        config = lockstep.Config(run_dir=tmp_path / "a", epochs=3, batch_size=12, micro_batch_size=2, **SETTINGS)
        trainer = lockstep.Trainer(config, model=network, optimizer=adam, step=step, train=Points(96), val=Points(20))
        for progress in trainer.steps():
            if progress.step == prune_at and trainer.rank in raising:
                raise PrunedError(progress.step, loss=0.25)

    children = psutil.Process().children(recursive=True)
    with pytest.raises(PrunedError) as caught:
        lockstep.launch(lambda: main(7), nproc, reraise=True)
    assert (str(caught.value), caught.value.loss) == ("loss 0.25 at step 7", 0.25)
    assert "raise PrunedError" in "".join(traceback.format_exception(caught.value))
    assert "Traceback" not in capfd.readouterr().err
    assert set(psutil.Process().children(recursive=True)) <= set(children)
    run = lockstep.Run(tmp_path / "a")
    assert (run.summary["status"], run.summary["step"], run.checkpoints()[-1].name) == ("failed", 7, "step-00000007")
    assert run.summary["reason"].endswith("PrunedError: loss 0.25 at step 7")
    assert run.summary["error"]["rank"] in raising

    lockstep.launch(lambda: main(None), 1, reraise=True)
    train(tmp_path / "unbroken")
    assert run.summary["weights_sha256"] == lockstep.Run(tmp_path / "unbroken").summary["weights_sha256"]


def test_large_and_unpicklable_parts_the_cause_and_a_class_made_in_main_come_back():
    def main():
        class MadeInMainError(KeywordsError):
            pass

        error = MadeInMainError(1, loss="x" * 5_000_000)
        error.args = ("short",)
        error.lock = threading.Lock()
        error.itself = error
        raise error from PrefixedError("why")

    with pytest.raises(KeywordsError) as caught:
        lockstep.launch(main, 2, reraise=True, max_restarts=1)
    error = caught.value
    assert (type(error).__name__, len(error.loss), error.itself) == ("MadeInMainError", 5_000_000, error)
    assert "lock" in error.lock and str(error.__cause__) == "bad: why"


def test_a_result_has_the_scripts_own_class():
    score = collections.namedtuple("Score", "text")
    result = lockstep.launch(lambda: score("x" * 5_000_000), 2)
    assert type(result) is score and len(result.text) == 5_000_000


def test_a_killed_rank_is_an_error_to_catch_but_a_signal_or_an_exit_ends_the_script():
    def on_rank_one(action):
        def main():
            world.current().barrier()
            if world.current().rank == 1:
                action()
            world.current().barrier()

        return main

    with pytest.raises(RuntimeError, match=r"Rank 1 .* was killed by SIGKILL"):
        lockstep.launch(on_rank_one(lambda: os.kill(os.getpid(), signal.SIGKILL)), 2, reraise=True)
    with pytest.raises(SystemExit, match="143"):
        lockstep.launch(on_rank_one(lambda: (os.kill(os.getppid(), signal.SIGTERM), signal.pause())), 2, reraise=True)
    with pytest.raises(SystemExit, match="3"):
        lockstep.launch(lambda: sys.exit(3), 2, reraise=True)
    for nproc in (0, 1, 2):
        with pytest.raises(lockstep.InputError, match="Give a whole number"):
            lockstep.launch(lambda: lockstep.Config(steps=0), nproc, reraise=True)


SWEEP = """
import os, torch, lockstep

class Pruned(Exception):
    def __init__(self, *, step):
        super().__init__(f"step {step}")

def main(name, prune_at):
    trainer = lockstep.Trainer(
        lockstep.Config(run_dir=name, epochs=1, batch_size=4, micro_batch_size=2, trackers=(), device="cpu"),
        model=lambda: torch.nn.Linear(1, 1),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        step=lambda model, batch: {"loss": model(batch[0])[:, 0] ** 2},
        train=lockstep.Tensors(torch.ones(16, 1)),
    )
    for progress in trainer.steps():
        if progress.step == prune_at and trainer.rank == 1:
            raise Pruned(step=progress.step)

if __name__ == "__main__":
    try:
        lockstep.launch(lambda: main("pruned", 2), 2, reraise=True)
    except Pruned as error:
        print(f"caught {error}\\n", end="")
    os.environ["LOCKSTEP_START_METHOD"] = "fork"
    lockstep.launch(lambda: main("next", None), 2, reraise=True)
"""
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


@pytest.mark.parametrize(("launcher", "scripts"), [((), 1), (TORCHRUN, 2)], ids=["spawned", "torchrun"])
def test_a_scripts_class_is_caught_and_the_next_trial_runs_where_ranks_are_not_forked(tmp_path, launcher, scripts):
    (tmp_path / "sweep.py").write_text(SWEEP)
    done = python(*launcher, "sweep.py", cwd=tmp_path, env=os.environ | {"LOCKSTEP_START_METHOD": "spawn"})
    assert succeeded(done).out.count("caught step 2") == scripts
    pruned, following = (lockstep.Run(tmp_path / name).summary for name in ("pruned", "next"))
    assert (pruned["status"], pruned["error"]["rank"], following["status"]) == ("failed", 1, "finished")
    assert pruned["reason"].endswith("Pruned: step 2")
