"""Resuming, extending, stopping on a signal, and never losing a checkpoint."""

import json
import os
import re
import resource
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import toys
from torch.optim import lr_scheduler as schedulers

import lockstep
from lockstep.errors import RunError
from lockstep.run.tensors import weights


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """30 steps. Copy it before changing it."""
    toys.fit(folder := tmp_path_factory.mktemp("unbroken"), steps=30, checkpoint_every=10)
    return folder


@pytest.fixture(scope="module")
def original_at_20(tmp_path_factory):
    toys.fit(folder := tmp_path_factory.mktemp("at_20") / "run", checkpoint_every=10)
    return folder


@pytest.fixture
def at_20(original_at_20, tmp_path):
    return shutil.copytree(original_at_20, tmp_path / "run")


@pytest.fixture
def shared_tmp():
    """A folder that another user can reach, which pytest's own are not."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def saved_steps(run_dir):
    return [int(path.name[5:]) for path in lockstep.Run(run_dir).checkpoints()]


def exit_status(run_dir, nproc, **options):
    with pytest.raises(SystemExit) as ended:
        toys.fit(run_dir, nproc, **options)
    return ended.value.code


def test_a_run_folder_has_what_the_contract_names(unbroken):
    names = {"config.yaml", "metrics.jsonl", "train.log", "model.safetensors", "best.safetensors", "summary.json"}
    assert names <= {path.name for path in unbroken.iterdir()}
    assert [path.name for path in sorted((unbroken / "checkpoints").iterdir())] == [
        f"step-000000{n}0" for n in (1, 2, 3)
    ]
    summary = json.loads((unbroken / "summary.json").read_text())
    assert (summary["status"], summary["step"], summary["world_size"]) == ("finished", 30, 1)
    assert summary["metrics"]["val"].keys() == {"loss", "accuracy", "count"}
    rows = lockstep.Run(unbroken).metrics()
    assert [row["step"] for row in rows if row["split"] == "val"] == [16, 30]
    losses = list(lockstep.Run(unbroken).losses().values())
    assert [row["loss"] for row in rows if row["split"] == "train"][-1] == pytest.approx(sum(losses[25:]) / 5)
    toys.network().load_state_dict(load_file(unbroken / "model.safetensors"))
    assert (unbroken / "model.safetensors").stat().st_mode == (unbroken / "config.yaml").stat().st_mode


def test_raising_the_length_gives_the_bits_of_a_longer_run(tmp_path):
    options = {"eval_every": 4, "patience": 50, "scheduler_interval": "step"}
    options["scheduler"] = lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    toys.fit(tmp_path / "a", epochs=2, **options)
    for length in ({"steps": 7}, {"steps": 7}, {"epochs": 1}, {"steps": 21}, {"epochs": 2}):
        toys.fit(tmp_path / "b", **length, **options)
    assert toys.outcome(tmp_path / "b") == toys.outcome(tmp_path / "a")


@pytest.mark.parametrize(
    "schedule",
    [
        lambda steps: lambda o: schedulers.CosineAnnealingLR(o, steps),
        lambda steps: lambda o: schedulers.LambdaLR(o, lambda step: 1 - step / steps),
        lambda steps: lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=10),
        lambda steps: (
            lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.CosineAnnealingLR(o, steps)], [2])
        ),
    ],
)
def test_a_schedule_that_depends_on_the_length_is_not_extended(tmp_path, schedule):
    toys.fit(tmp_path, steps=10, scheduler=schedule(10), scheduler_interval="step")
    before = toys.contents(tmp_path)
    with pytest.raises(lockstep.InputError, match="--init-from"):
        toys.trainer(tmp_path, steps=15, scheduler=schedule(15), scheduler_interval="step")
    assert toys.contents(tmp_path) == before


def test_only_the_newest_checkpoints_are_kept(tmp_path):
    toys.fit(tmp_path, checkpoint_every=3, keep_checkpoints=2)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000018", "step-00000020"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-30] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["model.safetensors", "state.safetensors", "manifest.json"])
@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 100), os.remove, flip_a_bit])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(at_20, unbroken, capsys, name, harm):
    harm(at_20 / "checkpoints/step-00000020" / name)
    trainer = toys.trainer(at_20, steps=30, checkpoint_every=10)
    assert trainer.step == 10
    assert re.search(f"Warning.*step-00000020 is damaged: {name}", capsys.readouterr().out)
    trainer.fit()
    assert toys.outcome(at_20) == toys.outcome(unbroken)
    assert (at_20 / "checkpoints/step-00000020.damaged").is_dir()


def test_with_no_whole_checkpoint_a_run_never_starts_again_in_silence(at_20):
    for path in at_20.glob("checkpoints/*/state.safetensors"):
        path.unlink()
    with pytest.raises(lockstep.InputError, match=r"step-00000020 is damaged.*step-00000010 is damaged.*--fresh"):
        toys.trainer(at_20)
    shutil.rmtree(at_20 / "checkpoints")
    with pytest.raises(lockstep.InputError, match="checkpoints are gone"):
        toys.trainer(at_20)


def test_a_run_from_a_newer_format_is_refused(at_20):
    header = json.loads((at_20 / "run.json").read_text())
    (at_20 / "run.json").write_text(json.dumps(header | {"format": 99}))
    with pytest.raises(lockstep.InputError, match=r"format version 99.*Upgrade"):
        toys.trainer(at_20)


@pytest.mark.parametrize("line", ["{", "[1]", '{"split": "val"}', '{"step": 7}'])
def test_a_damaged_log_line_is_named(tmp_path, unbroken, line):
    shutil.copy(unbroken / "run.json", tmp_path)
    (tmp_path / "metrics.jsonl").write_text(f'{{"step": 1, "split": "val"}}\n{line}\n')
    with pytest.raises(lockstep.InputError, match="Line 2 of"):
        lockstep.Run(tmp_path).metrics()


@pytest.mark.parametrize("change", [{"id": "' OR 1"}, {"recipe": 3}, {"config": None}])
def test_a_damaged_header_is_named(tmp_path, unbroken, change):
    (tmp_path / "run.json").write_text(json.dumps(json.loads((unbroken / "run.json").read_text()) | change))
    with pytest.raises(lockstep.InputError, match="is not complete"):
        lockstep.Run(tmp_path)


def fill_the_disk(run_dir):
    """Writes past this size now fail in the kernel. The cluster tests fill a real file system."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)


