import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from null_cuda import stop_before_values
from safetensors.torch import load_file, save_file
from support import plain, toys
from support.cli import assert_refused, contents, lockstep_here, succeeded
from support.pictures import class_folders
from support.tiny_run import Points, command, train

from lockstep import Run
from lockstep.run import manifest
from lockstep.run.tensors import weights
from lockstep.tools.provenance import covering, obstacle, stretches


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Killed on 2 processes and on 3, finished on 1. It keeps steps 15, 20 and 24."""
    run = tmp_path_factory.mktemp("verify") / "run"
    train(run, 2, ema=0.9, kill_at=12)
    train(run, 3, ema=0.9, kill_at=18, log_every=2)
    train(run, ema=0.9)
    assert [(launch["step"], launch["world_size"]) for launch in Run(run).launches()] == [(0, 2), (10, 3), (15, 1)]
    return run


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    return shutil.copytree(original, tmp_path / "run")


def verify(capfd, run, *flags, **script):
    return lockstep_here(capfd, "verify", run, *flags, "--", *command(run_dir=run, **{"ema": 0.9} | script))


def line(result, subject):
    (found,) = [line for line in result.out.splitlines() if line[16:].startswith(f"{subject}:")]
    return " ".join(found.split())


def nudge(path, key=None):
    """Change one number by the least that it can."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    values = tensors[key or "5.weight"].view(-1)
    values[0] = torch.nextafter(values[0], torch.tensor(9.0))
    save_file(tensors, path, metadata={"format": "pt"})


def reseal(checkpoint):
    """Make the checksums fit the files again, as a careful forger would."""
    content = manifest.read(checkpoint)
    content["files"] = {name: manifest.describe_file(checkpoint / name) for name in content["files"]}
    content["weights_sha256"] = weights.sha256(load_file(checkpoint / "model.safetensors"))
    manifest.write(checkpoint, content)


def edit_json(path, change):
    rows = [
        json.loads(row) for row in (path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()])
    ]
    for row in rows:
        change(row)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_killed_and_resized_run_passes_and_is_left_untouched(run, capfd, tmp_path):
    before = contents(run)
    result = succeeded(verify(capfd, run, "--full", nproc=4))
    for steps in ("1 to 15", "16 to 20", "21 to 24"):
        assert line(result, f"steps {steps}") == f"ok steps {steps}: the same bits on 4 processes"
    assert all(line(result, f"{name}.safetensors").startswith("ok") for name in ("model", "ema", "best"))
    assert result.out.endswith(" is verified.\n")
    assert contents(run) == before
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.usefixtures("forked_replays")
def test_a_changed_sample_that_the_fingerprint_misses_fails_in_the_replay(run, capfd):
    shutil.rmtree(run / "checkpoints" / "step-00000020")
    result = verify(capfd, run, changed=40)
    assert result.status == 1
    assert line(result, "steps 1 to 15").startswith("skipped")
    assert line(result, "steps 16 to 24").startswith("FAILED steps 16 to 24: the run and its replay part at step")


@pytest.mark.usefixtures("forked_replays")
def test_changed_data_fails_with_the_resume_message(run, capfd):
    result = verify(capfd, run, changed=0)
    assert result.status == 1
    assert line(result, "steps 16 to 24").startswith("FAILED")
    assert "the train data has other content" in result.out


@pytest.mark.parametrize(
    "name",
    [
        *("model.safetensors", "ema.safetensors", "best.safetensors"),
        *("checkpoints/step-00000015/model.safetensors", "checkpoints/step-00000020/best.safetensors"),
    ],
)
@pytest.mark.parametrize("harm", [nudge, lambda path: path.unlink(), lambda path: path.write_bytes(b"short")])
def test_a_changed_weight_file_fails_and_is_named(run, capfd, name, harm):
    harm(run / name)
    result = lockstep_here(capfd, "verify", run)
    assert result.status == 1
    (failure,) = [line for line in result.out.splitlines() if line.startswith("FAILED")]
    assert all(part in failure for part in name.split("/"))


