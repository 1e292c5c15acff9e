"""`lockstep why`, `replay --trace` and `export --step`, on a script with planted causes."""

import json
import math
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import plain, planted, step_kinds, toys
from support.cli import assert_refused, lockstep_here, succeeded
from support.jobs import fork

from lockstep import Run
from lockstep.cluster import replay_request
from lockstep.cluster.replay_request import Inspection
from lockstep.replay import digests, trace
from lockstep.tools import rerun
from lockstep.tools.why import sizes

START_INTERPRETER = rerun._start


class Forked:
    """The script in a fork, which saves the seconds of a new interpreter."""

    def __init__(self, command, environment, log):
        def script():
            os.setpgid(0, 0)
            os.environ.update(environment)
            sys.stdout = sys.stderr = open(log, "a", buffering=1)  # noqa: SIM115
            planted.run_script(command[2:])

        self.process = fork(script)
        self.pid = self.process.pid

    def poll(self):
        return self.process.exitcode

    def wait(self, timeout=None):
        self.process.join(timeout)


def command(name, cause="none", **options):
    return shlex.join([sys.executable, planted.__file__, name, cause, json.dumps(options)])


def train(name, cause="none", status=0, **options):
    """Train a run in a process of its own, and return its command."""
    process = Forked(shlex.split(command(name, cause, **options)), {}, f"{name}.log")
    process.wait()
    assert process.poll() == status, Path(f"{name}.log").read_text()
    return command(name, cause, **options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    planted.train(folder / "a")  # here, so that its imports are made once, and not in each fork
    return folder / "a"


@pytest.fixture
def why(original, tmp_path, monkeypatch, capfd):
    """Runs `lockstep why` beside the run `a`. The result also has the rows of its table."""
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "a").parent)
    monkeypatch.setattr(rerun, "_start", Forked)

    def run(*arguments, status=1):
        result = lockstep_here(capfd, "why", *arguments)
        assert result.status == status, result.out + result.err
        result.rows = dict(re.findall(r"^  (\S+(?: \S+)*)  +(.*)", result.out, re.MULTILINE))
        return result

    return run


@pytest.fixture
def against(why):
    """Trains the run `b` with a cause, and asks why it differs from `a`."""
    return lambda *cause, **options: why(
        "a", "b", "--command-a", command("a"), "--command-b", train("b", *cause, **options)
    )


def test_equal_runs_are_said_to_agree_on_any_number_of_processes(why):
    b = train("b", nproc=3)
    assert "The runs agree bit for bit" in why("a", "b", status=0).out
    result = why("a", "b", "--step", 4, "--command-a", command("a"), "--command-b", b, status=0)
    assert result.out.endswith("Step 4 agrees bit for bit: the samples, the operators' results and the update.\n")


def test_a_changed_label_is_named_with_its_sample(why, tmp_path):
    commands = [train("first", shuffle=False), train("second", "label", shuffle=False)]
    before = toys.contents(tmp_path)
    result = why("first", "second", "--command-a", commands[0], "--command-b", commands[1])
    # In order, sample 29 is in the third batch of 12, at place 1 of its micro-batch 1.
    assert (result.rows["step"], result.rows["micro-batch"], result.rows["sample"]) == ("3", "1", "29, in row 1")
    assert (result.rows["part"], result.rows["difference"]) == ("batch[1]", "2 in first and 0 in second")
    assert "in 1 of the step's 12 samples" in result.out and "from the checkpoint of step 2" in result.out
    assert toys.contents(tmp_path) == before


def test_a_changed_augmentation_in_the_dataset_is_named_with_its_reader(against):
    result = against("augmentation")
    assert result.rows["part"] == "batch[0]" and planted.line("reader") in result.rows["source"]
    assert "in 12 of the step's 12 samples" in result.out and "rounding" not in result.out


def test_a_changed_transform_is_named_with_its_operator(why):
    commands = [train("first", in_memory=True), train("second", "transform", in_memory=True)]
    result = why("first", "second", "--command-a", commands[0], "--command-b", commands[1])
    assert (result.rows["pass"], result.rows["operator"]) == ("transform", "aten.mul")
    assert planted.line("transform") in result.rows["source"] and "is 0.1 in first and 0.2 in second" in result.out


def test_one_layer_s_epsilon_is_another_computation_though_it_is_as_small_as_rounding(against):
    result = against("epsilon", nproc=3)
    assert (result.rows["pass"], result.rows["module"]) == ("forward", "head.norm (LayerNorm)")
    assert result.rows["operator"] == "aten.native_layer_norm" and planted.line("norm") in result.rows["source"]
    assert 1e-7 < float(result.rows["difference"].split()[1]) < 1e-4
    assert "`eps` is 1e-05 in a and 1e-06 in b. So this is another computation." in result.out


