"""One job, run by Lockstep and by each rival. Each takes a workload and a stopwatch that it ticks once a step."""

import dataclasses
import itertools
import logging
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import accelerate
import lightning
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Subset

import lockstep
from benchmarks.measuring import Stopwatch, cores
from benchmarks.workloads import Workload


def with_lockstep(work: Workload, watch: Stopwatch, compiled: bool = False) -> None:
    """Train with the default strategy, and with metrics, TensorBoard and checkpoints on."""
    given = work.given
    with tempfile.TemporaryDirectory() as folder:
        config = dataclasses.replace(work.config, run_dir=folder, steps=watch.total, graphs=True, compile=compiled)
        trainer = lockstep.Trainer(
            config, model=given.model, optimizer=given.optimizer, step=given.step, train=given.train
        )
        for progress in trainer.steps():
            watch.tick(lambda: progress.loss)  # noqa: B023


def hand_written(work: Workload, watch: Stopwatch) -> None:
    """Train in a usual hand-written loop.

    It has fp32, stock DDP and DistributedSampler, per-image transforms, the default optimizer and `.item()` each step.
    """
    device = work.config.device
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    # DDP reads sizes back from the GPU as it starts and as it orders its buckets. In a dry run they would be zeros.
    spared = {"init_sync": False, "find_unused_parameters": True} if work.dry_run else {}
    model = nn.parallel.DistributedDataParallel(_model(work, tuned=False).to(device), **spared)
    optimizer = work.given.optimizer(model.module)
    for group in optimizer.param_groups:
        group["fused"] = None
    sampler = DistributedSampler(work.per_sample)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    options = {"num_workers": work.hand_written_workers, "pin_memory": device == "cuda", "drop_last": True}
    loader = DataLoader(work.per_sample, work.config.micro_batch_size, sampler=sampler, **options)

    def epochs() -> Iterator[Any]:
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from loader

    batches = epochs()
    for _ in range(watch.total):
        optimizer.zero_grad()
        total = 0.0
        for batch in itertools.islice(batches, work.accumulate):
            moved = batch.to(device) if torch.is_tensor(batch) else [tensor.to(device) for tensor in batch]
            loss = _loss(work, model, moved) / work.accumulate
            loss.backward()
            total += loss.item()
        optimizer.step()
        watch.tick(lambda: total)  # noqa: B023
    dist.destroy_process_group()


def with_lightning(work: Workload, watch: Stopwatch, compiled: bool = False) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            model = _model(work)
            self.model = torch.compile(model) if compiled else model

        def training_step(self, batch: Any, number: int) -> torch.Tensor:
            loss = _loss(work, self.model, batch)
            self.last = loss.detach()
            return loss

        def on_train_batch_end(self, outputs: Any, batch: Any, number: int) -> None:
            if (number + 1) % work.accumulate == 0:
                watch.tick(lambda: self.last)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.given.optimizer(self.model)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    lightning.Trainer(
        accelerator=work.config.device,
        devices=1,
        precision="bf16-mixed" if work.config.device == "cuda" else "32-true",
        accumulate_grad_batches=work.accumulate,
        max_epochs=1,
        barebones=True,  # no logger, progress bar or checkpoints
    ).fit(Module(), _tuned_loader(work, watch))


def with_accelerate(work: Workload, watch: Stopwatch, compiled: bool = False, resident: bool = False) -> None:
    """Train with Accelerate. With `resident`, it is fed batches that are already on the device."""
    on_gpu = work.config.device == "cuda"
    accelerator = accelerate.Accelerator(
        cpu=not on_gpu,
        mixed_precision="bf16" if on_gpu else "no",
        gradient_accumulation_steps=work.accumulate,
        dynamo_backend="inductor" if compiled else "no",
        dataloader_config=accelerate.DataLoaderConfiguration(non_blocking=on_gpu),
    )
    model = _model(work).to(accelerator.device)
    model, optimizer, loader = accelerator.prepare(model, work.given.optimizer(model), _tuned_loader(work, watch))
    batches: Iterable[Any] = itertools.cycle(list(itertools.islice(loader, 8))) if resident else loader
    for batch in itertools.islice(batches, watch.total * work.accumulate):
        with accelerator.accumulate(model):
            loss = _loss(work, model, batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            watch.tick(loss.detach)


def bare_graph(work: Workload, watch: Stopwatch) -> None:
    """Train as fast as can be.

    The data is on the GPU and the whole step in one CUDA graph, with no metrics, checks or checkpoints.
    """
    model = _model(work).cuda()
    data = work.given.train
    examples = torch.as_tensor(data.indices if isinstance(data, Subset) else range(len(data)), device="cuda")
    data = data.dataset if isinstance(data, Subset) else data
    optimizer = work.given.optimizer(model)
    tensors = [tensor.cuda() for tensor in data.tensors]
    for group in optimizer.param_groups:
        if "capturable" in group:
            group["capturable"] = True

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        drawn = torch.randint(len(examples), (work.accumulate, work.config.micro_batch_size), device="cuda")
        for rows in examples[drawn]:
            columns = [tensor[rows] for tensor in tensors]
            batch = data.transform(*columns) if data.transform else columns
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                loss = _loss(work, model, batch)
            (loss / work.accumulate).backward()
        optimizer.step()
        return loss.detach()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            watch.tick(step().item)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step()
    for _ in range(watch.total - 3):
        graph.replay()
        watch.tick(loss.item)


def _model(work: Workload, tuned: bool = True) -> nn.Module:
    torch.set_num_threads(work.config.threads)
    torch.manual_seed(work.config.seed)
    torch.backends.cudnn.benchmark = tuned
    return work.given.model().to(memory_format=torch.channels_last if tuned else torch.contiguous_format)


def _loss(work: Workload, model: nn.Module, batch: Any) -> torch.Tensor:
    return work.given.step(model, batch)["loss"].mean()


def _tuned_loader(work: Workload, watch: Stopwatch) -> DataLoader:
    """Return a loader of one long epoch, so that workers start once.

    On a CPU, workers would take the cores from the step.
    """
    on_gpu = work.config.device == "cuda"
    workers = max(1, min(16, cores() - 2)) if on_gpu else 0
    sampler = RandomSampler(work.per_sample, num_samples=watch.total * work.config.batch_size)
    options = {"num_workers": workers, "pin_memory": on_gpu, "prefetch_factor": 4 if workers else None}
    return DataLoader(work.per_sample, work.config.micro_batch_size, sampler=sampler, **options)