def test_new_weights_with_a_summary_to_match_fail_against_the_checkpoint(run, capfd):
    nudge(run / "model.safetensors")
    forged = weights.sha256(load_file(run / "model.safetensors"))
    edit_json(run / "summary.json", lambda summary: summary.update(weights_sha256=forged))
    assert "the last checkpoint has" in line(lockstep_here(capfd, "verify", run), "model.safetensors")


@pytest.mark.usefixtures("forked_replays")
def test_forged_checksums_do_not_survive_the_replay_and_later_spans_start_afresh(run, capfd):
    first = run / "checkpoints" / "step-00000015"
    nudge(first / "best.safetensors")
    reseal(first)
    shutil.rmtree(run / "checkpoints" / "step-00000020")
    losses = run / "losses.csv"
    losses.write_text(losses.read_text().replace("\n22,", "\n22,1"))
    result = verify(capfd, run, "--full")
    assert result.status == 1
    assert "step 15: the best weights differ in 5.weight" in line(result, "steps 1 to 15")
    assert "step 22: the loss is 1" in line(result, "steps 16 to 24")


@pytest.mark.usefixtures("forked_replays")
def test_forged_weights_and_optimizer_state_are_found_by_the_replay(run, capfd):
    shutil.rmtree(run / "checkpoints" / "step-00000015")
    middle, last = Run(run).checkpoints()
    key = next(name for name in load_file(middle / "state.safetensors") if name.startswith("state/average"))
    nudge(middle / "state.safetensors", key)
    nudge(last / "model.safetensors")
    reseal(middle)
    reseal(last)
    result = verify(capfd, run, "--full")
    assert f"step 20: the saved state differs in {key}" in line(result, "steps 1 to 20")
    assert "step 24: the weights differ in 5.weight" in line(result, "steps 21 to 24")


@pytest.mark.usefixtures("forked_replays")
def test_a_run_whose_checkpoints_were_deleted_is_replayed_to_its_weights(run, capfd):
    shutil.rmtree(run / "checkpoints")
    result = verify(capfd, run)
    assert line(result, "steps 1 to 24").startswith("ok")
    assert line(result, "ema.safetensors").startswith("not verifiable")
    assert result.status == 3


def test_nothing_that_the_run_folder_names_is_run(run, capfd, tmp_path):
    planted = tmp_path / "planted.py"
    planted.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(run / "run.json", lambda header: header.update(recipe=f"{planted}:Mine"))
    edit_json(run / "launches.jsonl", lambda launch: launch.update(command=[sys.executable, str(planted)]))
    result = lockstep_here(capfd, "verify", run)
    assert result.status == 3
    assert f"lockstep verify {run} -- lockstep train" in line(result, "steps 16 to 20")
    assert not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("forked_replays")
def test_steps_outside_the_promise_are_not_verifiable_and_the_rest_are_replayed(tmp_path, capfd):
    run = tmp_path / "run"
    train(run, 2, steps=10, strategy="ddp", ema=0.9)
    train(run, steps=15, ema=0.9, eval_every=2)
    result = verify(capfd, run, steps=15)
    assert result.status == 3
    assert line(result, "steps 6 to 10").startswith(
        "not verifiable steps 6 to 10: they ran outside the promise: the ddp"
    )
    assert line(result, "steps 11 to 15").startswith("ok")


@pytest.mark.usefixtures("forked_replays")
def test_a_clipped_fsdp_run_is_replayed_as_one_on_one_process(tmp_path, capfd):
    train(tmp_path / "run", 3, steps=10, strategy="fsdp", clip_grad_norm=0.1, ema=0.9)
    result = verify(capfd, tmp_path / "run", steps=10, clip_grad_norm=0.1, ema=0.9)
    assert result.status == 0 and "the same bits on 1 process" in line(result, "steps 6 to 10")


@pytest.mark.usefixtures("forked_replays")
def test_steps_from_another_torch_are_not_verifiable_even_if_the_bits_would_match(run, capfd):
    edit_json(run / "launches.jsonl", lambda launch: launch["versions"].update(torch="2.0.0"))
    result = verify(capfd, run)
    assert result.status == 3
    for steps in ("16 to 20", "21 to 24"):
        assert f"they ran with torch 2.0.0, and the replay has {torch.__version__}" in line(result, f"steps {steps}")