def deny_writes(run_dir):
    (run_dir / "checkpoints").chmod(0o555)
    if os.geteuid() == 0:  # root may write anywhere
        for path in (run_dir, *run_dir.iterdir()):
            os.chown(path, 65534, 65534)
        os.seteuid(65534)


@pytest.mark.parametrize(("fault", "cause"), [(fill_the_disk, "File too large"), (deny_writes, "Permission denied")])
def test_a_failed_write_names_path_and_cause_and_keeps_the_old_checkpoint(shared_tmp, capfd, fault, cause):
    run_dir, options = shared_tmp / "run", {"checkpoint_every": 5, "keep_checkpoints": 1}

    def main(faulty):
        trainer = toys.trainer(run_dir, state={"ballast": torch.nn.Linear(200, 200)}, **options)
        for progress in trainer.steps():
            if progress.step == 7 and faulty and trainer.is_leader:
                while not saved_steps(run_dir):
                    time.sleep(0.01)
                fault(run_dir)

    with pytest.raises(SystemExit) as ended:
        lockstep.launch(lambda: main(True), nproc=2)
    assert ended.value.code == 1
    assert re.search(f"Could not write {run_dir}/checkpoints/step-00000010: {cause}", capfd.readouterr().err)
    assert [path.name for path in (run_dir / "checkpoints").iterdir()] == ["step-00000005"]
    (run_dir / "checkpoints").chmod(0o755)
    main(False)
    assert lockstep.Run(run_dir).summary["weights_sha256"] == toys.fit(shared_tmp / "other")["weights_sha256"]


@pytest.mark.parametrize(
    ("number", "everyone"), [(signal.SIGTERM, False), (signal.SIGINT, False), (signal.SIGTERM, True)]
)
def test_a_signal_during_backward_saves_once_at_that_step(tmp_path, unbroken, number, everyone):
    def send(gradient):
        launcher = psutil.Process().parent()
        ranks = [child for child in launcher.children() if child.children()]
        for process in (
            [*ranks, *(worker for rank in ranks for worker in rank.children())] if everyone else [psutil.Process()]
        ):
            process.send_signal(number)

    def step(model, batch, step_number):
        values = toys.classify(model, batch)
        if step_number == 6 and model.training and lockstep.cluster.world.current().rank == 1:
            values["loss"].register_hook(send)
        return values

    assert exit_status(tmp_path, 2, steps=30, step=step, workers=2) == 128 + number
    summary = lockstep.Run(tmp_path).summary
    assert (summary["status"], summary["step"], summary["metrics"], saved_steps(tmp_path)) == ("stopped", 7, {}, [7])
    toys.fit(tmp_path, steps=30)
    assert toys.outcome(tmp_path) == toys.outcome(unbroken)


