"""torch's switches for how numbers are rounded. A script sets them for its own process, and all ranks need them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

Switch = tuple[Callable[[], Any], Callable[[Any], None]]
"""The functions that get and set one switch."""


def _attribute(path: str) -> Switch:
    """Return the switch for an attribute below `torch.backends`."""
    *owners, name = path.split(".")
    owner: Any = torch.backends
    for part in owners:
        owner = getattr(owner, part)

    def get() -> Any:
        value = getattr(owner, name)
        return "ieee" if value == "none" else value  # what an unset precision means

    return get, lambda value: setattr(owner, name, value)


def _set_default_dtype(name: str) -> None:
    torch.set_default_dtype(getattr(torch, name.removeprefix("torch.")))


def _attention_kernel(name: str) -> Switch:
    """Return the switch that allows one kernel of `scaled_dot_product_attention`."""
    return getattr(torch.backends.cuda, f"{name}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{name}_sdp")


# torch's older switches come first, as they also set the newer ones.
_ATTRIBUTES = (
    "cudnn.allow_tf32",
    "cudnn.enabled",
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)
_SWITCHES: dict[str, Switch] = {
    "float32_matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "default_dtype": (lambda: str(torch.get_default_dtype()), _set_default_dtype),
    **{path: _attribute(path) for path in _ATTRIBUTES},
    **{f"cuda.{name}_sdp": _attention_kernel(name) for name in ("flash", "mem_efficient", "math", "cudnn")},
}


def read() -> dict[str, Any]:
    """Return the switches' values, by name."""
    values = {}
    for name, (get, _) in _SWITCHES.items():
        with suppress(RuntimeError):  # an older switch cannot be read once a newer one contradicts it
            values[name] = get()
    return values


def write(values: Mapping[str, Any]) -> None:
    """Set those of these switches that have another value now."""
    for name, (_, put) in _SWITCHES.items():
        if name in values and read().get(name) != values[name]:
            put(values[name])


def for_tf32(allowed: bool | None) -> dict[str, Any]:
    """Return the switches that `Config.tf32` stands for."""
    if allowed is None:
        return {}
    return {"float32_matmul_precision": "high" if allowed else "highest", "cudnn.allow_tf32": allowed}


@contextmanager
def using(values: Mapping[str, Any]) -> Iterator[None]:
    """Set these switches, and put them back afterwards."""
    before = read() if values else {}
    write(values)
    try:
        yield
    finally:
        write(before)