def test_a_run_with_no_checkpoint_is_not_verifiable(tmp_path, capfd):
    train(tmp_path / "run", 2, kill_at=3)
    result = verify(capfd, tmp_path / "run")
    assert result.status == 3
    assert "no whole checkpoint" in result.out


@pytest.mark.usefixtures("forked_replays")
def test_a_run_that_only_a_time_limit_ended_is_replayed_to_that_step(tmp_path, capfd):
    settings = {"time_limit": "1h", "checkpoint_every": "1h", "ema": 0.9}
    train(tmp_path / "run", body=lambda trainer, progress: progress.step == 11 and trainer.stop(), **settings)
    assert line(succeeded(verify(capfd, tmp_path / "run", **settings)), "steps 1 to 11").startswith("ok")


@pytest.mark.usefixtures("forked_replays")
def test_a_checkpoint_from_the_middle_of_a_validation_passes(tmp_path, capfd, monkeypatch):
    run, read = tmp_path / "run", Points.__getitem__

    def read_and_signal(points, index):
        if (len(points), index) == (20, 4):
            os.kill(os.getpid(), signal.SIGTERM)
        return read(points, index)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        train(run, steps=10, body=lambda *_: patch.setattr(Points, "__getitem__", read_and_signal))
    assert manifest.read(run / "checkpoints" / "step-00000008")["state"]["unfinished"]
    train(run, steps=10)
    result = succeeded(verify(capfd, run, steps=10, ema=None))
    assert [line(result, f"steps {steps}")[:2] for steps in ("6 to 8", "9 to 10")] == ["ok", "ok"]


@pytest.mark.gpu
def test_a_gpu_run_passes_on_another_number_of_processes(tmp_path, capfd):
    run = tmp_path / "digits"
    arguments = ["digits", "--steps", "30", "--device", "cuda", "--nproc", "1", "--run-dir", run]
    subprocess.run([sys.executable, "-m", "lockstep", "train", *arguments], check=True)
    verified = succeeded(lockstep_here(capfd, "verify", run, "--nproc", 3))
    stop_before_values()
    assert line(verified, "steps 1 to 30").startswith("ok")


def test_a_built_in_recipe_is_replayed_from_step_0_when_it_has_one_checkpoint(tmp_path, capfd, monkeypatch):
    run = tmp_path / "digits"
    succeeded(lockstep_here(capfd, "train", "digits", "--steps", 6, "--width", 4, "--nproc", 2, "--run-dir", run))
    # Neither a module in the current folder nor a launch setting among the recipe's may take effect.
    (run / "lockstep.py").write_text("open('ran', 'w')")
    edit_json(run / "run.json", lambda header: header["settings"].update(max_restarts=-1))
    monkeypatch.chdir(run)
    before = contents(run)
    result = succeeded(lockstep_here(capfd, "verify", ".", "--nproc", 3))
    assert line(result, "steps 1 to 6") == "ok steps 1 to 6: the same bits on 3 processes"
    assert contents(run) == before


@pytest.mark.usefixtures("forked_replays")
def test_data_that_has_moved_is_asked_for_but_changed_classes_and_scores_fail(tmp_path, capfd):
    data, run = class_folders(tmp_path / "data"), tmp_path / "run"
    small = ["--model", "test_resnet", "--image-size", 16, "--steps", 2, "--batch-size", 4, "--nproc", 1]
    succeeded(lockstep_here(capfd, "train", "classify", "--data", data, *small, "--run-dir", run))
    data.rename(tmp_path / "moved")
    result = lockstep_here(capfd, "verify", run)
    assert result.status == 3 and f"the data is not at {data}" in line(result, "steps 1 to 2")
    assert "is verified" in succeeded(lockstep_here(capfd, "verify", run, "--data", tmp_path / "moved")).out

    edit_json(run / "run.json", lambda header: header["info"]["classes"].reverse())
    edit_json(run / "summary.json", lambda summary: summary["best"].update(value=0.99))
    result = lockstep_here(capfd, "verify", run, "--data", tmp_path / "moved")
    assert result.status == 1 and "info differs from the replay's in classes" in line(result, "steps 1 to 2")
    assert "best score is not in metrics.jsonl" in line(result, "summary.json")


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine with no GPU")
@pytest.mark.usefixtures("forked_replays")
def test_a_gpu_run_is_not_verifiable_without_a_gpu(run, capfd):
    edit_json(run / "launches.jsonl", lambda launch: launch.update(device="cuda (H200)"))
    result = verify(capfd, run, device="cuda")
    assert result.status == 3
    assert "this machine has no GPU" in line(result, "steps 16 to 24")


