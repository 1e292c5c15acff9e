"""TRL's SFTTrainer: the same trainer through `from_transformers`, and through its own `train()`."""

import argparse
import os
import random
import statistics
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import null_cuda
import torch

import lockstep
from benchmarks.measuring import Figure, Stopwatch, alternate, cores, isolated, ratios
from lockstep import compat


@dataclass(frozen=True)
class Job:
    """A Llama with random weights, on random tokens that are packed into rows."""

    device: str
    vocabulary: int
    width: int
    layers: int
    row_length: int
    rows: int
    """In a micro-batch."""
    steps_between_logs: int
    micro_batches: int = 4
    """In a step, over all processes."""


ON_CPU = Job("cpu", vocabulary=4096, width=192, layers=3, row_length=128, rows=2, steps_between_logs=2)
ON_GPU = Job("cuda", vocabulary=49152, width=576, layers=30, row_length=512, rows=4, steps_between_logs=10)
"""It has about the sizes of SmolLM2-135M."""


def make_trainer(job: Job, folder: str, processes: int, watch: Stopwatch) -> Any:
    import datasets
    import tokenizers
    import transformers
    import trl

    class Timer(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            if "loss" in logs:
                watch.tick(lambda: logs["loss"])

    datasets.disable_progress_bars()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    steps = watch.total * job.steps_between_logs
    draw = random.Random(0)
    lengths = [draw.randint(8, job.row_length) for _ in range(2 * steps * job.micro_batches * job.rows)]
    data = datasets.Dataset.from_dict({"input_ids": [draw.choices(range(2, job.vocabulary), k=n) for n in lengths]})
    sizes = {"vocab_size": job.vocabulary, "hidden_size": job.width, "intermediate_size": job.width * 8 // 3}
    sizes |= {"num_hidden_layers": job.layers, "num_attention_heads": job.width // 64}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens, tie_word_embeddings=True))
    args = trl.SFTConfig(
        folder,
        per_device_train_batch_size=job.rows,
        gradient_accumulation_steps=job.micro_batches // processes,
        max_steps=steps,
        packing=True,
        max_length=job.row_length,
        pad_to_multiple_of=job.row_length,
        logging_steps=job.steps_between_logs,
        save_strategy="no",
        use_cpu=job.device == "cpu",
        bf16=job.device == "cuda",
        disable_tqdm=True,
    )
    return trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, callbacks=[Timer()])


def through_lockstep(make: Callable[[], Any], processes: int) -> None:
    lockstep.from_transformers(make, devices=processes).fit()


def without_graphs(make: Callable[[], Any], processes: int) -> None:
    """Train as Lockstep does a step that cannot be a CUDA graph."""
    lockstep.from_transformers(make, devices=processes, graphs=False).fit()


def through_own_train(make: Callable[[], Any], processes: int) -> None:
    # The null runtime's masks are all false, so TRL's output layer would get no token, and take no memory.
    with compat.trl_without_boolean_masks() if null_cuda.is_active() else nullcontext():
        make().train()


def run(job: Job, train: Callable[..., None], processes: int = 1, threads: int = 1, logs: int = 4) -> dict[str, float]:
    """Train, and return the seconds between two logs, and on a GPU the most memory that the process has held."""

    def on_each_rank() -> dict[str, float]:
        torch.set_num_threads(threads)
        watch = Stopwatch(1, logs, job.device)
        train(partial(make_trainer, job, folder, processes, watch), processes)
        if job.device == "cpu":
            return watch.result()
        peaks = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
        replays = {"replays": null_cuda.counters().replays} if null_cuda.is_active() else {}
        return watch.result() | peaks | replays

    with tempfile.TemporaryDirectory() as folder:
        return lockstep.launch(on_each_rank, processes)


def run_on_small_null_gpu(memory_mb: int, job: Job, logs: int) -> dict[str, float]:
    """Train through Lockstep on the null runtime, with only so much memory. Call this in a process of its own."""
    os.environ["NULL_CUDA_MEMORY_MB"] = str(memory_mb)
    return run(job, through_lockstep, logs=logs)


def measure(options: argparse.Namespace) -> tuple[list[Figure], list[str]]:
    """Return the figures, and lines in place of those that a dry run cannot give."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from trl import SFTTrainer  # noqa: F401  (once, before the sides are forked)

    if options.device == "cuda":
        return _on_gpu(options)
    ours = partial(run, ON_CPU, through_lockstep)
    theirs = partial(run, ON_CPU, through_own_train)
    sides = {"ours": ours, "theirs": theirs}
    if cores() > 1:
        sides |= {"ours on 2": partial(ours, 2), "DDP": partial(theirs, 2), "threads": partial(theirs, threads=2)}
    seconds = {side: [run["step"] for run in runs] for side, runs in alternate(sides, options.repeats).items()}
    figures = [_speed("1 core", seconds["ours"], seconds["theirs"], ON_CPU, 1)]
    if cores() > 1:
        faster = min(("DDP", "threads"), key=lambda side: statistics.median(seconds[side]))
        figures.append(
            _speed(f"2 cores, where {faster} is its faster way", seconds["ours on 2"], seconds[faster], ON_CPU, 1)
        )
    return figures, []


def _on_gpu(options: argparse.Namespace) -> tuple[list[Figure], list[str]]:
    job, logs = (replace(ON_GPU, steps_between_logs=2), 1) if options.dry_run else (ON_GPU, 4)
    ways = (through_lockstep, without_graphs, through_own_train)
    results = alternate({train.__name__: partial(run, job, train, logs=logs) for train in ways}, options.repeats)
    ours, _, theirs = results.values()
    memory = [_memory(job, {name: runs[0] for name, runs in results.items()})]
    if not options.dry_run:
        return [_speed("a GPU", [run["step"] for run in ours], [run["step"] for run in theirs], ON_GPU, 1.3)], memory
    their_peak = theirs[0]["reserved"] // 2**20
    tight = isolated(partial(run_on_small_null_gpu, their_peak, job, logs))
    memory.append(
        _memory(job, {f"through lockstep on a GPU of {their_peak:,} MiB, with {tight['replays']} replays": tight})
    )
    for fewer in (replace(job, micro_batches=2), replace(job, micro_batches=1)):  # the fixed sum then needs less
        sides = {
            train.__name__: partial(run, fewer, train, logs=logs) for train in (through_lockstep, through_own_train)
        }
        memory.append(_memory(fewer, {name: isolated(side) for name, side in sides.items()}))
    return [], ["sft: dry run, no time measured. All sides reached their ends.", *memory]


def _memory(job: Job, results: dict[str, dict[str, float]]) -> str:
    peaks = [
        f"{result['allocated'] / 2**20:,.0f} and {result['reserved'] / 2**20:,.0f} {name.replace('_', ' ')}"
        for name, result in results.items()
    ]
    return f"sft: with accumulation {job.micro_batches}, the most MiB allocated and reserved are {'; '.join(peaks)}"


def _speed(where: str, ours: list[float], theirs: list[float], job: Job, target: float) -> Figure:
    milliseconds = [1e3 * statistics.median(side) / job.steps_between_logs for side in (ours, theirs)]
    detail = f"{milliseconds[0]:.0f} ms a step against {milliseconds[1]:.0f} ms"
    return Figure(
        f"sft: speed against its own train(), on {where}", ratios(theirs, ours), at_least=target, detail=detail
    )
