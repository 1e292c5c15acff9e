"""Finding the count that a scalar was divided by, such as the labels that a cross-entropy did not ignore.

Micro-batches with different counts must not get equal weight. So while the step runs, each mean is tagged with its
count, and the tag follows the value through constant factors, sums and casts. The autograd graph has the same facts,
but validation and an accuracy have no graph.

A tag is only a proposal. checks/split.py tests on the step's behaviour whether weighting by it gives the whole batch's
value, and refuses the step if nothing does.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

_TAG = "_lockstep_count"
_UNCLAMPED = "_lockstep_unclamped"  # on a clamped count: the count from before

Factors = tuple[Any, ...]
"""A count, as numbers and scalar tensors that are yet to be multiplied. Most tags never reach the step's output."""

Units = dict[str, float | None]
"""For each of a step's scalars, the count of a usual example. None stands for a scalar that is weighted by examples.

A micro-batch's weight is its count in these units. So where every example has the same count, the weight is exactly the
number of examples, and the gradient has the bits and the size that a plain mean gives it.
"""


class _OfOneRow(NamedTuple):
    """A factor that a tensor of shape (1,) was divided by.

    In a micro-batch of several examples, such a tensor is a scalar. In a micro-batch of one, it is that example's row:
    `losses.mean(1)` is then a mean within the example, and its count must not weight the example against others.
    """

    factor: Any


class CountedMean(NamedTuple):
    """A step's scalar, with what `metrics.measure` needs to weight it."""

    value: Any
    factors: Factors | None  # None if this micro-batch's value has no tag
    unit: float

    @classmethod
    def of(cls, value: Any, unit: float = 1.0) -> "CountedMean":
        """Read the tag of a value that was computed inside `Denominators`."""
        return cls(value, getattr(value, _TAG, None), unit)

    def weight(self, size: int, is_loss: bool) -> Any:
        """Return what the micro-batch counts for, given its number of examples. A usual example counts for 1.

        The result is a number or a float64 scalar tensor.
        """
        # A step may guard against an empty mask itself. It then returns a plain 0, or divides by max(count, 1).
        if self.factors is None:
            return self._unless_zero(size)
        # A value that keeps the shape (1,) in larger micro-batches too has no rows to confuse with.
        has_one_row = size == 1 and getattr(self.value, "ndim", 0) == 0
        count = _multiply(self.factors, has_one_row)
        if isinstance(count, torch.Tensor):
            return count / self.unit
        counts_its_one_example = size == 1 and self.unit == 1
        # Only for a loss, because a score of 0 out of 1 is common.
        if is_loss and count == 1 and not counts_its_one_example:
            return self._unless_zero(count / self.unit)
        return count / self.unit

    def _unless_zero(self, weight: float) -> Any:
        """Return the weight, or 0 if the value is exactly 0. The host does not wait for a tensor."""
        if isinstance(self.value, torch.Tensor):
            return (self.value.detach().reshape(()) != 0).double() * weight
        return weight if self.value != 0 else 0


def count_of(value: Any) -> Any:
    """Return the count that a scalar was divided by, or None if it is not known."""
    factors = getattr(value, _TAG, None)
    return None if factors is None else _multiply(factors, has_one_row=False)


def _multiply(factors: Factors, has_one_row: bool) -> Any:
    """Return the product of a tag's factors. It is a tensor if one of them is."""
    number = 1
    tensor = None
    for factor in factors:
        if isinstance(factor, _OfOneRow):
            factor = 1 if has_one_row else factor.factor
        if isinstance(factor, torch.Tensor):
            factor = factor.detach().reshape(()).double()
            tensor = factor if tensor is None else tensor * factor
        else:
            number *= factor
    if tensor is None:
        return number
    return tensor if number == 1 else tensor * number


def is_scalar(value: Any) -> bool:
    """Return whether this is a float, or a tensor of the shape () or (1,)."""
    return isinstance(value, float) or (isinstance(value, torch.Tensor) and value.dim() <= 1 and value.numel() == 1)


