"""A small detector of boxes and crosses, whose best weights go by mAP. Needs `pip install torchmetrics pycocotools`.

    python detector.py --nproc 2

mAP ranks the detections of the whole set, so it is no mean over batches. `validate` computes it from `predict`,
which gives every rank all the detections, in order.
"""

import argparse
import random

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.ops import batched_nms, distance_box_iou_loss

import lockstep

SIDE = 32
STRIDE = 4
CLASSES = 2


def make_scene(seed):
    """Return a picture with one to three objects, each in another quarter, and their boxes and labels."""
    draw = random.Random(seed)
    picture = 0.1 * torch.randn(1, SIDE, SIDE, generator=torch.Generator().manual_seed(seed))
    boxes = []
    labels = []
    for left, top in draw.sample([(0, 0), (0, 16), (16, 0), (16, 16)], draw.randint(1, 3)):
        width = draw.randint(7, 13)
        height = draw.randint(7, 13)
        label = draw.randrange(CLASSES)
        x = left + draw.randrange(16 - width)
        y = top + draw.randrange(16 - height)
        shape = picture[0, y : y + height, x : x + width]
        if label == 1:  # a cross
            shape[height // 2] = 1
            shape[:, width // 2] = 1
        else:  # a box
            shape[[0, -1]] = 1
            shape[:, [0, -1]] = 1
        boxes.append([x, y, x + width, y + height])
        labels.append(label)
    return picture, {"boxes": torch.tensor(boxes, dtype=torch.float32), "labels": torch.tensor(labels)}


def collate(samples):
    pictures, targets = zip(*samples, strict=True)
    return torch.stack(pictures), list(targets)


class Detector(nn.Sequential):
    """Each cell of a grid scores the classes of an object whose centre it holds, and gives its box."""

    def __init__(self):
        def block(inputs, outputs, stride):
            return nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()

        super().__init__(*block(1, 16, 2), *block(16, 32, 2), *block(32, 32, 1), nn.Conv2d(32, CLASSES + 4, 3, 1, 1))
        nn.init.constant_(self[-1].bias[:CLASSES], -3)
        middles = torch.arange(STRIDE / 2, SIDE, STRIDE)
        self.register_buffer("centres", torch.cartesian_prod(middles, middles).flip(1))

    def forward(self, pictures):
        logits, before, after = super().forward(pictures).flatten(2).mT.split([CLASSES, 2, 2], -1)
        return logits, torch.cat([self.centres - 5 - before, self.centres + 5 + after], -1)


def step(model, batch):
    pictures, targets = batch
    total = 0
    for logits, boxes, target in zip(*model(pictures), targets, strict=True):
        centres = (target["boxes"][:, :2] + target["boxes"][:, 2:]) / 2
        column, row = (centres // STRIDE).long().T
        cells = row * (SIDE // STRIDE) + column
        wanted = torch.zeros_like(logits)
        wanted[cells, target["labels"]] = 1
        total += F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
        total += 2 * distance_box_iou_loss(boxes[cells], target["boxes"], reduction="sum")
    return {"loss": lockstep.Weighted(total, sum(len(target["labels"]) for target in targets))}  # a mean over objects


def detect(model, batch):
    found = []
    for logits, boxes in zip(*model(batch[0]), strict=True):
        scores, labels = logits.sigmoid().max(1)
        kept = batched_nms(boxes, scores, labels, 0.3)[:5]
        found.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
    return found


def train(args):
    scenes = [make_scene(seed) for seed in range(1080)]
    val = scenes[960:]

    def validate(trainer):
        metric = MeanAveragePrecision(sync_on_compute=False)  # every rank has all the detections already
        metric.update(trainer.predict(val, detect), [target for _, target in val])
        scores = metric.compute()
        return {"mAP": scores["map"], "mAP50": scores["map_50"]}

    return lockstep.Trainer(
        lockstep.Config(run_dir=args.run_dir, epochs=args.epochs, batch_size=24, micro_batch_size=8, best_metric="mAP"),
        model=Detector,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=5e-3),
        step=step,
        train=scenes[:960],
        val=val,
        validate=validate,
        collate=collate,
    ).fit()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run-dir", default="runs/detector")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--nproc", type=int, default=1)
    args = parser.parse_args(argv)
    return lockstep.launch(lambda: train(args), nproc=args.nproc)


if __name__ == "__main__":
    main()