def test_a_changed_custom_backward_is_found_behind_a_metric_that_only_one_script_has(against):
    result = against("backward")
    assert (result.rows["pass"], result.rows["module"]) == ("backward", "head (Head)")
    assert planted.line("custom backward") in result.rows["source"]
    assert planted.line("custom forward") in result.rows["forward line"]
    assert 0.5 < float(result.rows["difference"].split()[1]) / (0.1 / 0.6) < 2


def test_another_optimizer_setting_is_named_at_the_first_update_that_it_changes(against):
    result = against("optimizer")
    assert "in the update" in result.out and "momentum is 0.9 in a and 0.8 in b" in result.out
    assert (result.rows["step"], result.rows["optimizer"]) == ("2", "SGD")


@pytest.mark.parametrize(
    ("cause", "options", "words"),
    [
        ("activation", {}, ["a: aten.relu", "b: aten.gelu", "another computation"]),
        ("momentum", {}, ["batchnorm (BatchNorm2d)", "`momentum` is 0.1 in a and 0.2 in b"]),
        ("none", {"seed": 5}, ["which samples are read", "The seed is 0 in a and 5 in b"]),
        ("none", {"clip_grad_norm": 0.1}, ["in the update", "clip_grad_norm is None in a and 0.1 in b"]),
        ("none", {"skip_steps": [4]}, ["step 4", "Only b has that step in its skip_steps"]),
    ],
)
def test_other_causes(against, cause, options, words):
    out = against(cause, **options).out
    assert all(word in out for word in words), out


def test_a_cause_is_found_among_the_micro_batches_that_take_turns_under_sync_batchnorm(why):
    commands = [train("first", sync_batchnorm=True), train("second", "epsilon", sync_batchnorm=True, nproc=2)]
    result = why("first", "second", "--command-a", commands[0], "--command-b", commands[1])
    assert result.rows["module"] == "head.norm (LayerNorm)" and result.rows["micro-batch"].startswith("0")


def run_jobs(monkeypatch, jobs):
    """Make the command `python planted.py NAME` train that one of these jobs."""
    monkeypatch.setattr(planted, "run_script", lambda arguments: toys.fit(arguments[0], **jobs[arguments[0]]))
    return [train(name) for name in jobs]


@pytest.mark.parametrize("kind", ["phases", "batch_loss"])
def test_other_kinds_of_step_are_traced_with_the_run_s_bits_on_one_rank_and_three(why, monkeypatch, kind):
    job = plain.job(**step_kinds.KINDS[kind], steps=3)
    if kind == "phases":
        changed = {"phases": step_kinds.phases(3, lambda *given: scaled(step_kinds.generator_step(*given)))}
    else:
        changed = {"batch_loss": lambda *given: scaled(step_kinds.contrast(*given))}
    commands = run_jobs(monkeypatch, {"first": job, "second": job | changed | {"nproc": 3}})
    result = why("first", "second", "--command-a", commands[0], "--command-b", commands[1])
    assert "1.5 * " in result.rows["source"] and "The replay of" not in result.out
    assert result.rows.get("phase") == ("generator" if kind == "phases" else None)


def scaled(values):
    return values | {"loss": 1.5 * values["loss"]}


def test_a_step_is_traced_on_a_gpu_after_steps_that_were_graphs(null_gpu, tmp_path):
    def trace_step():
        wanted = Inspection(5, 0, 0, False, str(tmp_path / "found.json"), traces=2)
        request = {"run_dir": str(tmp_path / "scratch"), "save_at": [5], "inspection": wanted}
        os.environ[replay_request.VARIABLE] = json.dumps(request)
        with pytest.raises(SystemExit):
            toys.trainer(tmp_path / "unused", **plain.job(device="cuda", precision="bf16")).fit()

    null_gpu.call(trace_step)
    first, second = trace.read(tmp_path / "outcome.json").phases[0].graphs
    assert [value.name for value in first.values] == [value.name for value in second.values]
    # A GPU's backward pass runs in another thread.
    assert any(value.place.stage == "backward" and "(Linear)" in value.place.module for value in first.values)


