"""The loss over pixels or positions, and the backward pass of the CTC loss."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.compute.operators.sums import Kernel, Spread, wide

# torch's codes for the reductions
_NONE = 0
_MEAN = 1


def pixel_loss(
    torch_kernel: Kernel, log_probs: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    """Return the loss and the labels' total weight. Only the sum in torch's kernel is not deterministic."""
    losses, unused_weight = torch_kernel(log_probs, target, weight, _NONE, ignored)
    if reduction == _NONE:
        return losses, unused_weight
    dtype = log_probs.dtype
    counts = target != ignored
    if weight is not None:
        counts = torch.where(counts, weight.take(target * counts), 0)
    total = losses.sum(dtype=wide(dtype)).to(dtype)
    total_weight = counts.sum(dtype=None if weight is None else wide(dtype)).to(dtype)
    return total / total_weight if reduction == _MEAN else total, total_weight


def ctc_backward(
    torch_kernel: Kernel,
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Sequence[int],
    target_lengths: Sequence[int],
    losses: Tensor,
    log_alpha: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    """Return each class's probability, less the probability that an alignment has that class in that frame.

    This is equation 16 of Graves et al. (2006). An alignment's states are the labels, with blanks around each.
    """
    device = log_probs.device
    frames, examples, classes = log_probs.shape
    states = log_alpha.shape[2]
    frame_counts = torch.tensor(input_lengths, device=device)
    label_counts = torch.tensor(target_lengths, device=device)
    frames_backwards, has_frame = _backwards(frame_counts, frames)  # (examples, frames)
    states_backwards, has_state = _backwards(2 * label_counts + 1, states)  # (examples, states)
    state_classes = torch.full((examples, states), blank, device=device)
    state_classes[:, 1::2] = _label_rows(targets, target_lengths, states // 2)
    state_classes = torch.where(has_state, state_classes, blank)

    # The paths from a state to the end are the paths to that state when the frames and the labels run backwards.
    # So torch's forward kernel, which is deterministic, gives their probabilities.
    rows = torch.arange(examples, device=device)
    labels_backwards = state_classes.gather(1, states_backwards)[:, 1::2].contiguous()
    _, log_beta = torch.ops.aten._ctc_loss(
        log_probs[frames_backwards.T, rows], labels_backwards, input_lengths, target_lengths, blank
    )
    log_beta = log_beta[rows[:, None, None], frames_backwards[:, :, None], states_backwards[:, None, :]]

    # Both directions have counted the state's own frame.
    emitted = log_probs.transpose(0, 1).gather(2, state_classes[:, None].expand(-1, frames, -1))
    visits = log_beta.add_(log_alpha).add_(losses[:, None, None]).sub_(emitted).exp_()  # (examples, frames, states)
    places = (rows[:, None] * classes + state_classes).view(-1, 1)
    by_class = Spread(places, has_state.view(-1, 1).to(log_probs.dtype), examples * classes)
    aligned = by_class(visits.transpose(1, 2).flatten(0, 1)).view(examples, classes, frames)

    result = torch.exp(log_probs, out=log_probs.new_empty(log_probs.shape))
    result.sub_(aligned.permute(2, 0, 1)).mul_(grad[:, None])
    if zero_infinity:
        has_frame = has_frame & (losses != torch.inf)[:, None]
    return result.masked_fill_(~has_frame.T[:, :, None], 0)


def _backwards(lengths: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """Return, for each length, the positions from its last down to 0, and which of the `longest` positions it has."""
    positions = lengths[:, None] - 1 - torch.arange(longest, device=lengths.device)
    return positions.clamp(min=0), positions >= 0


def _label_rows(targets: Tensor, lengths: Sequence[int], longest: int) -> Tensor:
    """Return a row of labels for each example, whether they came padded or end to end. A row's padding is any label."""
    if targets.ndim == 2:
        return targets[:, :longest]
    starts = torch.tensor([0, *itertools.accumulate(lengths[:-1])], device=targets.device)
    places = starts[:, None] + torch.arange(longest, device=targets.device)
    return targets[places.clamp(max=len(targets) - 1)]
