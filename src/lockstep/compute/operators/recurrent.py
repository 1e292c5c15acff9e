"""Making cuDNN's recurrent layers fit for CUDA graphs and for sharded weights."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from lockstep import compat


@contextmanager
def weights_in_place() -> Iterator[None]:
    """Stop `flatten_parameters` from moving a layer's weights into new memory.

    A graph would go on reading the old memory, and so would FSDP go on filling it. The weights were flattened when the
    model reached the GPU. Where they are apart, as under FSDP, cuDNN works on a copy and gives the same values.
    """
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    with compat.replaced(nn.RNNBase, "flatten_parameters", _leave_in_place):
        yield


def _leave_in_place(layer: nn.RNNBase) -> None:
    pass


@contextmanager
def with_torch_dropout() -> Iterator[None]:
    """Use torch's dropout between the layers of an LSTM, a GRU or an RNN.

    cuDNN's has a generator of its own. Each time that torch's is seeded, it waits for the GPU and builds that anew.
    """
    with ExitStack() as stack:
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            stack.enter_context(compat.replacing_recurrent(name, partial(_on_a_gpu, getattr(torch, name))))
        yield


def _on_a_gpu(run: Callable[..., Any], input: torch.Tensor, *arguments: Any) -> Any:
    return layer_by_layer(run, input, *arguments) if input.is_cuda else run(input, *arguments)


def layer_by_layer(run: Callable[..., Any], input: torch.Tensor, *arguments: Any) -> Any:
    """Do what `run` does, which is `torch.lstm` or one of its relatives. With dropout, call it once for each layer."""
    is_packed = not isinstance(arguments[2], bool)
    batch_sizes = arguments[:1] if is_packed else ()
    first_state, weights, has_biases, layers, dropout, training, bidirectional, *batch_first = arguments[is_packed:]
    if layers == 1 or not (dropout and training):
        return run(input, *arguments)

    is_lstm = not torch.is_tensor(first_state)
    parts_by_layer = zip(*(part.chunk(layers) for part in (first_state if is_lstm else [first_state])), strict=True)
    weights_per_layer = len(weights) // layers
    last_states = []
    for number, parts in enumerate(parts_by_layer):
        if number:
            input = nn.functional.dropout(input, dropout)
        state = parts if is_lstm else parts[0]
        its_weights = weights[number * weights_per_layer : (number + 1) * weights_per_layer]
        input, *last_state = run(
            input, *batch_sizes, state, its_weights, has_biases, 1, 0.0, True, bidirectional, *batch_first
        )
        last_states.append(last_state)
    return input, *map(torch.cat, zip(*last_states, strict=True))