@pytest.mark.parametrize(
    ("cause", "line", "words"),
    [
        ("generator", "generator", ["aten.randn", "a generator of its own, which is not seeded"]),
        ("numpy", "numpy", ["no operator of the step has made", "not seeded"]),
        ("unseeded reader", "reader", ["in the data", "not seeded"]),
    ],
)
def test_one_run_is_enough_to_find_a_generator_that_is_not_seeded(why, cause, line, words):
    result = why("b", "--command-a", train("b", cause, steps=2))
    assert planted.line(line) in result.rows["source"] and all(word in result.out for word in words), result.out
    assert cause == "unseeded reader" or " why b --command-a " in Path("b/train.log").read_text()


def test_two_runs_with_a_generator_that_is_not_seeded(why):
    result = why(
        "first", "second", *("--command-a", train("first", "generator")), "--command-b", train("second", "generator")
    )
    assert planted.line("generator") in result.rows["source"] and "ran outside the promise" in result.out


def test_a_step_that_repeats_is_said_to(why, monkeypatch):
    monkeypatch.setattr(rerun, "_start", START_INTERPRETER)
    result = why("a", "--command-a", f"PLANTED=none {command('a', 'numpy', nproc=2)}", status=0)
    assert "Step 5 repeats bit for bit, and is the run's." in result.out
    assert not Path("after-training.txt").exists()


def test_another_kernel_is_found_through_two_trace_files_and_looks_like_rounding(why, capfd):
    for name, script in (("a", command("a")), ("b", train("b", "kernel"))):
        arguments = ("replay", name, "--step", 1, "--trace", f"{name}.trace", "--", *shlex.split(script))
        assert "The replay has the run's bits." in succeeded(lockstep_here(capfd, *arguments)).out
    assert "make its trace there" in why("a", "b", "--", *shlex.split(command("a"))).out
    assert why("a", "b.trace", "--command-a", command("a")).rows["module"] == "conv (Conv2d)"
    shutil.rmtree("a")
    shutil.rmtree("b")
    result = why("a.trace", "b.trace")
    assert (result.rows["module"], result.rows["operator"]) == ("conv (Conv2d)", "aten.convolution")
    assert planted.line("conv") in result.rows["source"] and "This looks like rounding." in result.out
    assert "mkldnn.enabled is true in a.trace and false in b.trace" in result.out
    why("a.trace", "a.trace", status=0)

    text = Path("a.trace").read_text()
    for content, words in [
        (text.replace('"trace":[1,', '"trace":[2,'), "Trace the same step"),
        (text[:-9], "a whole trace"),
        (text.replace('"forward"', "7"), "damaged"),
        (text.replace('trace":1', 'trace":9'), "another version"),
    ]:
        Path("c.trace").write_text(content)
        assert_refused(why("a.trace", "c.trace", status=2), words)
    Path("c.trace").write_text(text.replace("(Conv2d)", r"\u001b[2J"))
    assert "\x1b" not in why("c.trace", "b.trace").out


def test_a_bit_that_flips_on_one_rank_is_named_with_that_rank(against, why):
    result = against("flip", nproc=3)
    assert (result.rows["step"], result.rows["micro-batch"]) == (str(planted.FAULTY_STEP), "1, on rank 1 in b")
    assert result.rows["pass"] == "backward" and planted.line("flip") in result.rows["source"]
    assert "In b, only what rank 1 has computed differs." in result.out

    # If the fault does not come again, the replays show which run had it.
    out = why("a", "b", "--command-a", command("a"), "--command-b", command("b", nproc=3)).out
    assert "b had a fault that does not come again, such as a flipped bit on one of its 3 ranks" in out


def test_the_command_that_a_failed_audit_gives_finds_the_first_operator_to_read_a_flipped_bit(why):
    script = train("b", "memory", status=1, nproc=3, audit_every=4)
    arguments = shlex.split(re.search(r"it gets wrong: .*? why (b --step 4) --command-a", Path("b.log").read_text())[1])
    result = why(*arguments, "--command-a", script)
    assert planted.line("after the fault") in result.rows["source"] and "a single value" in result.rows["difference"]
    assert "flipped bit" in result.out and "suspect that rank's device" in result.out and "run on rank 1" in result.out


def test_runs_without_checksums_are_followed_back_to_the_step_at_which_their_weights_parted(why):
    b = train("b", "optimizer", keep_every=None)
    for name in "ab":
        Path(name, "step_checksums.csv").unlink()
    shutil.rmtree("a/checkpoints")
    result = why("a", "b", "--command-a", command("a"), "--command-b", b)
    assert "The runs part at step 3: the loss" in result.out and "momentum is 0.9" in result.out
    assert result.rows["step"] == "2"


