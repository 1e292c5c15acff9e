"""Scalar losses as people write them. Each takes a model's outputs, with three columns, and labels from 0 to 2."""

import torch
import torch.nn.functional as F


def ignoring(y):
    return y.masked_fill(y == 0, -100)


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


def weights_like(out):
    return out.new_tensor([1.0, 5.0, 0.3])


def in_place(out, y):
    loss = (each(out, y) * (y > 0)).sum()
    loss /= (y > 0).sum()
    loss *= 3
    return loss


def guarded(out, y):
    return each(out, y)[y == 1].mean() if (y == 1).any() else 0 * out.sum()


OF_THE_WHOLE_BATCH = {
    "a mean": lambda out, y: F.cross_entropy(out, y),
    "ignored labels": lambda out, y: F.cross_entropy(out, ignoring(y)),
    "class weights": lambda out, y: F.cross_entropy(out, y, weights_like(out)),
    "smoothed, weighted and ignored": lambda out, y: F.cross_entropy(
        out, ignoring(y), weights_like(out), label_smoothing=0.1
    ),
    "a loss module": lambda out, y: torch.nn.NLLLoss(ignore_index=0)(out.log_softmax(1), y),
    "pixels": lambda out, y: F.cross_entropy(
        out[..., None, None].expand(-1, 3, 2, 2), ignoring(y).view(-1, 1, 1).expand(-1, 2, 2)
    ),
    "a mask": lambda out, y: (each(out, y) * (y > 0)).sum() / (y > 0).sum(),
    "a mask, times a constant": lambda out, y: 0.5 * torch.div((each(out, y) * (y > 0)).sum(), (y > 0).sum()) / 3,
    "a clamped mask": lambda out, y: (each(out, y) * (y == 1)).sum() / (y == 1).sum().clamp(min=1),
    "a mask and an epsilon": lambda out, y: (each(out, y) * (y == 1)).sum() / ((y == 1).sum() + 1e-9),
    "a count on the host": lambda out, y: (each(out, y) * (y == 1)).sum() / max(int((y == 1).sum()), 1),
    "a ratio of means": lambda out, y: (each(out, y) * (y + 1)).mean() / (y + 1.0).mean(),
    "normalised weights": lambda out, y: (each(out, y) * ((y + 1) / (y + 1).sum())).sum(),
    "selected rows": lambda out, y: F.mse_loss(out[y > 0], torch.ones_like(out[y > 0])),
    "in place": in_place,
    "a guard against no labels": guarded,
    "two terms with one count": lambda out, y: F.cross_entropy(out, ignoring(y)) + out[y > 0].square().mean(),
    "a stack of terms": lambda out, y: torch.stack([F.cross_entropy(t * out, ignoring(y)) for t in (1, 2)]).mean(),
    "a loop over examples": lambda out, y: sum(row.square().mean() for row in out) / len(out),
    "a difference of means": lambda out, y: (out[:, 0] + 100).mean() - (out[:, 1] + 100).mean(),
    "a constant first": lambda out, y: torch.arange(7.0).mean() + out.square().mean(),
    "a clamped mask, cast": lambda out, y: (each(out, y) * (y == 1)).sum() / (y == 1).sum().clamp(min=1).float(),
    "a divergence": lambda out, y: F.kl_div(out.log_softmax(1), F.one_hot(y, 3).to(out), reduction="batchmean"),
}


def dice(out, y):
    predicted = out.softmax(1)[:, 1]
    return 1 - 2 * (predicted * (y > 0)).sum() / (predicted.sum() + (y > 0).sum())


DEPENDING_ON_THE_CUT = {
    "a sum": lambda out, y: F.cross_entropy(out, y, reduction="sum"),
    "a sum over a fixed size": lambda out, y: each(out, y).sum() / 12,
    "a mean plus a small sum": lambda out, y: F.cross_entropy(out, y) + 0.02 * out.abs().sum(),
    "Dice": dice,
    "a root": lambda out, y: out.square().mean().sqrt(),
    "a contrastive loss": lambda out, y: F.cross_entropy(5 * out @ out.T, torch.arange(len(out))),
    "a contrastive loss for each example": lambda out, y: each(5 * out @ out.T, torch.arange(len(out))),
    "a balance of experts": lambda out, y: F.cross_entropy(out, y) + out.softmax(1).mean(0).square().sum(),
    "terms with different counts": lambda out, y: F.cross_entropy(out, ignoring(y)) + out.square().mean(),
    "the hardest examples": lambda out, y: each(out, y).topk(max(1, len(y) // 2)).values.mean(),
    "normalised advantages": lambda out, y: (out[:, 0] * (y - y.to(out).mean())).mean(),
}