def test_a_signal_cuts_a_validation_short_and_the_resume_repeats_it(tmp_path, unbroken):
    calls = []

    def step(model, batch):
        if not model.training:
            calls.append(os.kill(os.getpid(), signal.SIGTERM))
        return toys.classify(model, batch)

    assert exit_status(tmp_path, 1, steps=30, step=step) == 143
    assert (len(calls), saved_steps(tmp_path)) == (1, [16])
    assert [progress.step for progress in toys.trainer(tmp_path, steps=30).steps()] == list(range(16, 31))
    assert toys.outcome(tmp_path) == toys.outcome(unbroken)


def test_the_time_limit_counts_across_restarts_and_may_be_the_only_limit(tmp_path):
    first = toys.fit(tmp_path / "a", 2, steps=None, time_limit=0.2)
    assert (first["status"], first["reason"], first["metrics"]["val"]["count"]) == ("stopped", "time_limit", 23)
    assert toys.fit(tmp_path / "a", steps=None, time_limit=0.2)["step"] == first["step"]
    longer = toys.fit(tmp_path / "a", steps=None, time_limit=first["seconds"] + 2)
    assert longer["step"] > first["step"]
    assert longer["weights_sha256"] == toys.fit(tmp_path / "b", steps=longer["step"])["weights_sha256"]


def test_a_duration_between_checkpoints_saves_on_all_ranks(tmp_path):
    toys.fit(tmp_path, 2, steps=4, checkpoint_every="0.001ms", keep_checkpoints=9)
    assert saved_steps(tmp_path) == [1, 2, 3, 4]


def test_a_second_job_on_a_folder_in_use_is_refused(tmp_path):
    early = toys.trainer(tmp_path)
    for progress in toys.trainer(tmp_path, steps=3).steps():
        if progress.step == 2:
            with pytest.raises(lockstep.InputError, match="in use by another job"):
                toys.trainer(tmp_path, fresh=True)
    with pytest.raises(lockstep.InputError, match="Another job has saved"):
        early.fit()
    assert lockstep.Run(tmp_path).summary["status"] == "finished"


def test_fresh_moves_the_old_run_aside_whole(at_20):
    before = toys.outcome(at_20)
    assert toys.fit(at_20, fresh=True, seed=5, steps=3)["step"] == 3
    assert toys.outcome(at_20.with_name("run.old-1")) == before


def test_a_run_with_no_checkpoint_starts_again_and_is_kept_if_the_settings_changed(tmp_path, capsys):
    def crash(seed):
        with pytest.raises(ZeroDivisionError):
            trainer = toys.trainer(tmp_path / "run", seed=seed)
            for progress in trainer.steps():
                trainer.model[1].num_batches_tracked += 1  # so the failure leaves no checkpoint
                _ = 1 / (17 - progress.step)
        return (tmp_path / "run" / "best.safetensors").read_bytes()

    assert crash(seed=0) == (first := crash(seed=0))
    assert "starts from step 0" in capsys.readouterr().out
    assert crash(seed=1) != first == (tmp_path / "run.old-1" / "best.safetensors").read_bytes()


@pytest.mark.parametrize("form", ["run", "safetensors", "ddp checkpoint"])
def test_a_new_run_starts_from_given_weights(tmp_path, unbroken, form):
    given, source = load_file(unbroken / "model.safetensors"), tmp_path / "weights"
    if form == "safetensors":
        save_file(given, source)
    elif form == "ddp checkpoint":
        torch.save({"epoch": 3, "state_dict": {f"module.{key}": value for key, value in given.items()}}, source)
    trainer = toys.trainer(tmp_path / "new", init_from=unbroken if form == "run" else source, seed=9)
    torch.testing.assert_close(dict(trainer.model.state_dict()), given, atol=0, rtol=0)