def test_replay_notices_a_changed_gradient_under_an_equal_loss(why, capfd):
    result = lockstep_here(capfd, "replay", "a", "--step", 3, "--", *shlex.split(command("a", "backward")))
    assert result.status == 1 and "bit for bit the run's" in result.out
    assert "But compared with the run, the gradient differs" in result.out


def test_bad_input_is_refused_and_nothing_is_run(why, capfd, tmp_path, monkeypatch):
    train("b", "epsilon")
    monkeypatch.setattr(rerun, "_start", None)
    before = toys.contents(tmp_path)
    for arguments, words in [
        (["why", "a", "b"], ["never runs code that only a run folder names", "--command-a"]),
        (["why", "a", "b", "--command-a", "true"], ["Your own code trained b", "--command-b"]),
        (["why", "a", "--command-b", "true"], ["second run"]),
        (["why", "a", "--command-a", "python 'train.py"], ["No closing quotation"]),
        (["why", "a", "--step", 9, "--command-a", "true"], ["no step 9"]),
        (["why", "a", "c"], ["c does not exist"]),
        (["why", "a", "a/losses.csv"], ["neither a run folder nor a whole trace"]),
        (["replay", "a", "--step", 1, "--trace", "a/losses.csv"], ["exists, and is no trace"]),
        (["replay", "a", "--step", 1, "--trace", "gone/a.trace"], ["cannot be written"]),
        (["export", "a", "--step", 3], ["never runs code", "give its command: -- "]),
        (["export", "a", "--step", 7], ["no step 7"]),
        (["export", "a", "--step", 2, "--weights", "best"], ["each choose a step"]),
        (["export", "a", "--", "true"], ["Add --step"]),
    ]:
        assert_refused(lockstep_here(capfd, *arguments), *words)
    assert toys.contents(tmp_path) == before


def test_export_gives_any_step_the_weights_of_a_run_that_ended_there(why, capfd):
    script = train("long", ema=0.9, nproc=3)
    for step, words in ((3, "rebuilt from the checkpoint of step 2"), (4, "the run's own checkpoint")):
        train("short", ema=0.9, steps=step)
        for which in ("ema", "last"):
            arguments = ["--weights", "last"] if which == "last" else []
            result = lockstep_here(capfd, "export", "long", "--step", step, *arguments, "--", *shlex.split(script))
            assert words in succeeded(result).out
            exported = load_file(f"long-step-{step}.safetensors")
            torch.testing.assert_close(exported, Run("short").weights(which), rtol=0, atol=0)
        assert json.loads(Path(f"long-step-{step}.safetensors.json").read_text())["step"] == step


@pytest.mark.parametrize("has_checksums", [True, False])
def test_export_refuses_a_step_whose_update_is_not_the_run_s(why, capfd, has_checksums):
    if not has_checksums:
        Path("a/step_checksums.csv").unlink()
    result = lockstep_here(capfd, "export", "a", "--step", 3, "--", *shlex.split(command("a", "backward")))
    assert result.status == 1 and f"part at step {3 if has_checksums else 4}" in result.err
    assert not list(Path().glob("*.safetensors*"))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from([2, 16, 17, 500, 4088, 70_000]), st.sampled_from([1e-6, 1e-3, 1.0]), st.integers(0, 999))
def test_the_size_of_a_difference_is_estimated_well(length, scale, seed):
    generator = torch.Generator().manual_seed(seed)
    first = torch.randn(length, generator=generator)
    second = first + scale * torch.randn(length, generator=generator)
    estimate = math.dist(digests.of_tensor(first).sketch, digests.of_tensor(second).sketch)
    assert 1 / 3 < estimate / torch.dist(first.double(), second.double()) < 3

    second = first.clone()
    second[seed % length] += 0.5
    size = sizes.between(digests.of_tensor(first), digests.of_tensor(second))
    assert not size.is_rounding and (length < 64 or size.text.startswith("5.0e-01 in what seems a single value"))


def test_a_digest_follows_the_values_and_not_their_layout():
    images = torch.randn(2, 3, 5, 5)
    assert digests.of_tensor(images.to(memory_format=torch.channels_last)) == digests.of_tensor(images)
    assert digests.of_tensor(images.to_sparse()) == digests.of_tensor(images)
    for dtype in (torch.bfloat16, torch.bool, torch.complex64, torch.int64):
        assert digests.of_tensor(torch.ones(100, dtype=dtype)).norm == 10
    masked = digests.of_tensor(torch.tensor([3.0, -math.inf, 4.0] + [0.0] * 20))
    assert (masked.norm, masked.nonfinite) == (5, 1)