def counting(step: Callable[..., Any], units: Units) -> Callable[..., Any]:
    """Return a step that gives a `CountedMean` in place of each scalar that has a count."""

    def counting_step(model: Any, batch: Any, **more: Any) -> Any:
        with Denominators():
            output = step(model, batch, **more)
        if not isinstance(output, Mapping):
            return output  # `measure` says what is wrong with it
        counted = dict(output)
        for name, value in output.items():
            if name in units:
                unit = units[name]
                if unit is not None and (is_scalar(value) or isinstance(value, int)):
                    counted[name] = CountedMean.of(value, unit)
            # The split check has not seen this one. With a dimension, it may be the row of a single example.
            elif hasattr(value, _TAG) and getattr(value, "ndim", 0) == 0:
                counted[name] = CountedMean.of(value)
        return counted

    return counting_step


class Denominators(TorchFunctionMode):
    """Inside this mode, results are tagged with their counts. It has no state, so micro-batches may take turns."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        rule = _RULES.get(name)
        if rule is None or not args:
            return func(*args, **kwargs)
        if rule is _quotient and len(args) == 2:
            result = func(args[0], _without_zero_by_zero(*args), **kwargs)
        else:
            result = func(*args, **kwargs)
        if name == "item" and isinstance(result, float) and hasattr(args[0], _TAG):
            result = _TaggedFloat(result)
        elif not isinstance(result, torch.Tensor):
            return result
        factors = rule(result, args, kwargs)
        if factors is not None:
            setattr(result, _TAG, factors)
        return result


class _TaggedFloat(float):
    """What `.item()` gives for a tagged tensor. It keeps its tag through a constant factor, as for a percentage."""

    def __mul__(self, other: Any) -> Any:
        return self._tagging(float(self) * other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._tagging(float(self) / other)

    def _tagging(self, result: Any) -> Any:
        if type(result) is not float:
            return result
        tagged = _TaggedFloat(result)
        vars(tagged).update(vars(self))
        return tagged


def _is_count(value: Any) -> bool:
    """Return whether this could be a count. A divisor that needs a gradient, as in Dice, is none."""
    return isinstance(value, torch.Tensor) and value.numel() == 1 and not value.requires_grad


def _without_zero_by_zero(numerator: Any, divisor: Any) -> Any:
    """Return a divisor that makes 0 / 0 into 0. The gradient of an empty mask's mean would otherwise be NaN."""
    if not (_is_count(divisor) and isinstance(numerator, torch.Tensor) and numerator.device == divisor.device):
        return divisor
    if not numerator.requires_grad:
        return divisor
    return divisor + ((divisor == 0) & ~numerator.any())


def _tags(result: Any, operands: Any) -> list[Factors]:
    """Return the operands' tags. A mean that is spread over a larger tensor, as in `x - x.mean()`, passes none on."""
    is_spread = isinstance(result, torch.Tensor) and result.numel() != 1
    tagged = [operand for operand in operands if hasattr(operand, _TAG)]
    return [getattr(operand, _TAG) for operand in tagged if not (is_spread and is_scalar(operand))]


def _most_telling(tags: list[Factors]) -> Factors | None:
    """Return the tag for a sum of terms. A count that depends on the values says more than one from a shape."""
    for factors in tags:
        for factor in factors:
            if isinstance(factor.factor if isinstance(factor, _OfOneRow) else factor, torch.Tensor):
                return factors
    return tags[0] if tags else None


def _factor(count: Any, has_dimension: bool) -> Any:
    """Return the factor for a count, given whether the tensor that it divides has kept a dimension."""
    return _OfOneRow(count) if has_dimension else count


# The rules. Each is given a function's result and arguments, and returns the result's tag.


def _first_operand(result: Any, args: Any, kwargs: Any) -> Factors | None:
    if hasattr(args[0], _UNCLAMPED) and isinstance(result, torch.Tensor):
        setattr(result, _UNCLAMPED, getattr(args[0], _UNCLAMPED))
    return getattr(args[0], _TAG, None)


def _sum_of_terms(result: Any, args: Any, kwargs: Any) -> Factors | None:
    return _most_telling(_tags(result, args))


def _stack(result: Any, args: Any, kwargs: Any) -> Factors | None:
    terms = args[0]
    factors = _most_telling([getattr(term, _TAG) for term in terms if hasattr(term, _TAG)])
    # A later mean over the stacked terms must not count them.
    return None if factors is None else (*factors, 1 / len(terms))


def _product(result: Any, args: Any, kwargs: Any) -> Factors | None:
    tags = _tags(result, args)
    return tuple(factor for factors in tags for factor in factors) if tags else None