def test_a_nan_loss_names_step_rank_and_sample_and_is_never_saved(tmp_path, capfd):
    values = torch.ones(60)
    values[17] = torch.nan  # step 3 reads 12 to 17, and rank 1 the last two of them
    job = {
        "model": toys.Scalar,
        "step": lambda m, b: {"loss": m.w * b[0]},
        "train": lockstep.Tensors(values),
        "val": None,
    }
    assert exit_status(tmp_path, 2, shuffle=False, checkpoint_every=1, **job) == 1
    printed = capfd.readouterr().err
    assert len(re.findall(r"loss is nan at step 3 on rank 1 .* training sample 17\.", printed)) == 1
    assert "Traceback" not in printed
    assert (saved_steps(tmp_path), lockstep.Run(tmp_path).summary["status"]) == ([1, 2], "failed")
    assert lockstep.Run(tmp_path).weights()["w"].isfinite()


def test_a_nan_gradient_under_a_finite_loss_is_never_saved(tmp_path):
    job = {"model": toys.Scalar, "step": lambda m, b: {"loss": (m.w * 0).sqrt() * b[0]}, "val": None}
    with pytest.raises(RunError, match="w is NaN after step 1"):
        toys.trainer(tmp_path, train=lockstep.Tensors(torch.ones(6)), steps=1, **job).fit()
    assert saved_steps(tmp_path) == []


def test_out_of_memory_says_which_flag_to_lower(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)Allocator.*Out of memory\. Lower --micro-batch-size from 6 to 3"):
        toys.trainer(tmp_path, step=lambda *_: torch.empty(2**60, dtype=torch.uint8), micro_batch_size=6).fit()
    assert toys.fit(tmp_path, micro_batch_size=3)["status"] == "finished"


def test_a_launch_clears_what_a_kill_left_and_none_of_the_user_s_files(at_20):
    users = [".tmp/notes.txt", ".tmpbackup", ".tmp-1-notes.json", "images/plots/step-25.png", "checkpoints/.tmp-mine"]
    ours = [".tmp-77-best.safetensors", ".tmpA1b2C3", "checkpoints/.tmp-step-00000025/model.safetensors"]
    ours.append("images/plots/.tmp-77-step-00000019.png")
    for name in users + ours:
        (at_20 / name).parent.mkdir(parents=True, exist_ok=True)
        (at_20 / name).write_text("x")
    os.utime(at_20 / ".tmpbackup", (0, 0))
    toys.fit(at_20, steps=21)
    assert [name for name in users + ours if (at_20 / name).exists()] == users


def test_a_new_run_does_not_take_another_program_s_pictures_for_its_own(tmp_path):
    (tmp_path / "images/plots").mkdir(parents=True)
    (tmp_path / "images/plots/step-00000025.png").write_text("x")
    with pytest.raises(lockstep.InputError, match=r"holds images/plots/step-00000025.png but no run.json"):
        toys.trainer(tmp_path)


def test_a_slow_disk_holds_up_no_step_and_still_gets_the_best_weights(tmp_path, monkeypatch):
    disk_is_free, write = threading.Event(), weights.write
    monkeypatch.setattr(weights, "write", lambda *args, **options: disk_is_free.wait(300) and write(*args, **options))
    data = lockstep.Tensors(torch.ones(6))

    def step(model, batch):
        return {"loss": -model.w * batch[0], "score": -(model.w - 6).abs()}  # w is the step's number

    job = {"model": toys.Scalar, "optimizer": toys.plain_sgd, "step": step, "train": data, "val": data}
    for progress in toys.trainer(tmp_path, best_metric="score", best_mode="max", steps=9, **job).steps():
        if progress.step == 8:
            assert not (tmp_path / "best.safetensors").exists()
            disk_is_free.set()
    for folder in (tmp_path, tmp_path / "checkpoints/step-00000009"):
        assert load_file(folder / "best.safetensors")["w"].item() == pytest.approx(6)


def test_repeating_a_finished_run_keeps_its_times(tmp_path):
    toys.fit(tmp_path, steps=7)
    before = lockstep.Run(tmp_path).timing()
    toys.fit(tmp_path, steps=7)
    assert lockstep.Run(tmp_path).timing() == before and [row["step"] for row in before] == [5, 7]