def test_a_signal_ends_the_replay_and_removes_its_files(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    started = tmp_path / "pid"
    script = f"echo $$ > {started}.new; mv {started}.new {started}; exec sleep 600"
    with subprocess.Popen([sys.executable, "-m", "lockstep", "verify", run, "--", "sh", "-c", script]) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not psutil.pid_exists(int(started.read_text()))
    assert not list((tmp_path / "scratch").glob("lockstep-replay-*"))


def test_bad_commands_are_refused(run, capfd):
    assert_refused(lockstep_here(capfd, "verify", run, "--", "train.py"), "-- python train.py")
    assert_refused(lockstep_here(capfd, "verify", run, "--", "true"), "without training")
    assert_refused(lockstep_here(capfd, "verify", run, "--nproc", 2, "--", "true"), "--nproc")
    assert_refused(lockstep_here(capfd, "verify", run, "--nproc", 0), "1 or more")


@pytest.mark.parametrize("name", ["verify", "diff", "report"])
def test_a_folder_that_is_no_run_or_is_newer_is_refused(run, capfd, tmp_path, name):
    others = [run] * (name == "diff")
    assert_refused(lockstep_here(capfd, name, *others, tmp_path / "scratch"), "not a Lockstep run")
    assert_refused(lockstep_here(capfd, name, *others, tmp_path / "nowhere"), "does not exist")
    edit_json(run / "run.json", lambda header: header.update(format=99))
    assert_refused(lockstep_here(capfd, name, *others, run), "99", "Upgrade")


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 6)), min_size=1, max_size=6))
def test_each_step_is_credited_to_the_last_launch_that_took_it(history):
    launches, owners = [], []
    for number, (back_to, taken) in enumerate(history):
        owners = owners[:back_to]
        launches.append({"step": len(owners), "number": number})
        owners += [number] * taken
    parts = stretches(launches, len(owners))
    assert [part.launch["number"] for part in parts for _ in range(part.start, part.end)] == owners
    for start in range(len(owners)):
        for end in range(start + 1, len(owners) + 1):
            assert [launch["number"] for launch in covering(launches, start, end)] == sorted(set(owners[start:end]))


def test_only_devices_and_libraries_stand_in_the_way_of_a_replay():
    def launch(device="cpu (AVX2)", **versions):
        return {"device": device, "versions": {"torch": "2.14.1", "python": "3.11.7"} | versions, "outside_promise": []}

    assert obstacle([launch()], launch(python="3.12.0", timm="1.0")) is None
    assert "AVX512" in obstacle([launch()], launch("cpu (AVX512)"))
    assert "partly" in obstacle([launch(), launch(torch="2.13.0")], None)
    assert "the replay runs outside" in obstacle([launch()], launch() | {"outside_promise": ["ddp"]})


def test_best_weights_stand_when_the_loops_body_changes_the_model_after_the_last_validation(tmp_path, capfd):
    trainer = toys.trainer(tmp_path, **plain.job(val=plain.DATA, steps=4))
    for _ in trainer.steps():
        trainer.model[0].weight.detach().clamp_(-0.1, 0.1)
    assert Run(tmp_path).summary["best"]["step"] == 4
    assert line(lockstep_here(capfd, "verify", tmp_path), "best.safetensors").startswith("ok")