def _quotient(result: Any, args: Any, kwargs: Any) -> Factors | None:
    numerator = args[0]
    divisor: Any = args[1] if len(args) > 1 else None
    tags = _tags(result, [numerator])
    if _is_count(divisor):
        earlier = tags[0] if tags else ()
        has_dimension = divisor.dim() > 0 and getattr(numerator, "ndim", 0) > 0
        return (*earlier, _factor(getattr(divisor, _UNCLAMPED, divisor), has_dimension))
    if tags:
        return tags[0]  # a number that divides a mean is a constant factor
    if isinstance(divisor, int | float) and result.numel() == 1:
        return (_factor(divisor, result.dim() > 0),)
    return None


def _reciprocal(result: Any, args: Any, kwargs: Any) -> Factors | None:
    divisor = args[0]
    if not _is_count(divisor):
        return None
    return (_factor(getattr(divisor, _UNCLAMPED, divisor), divisor.dim() > 0),)


def _clamp(result: Any, args: Any, kwargs: Any) -> Factors | None:
    # `mask.sum().clamp(min=1)` only guards the division. A micro-batch with an empty mask still counts nothing.
    if _is_count(args[0]) and _is_count(result) and result is not args[0]:
        setattr(result, _UNCLAMPED, result * (args[0] != 0))
    return None


def _mean(result: Any, args: Any, kwargs: Any) -> Factors | None:
    if result.numel() != 1:
        return None
    earlier = getattr(args[0], _TAG, ())
    return (*earlier, _factor(args[0].numel(), result.dim() > 0))


def _nanmean(result: Any, args: Any, kwargs: Any) -> Factors | None:
    if result.numel() != 1:
        return None
    return (_factor((~args[0].isnan()).sum(), result.dim() > 0),)


def _elementwise_loss(result: Any, args: Any, kwargs: Any) -> Factors | None:
    if kwargs.get("reduction") == "batchmean":
        return (len(args[0]),)
    if kwargs.get("reduction", "mean") != "mean":
        return None
    return (args[0].numel(),)


def _weighted_elementwise_loss(result: Any, args: Any, kwargs: Any) -> Factors | None:
    if kwargs.get("reduction", "mean") == "mean" and kwargs.get("weight") is not None:
        return (kwargs["weight"].sum(dtype=torch.float64),)
    return _elementwise_loss(result, args, kwargs)


def _class_loss(result: Any, args: Any, kwargs: Any) -> Factors | None:
    if kwargs.get("reduction", "mean") != "mean":
        return None
    # Under torch.compile the arguments come as the user wrote them. Otherwise all but the first two are named.
    labels = args[1] if len(args) > 1 else kwargs["target"]
    weight = args[2] if len(args) > 2 else kwargs.get("weight")
    if labels.is_floating_point():  # a probability for each class
        return (labels.numel(),)
    counted = labels != kwargs.get("ignore_index", -100)
    if weight is None:
        return (counted.sum(dtype=torch.float64),)
    return ((weight[labels.long() * counted] * counted).sum(dtype=torch.float64),)


_NAMES_BY_RULE: dict[Callable[[Any, Any, Any], Factors | None], str] = {
    _first_operand: "sum neg negative to type float double half bfloat16 cpu detach clone contiguous item "
    "squeeze unsqueeze view reshape flatten nan_to_num",
    _sum_of_terms: "add add_ sub sub_ subtract rsub __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ where lerp",
    _stack: "stack",
    _product: "mul mul_ multiply __mul__ __rmul__ __imul__",
    _quotient: "div div_ divide true_divide __truediv__ __itruediv__",
    _reciprocal: "reciprocal __rdiv__ __rtruediv__",
    _clamp: "clamp clamp_min clip maximum max",
    _mean: "mean",
    _nanmean: "nanmean",
    _class_loss: "cross_entropy nll_loss",
    _weighted_elementwise_loss: "mse_loss l1_loss",
    _elementwise_loss: "smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div "
    "poisson_nll_loss gaussian_nll_loss soft_margin_loss multi_margin_loss multilabel_margin_loss "
    "multilabel_soft_margin_loss margin_ranking_loss hinge_embedding_loss cosine_embedding_loss triplet_margin_loss",
}
_RULES = {name: rule for rule, names in _NAMES_BY_RULE.items() for name in names.split()}
