"""The first difference between two traces of a step, in words that a person can act on. Pure."""

from collections.abc import Iterator
from typing import NamedTuple

from lockstep.replay.trace import Digest, Graph, Phase, Trace, Value
from lockstep.text import counted, listed
from lockstep.tools.provenance import differing, facts, shown
from lockstep.tools.why import origins, sizes
from lockstep.tools.why.origins import Origins

_OTHER_COMPUTATION = "So this is another computation."
_ORDER_SETTINGS = "seed, shuffle, batch_size, micro_batch_size, the sampler and the dataset's length"


class Explanation(NamedTuple):
    headline: str
    rows: dict[str, str]  # where it is, and how large. Empty ones are not printed
    sentences: list[str]


class Side(NamedTuple):
    """One of the two things that are compared."""

    name: str  # as it follows "in"
    trace: Trace
    repeat: int = 0  # which of each phase's graphs


def first_difference(first: Side, second: Side) -> Explanation | None:
    """Return the first thing that differs, in the order in which the step comes to it."""
    comparison = _Comparison(first, second)
    return next(comparison.differences(), None)


class _Comparison:
    def __init__(self, first: Side, second: Side) -> None:
        self._sides = (first, second)
        self._traces = (first.trace, second.trace)
        self._is_one_trace = first.trace is second.trace
        self._where = {"step": str(first.trace.step)}

    def differences(self) -> Iterator[Explanation]:
        yield from self._in_order_of_data()
        ours, theirs = (trace.phases for trace in self._traces)
        for first, second in zip(ours, theirs, strict=False):
            self._where["phase"] = first.name
            graphs = (first.graphs[self._sides[0].repeat], second.graphs[self._sides[1].repeat])
            found = origins.find(*graphs) if self._is_one_trace or self._has_effect(first, second) else None
            if found is not None:
                yield self._in_passes(found, graphs, (first, second))
            yield from self._in_sum(first, second)
            yield from self._in_update(first, second)
        self._where["phase"] = ""
        if len(ours) != len(theirs):
            counts = self._both(counted(len(ours), "phase"), counted(len(theirs), "phase"))
            yield Explanation("The first difference is in the phases.", self._where, [f"The step has {counts}."])
        if self._losses_differ:
            losses = self._both(*(trace.loss for trace in self._traces))
            cause = f"It is {losses}, but the gradient is the same. So look for a term that has no gradient."
            yield Explanation("The only difference is in the loss.", self._where, [cause])

    @property
    def _losses_differ(self) -> bool:
        return repr(self._traces[0].loss) != repr(self._traces[1].loss)

    def _has_effect(self, first: Phase, second: Phase) -> bool:
        ours = first.update
        theirs = second.update
        changed = _changed(ours.gradient, theirs.gradient) + _changed(ours.weights_after, theirs.weights_after)
        return bool(changed) or self._losses_differ

    def _both(self, first: object, second: object) -> str:
        return f"{first} in {self._sides[0].name} and {second} in {self._sides[1].name}"

    # The data

    def _in_order_of_data(self) -> Iterator[Explanation]:
        ours, theirs = ([micro.samples for micro in trace.micro_batches] for trace in self._traces)
        if ours == theirs:
            return
        if list(map(len, ours)) == list(map(len, theirs)):
            number = next(number for number, samples in enumerate(ours) if samples != theirs[number])
            lists = self._both(f"[{listed(ours[number], 6)}]", f"[{listed(theirs[number], 6)}]")
            what = f"Micro-batch {number} has the samples {lists}."
        else:
            cuts = [f"micro-batches of {listed(list(map(len, cut)), 6)} samples" for cut in (ours, theirs)]
            what = f"The step reads {self._both(*cuts)}."
        sentences = [what, f"That follows from {_ORDER_SETTINGS}.", *self._other_seed()]
        headline = "The first difference is in which samples are read, or how they are cut."
        yield Explanation(headline, self._where, sentences)

    def _in_data(self, found: Origins, graphs: tuple[Graph, Graph]) -> Explanation:
        value = found.first or found.second
        assert value is not None
        number = value.place.micro_batch or 0
        rows = self._where | {"micro-batch": self._micro_batch(found), "sample": "", "part": value.name}
        headline = "The first difference is in the data."
        if found.first is None or found.second is None:
            return Explanation(headline, rows, [f"Only {self._side_with(found)} has that part of the batch."])

        micro = self._traces[0].micro_batches[number]
        changed = _changed_rows(found.first, found.second)
        size = sizes.between(found.first.digest, found.second.digest)
        rows["difference"] = size.text
        sentences = []
        if changed:
            texts = (found.first.rows[changed[0]], found.second.rows[changed[0]])
            if not texts[0].startswith("#"):
                rows["difference"] = self._both(*texts)
        if changed and len(found.first.rows) == len(micro.samples) == len(micro.files):
            file = micro.files[changed[0]]
            rows["sample"] = f"{micro.samples[changed[0]]}{f' ({file})' if file else ''}, in row {changed[0]}"
            sentences.append(self._how_many_samples(value.name, graphs))
        rows["source"] = self._either(*(trace.reader for trace in self._traces))
        if self._is_one_trace:
            sentences.append(
                "Reading the same samples twice gave other values. So the dataset, its augmentation or the collate "
                "function draws from a generator that is not seeded, or keeps state."
            )
        else:
            sentences.append("The cause is in the stored data, in the dataset's code and augmentation, or in collate.")
            sentences += self._other_seed()
        if size.is_rounding:
            sentences.append("It is small enough to be rounding, as from another version of a library.")
        return Explanation(headline, rows, sentences)

    def _how_many_samples(self, name: str, graphs: tuple[Graph, Graph]) -> str:
        ours, theirs = (
            {value.place.micro_batch: value for value in graph.values if (value.kind, value.name) == ("data", name)}
            for graph in graphs
        )
        changed = sum(len(_changed_rows(ours[number], theirs[number])) for number in ours.keys() & theirs.keys())
        count = sum(len(micro.samples) for micro in self._traces[0].micro_batches)
        return f"That part differs in {changed:,} of the step's {counted(count, 'sample')}."

    def _other_seed(self) -> list[str]:
        seeds = [facts(trace.launch)["settings"].get("seed") for trace in self._traces]
        return [f"The seed is {self._both(*seeds)}."] if seeds[0] != seeds[1] else []

    # The forward and the backward pass

    def _in_passes(self, found: Origins, graphs: tuple[Graph, Graph], phases: tuple[Phase, Phase]) -> Explanation:
        value = found.first or found.second
        assert value is not None
        if value.kind == "data":
            return self._in_data(found, graphs)
        if value.kind == "weight":
            return self._in_weight(found, graphs)

        values = [each for each in (found.first, found.second) if each is not None]
        rows = self._where | {"micro-batch": self._micro_batch(found)}
        rows["pass"] = self._either(*(each.place.stage for each in values))
        rows["module"] = self._either(*(each.place.module or "none" for each in values))
        rows["operator"] = self._either(*(each.name or "none" for each in values))
        rows["source"] = self._either(*(each.place.source for each in values))
        rows["which calls"] = self._either(*(each.place.library for each in values))
        rows["forward line"] = self._either(*(each.place.forward_source for each in values))
        if len(values) == 2:
            size = sizes.between(values[0].digest, values[1].digest)
            rows["difference"] = size.text
        else:
            size = _change_by(value, graphs[0] if found.first else graphs[1])
            rows["difference"] = size.text and f"from its input, {size.text}"
        rows["effect"] = _effect_on_gradient(*phases)

        if any(each.kind == "outside" for each in values):
            headline = "The first difference is in a tensor that no operator of the step has made."
            sentences = [self._about_outside_tensor()]
        else:
            headline = "The first difference is in an operator."
            sentences = self._about_operator(found, graphs, size)
        return Explanation(headline, rows, [*sentences, *self._about_ranks(graphs)])

    def _in_weight(self, found: Origins, graphs: tuple[Graph, Graph]) -> Explanation:
        value = found.first or found.second
        assert value is not None
        rows = self._where | {"tensor": value.name}
        headline = "The first difference is in what the step starts from."
        if found.first is None or found.second is None:
            return Explanation(headline, rows, [f"Only the model of {self._side_with(found)} has that tensor."])
        rows["difference"] = sizes.between(found.first.digest, found.second.digest).text
        for side, graph, origin in zip(self._sides, graphs, (found.first, found.second), strict=True):
            copies = {each.digest.identity for each in graph.values if (each.kind, each.name) == ("weight", value.name)}
            if len(copies) > 1:
                cause = f"In {side.name}, rank {origin.rank} has another copy than the rest. Its memory may be faulty."
                return Explanation(headline, rows, [cause])
        if self._traces[0].step == 1:
            cause = "The first weights differ. They come from the model function, the seed and init_from."
        else:
            cause = "It was changed before this step: by an earlier one, or by code that runs between two steps."
        return Explanation(headline, rows, [cause, *self._other_seed()])

    def _about_outside_tensor(self) -> str:
        if self._is_one_trace:
            return (
                "It comes from Python, NumPy or an extension, and is another each time. Look for a generator that is "
                "not seeded, such as np.random.default_rng(). Lockstep seeds only the global ones."
            )
        return (
            "That line is the first to read it. It is a constant of the script, or comes from Python, NumPy or an "
            "extension. If nobody has changed it, look for a generator that is not seeded."
        )

    def _about_operator(self, found: Origins, graphs: tuple[Graph, Graph], size: sizes.Size) -> list[str]:
        first, second, are_counterparts = found
        if first is None or second is None:
            if self._is_one_trace:
                return [f"It ran only in {self._side_with(found)}. So the step's code took another branch."]
            return [f"Only {self._side_with(found)} runs this operator here. {_OTHER_COMPUTATION}"]
        if not are_counterparts:
            if size.is_rounding:
                return ["The operators are not the same, but their results are close. This looks like rounding."]
            return [f"The operators are not the same. {_OTHER_COMPUTATION}"]

        # A tensor's layout comes last, as it is the least likely to matter.
        arguments = differing([first.arguments, second.arguments])
        for name, (ours, theirs) in arguments.items():
            if "a tensor of shape" not in f"{ours}{theirs}":
                cause = self._changing_state() if self._is_one_trace else _OTHER_COMPUTATION
                return [f"Its argument `{name}` is {self._both(ours, theirs)}. {cause}"]
        if first.is_random:
            return self._about_draws(first)
        our_inputs, their_inputs = (
            [each.digest.identity for each in origins.inputs_of(value, graph)]
            for value, graph in zip((first, second), graphs, strict=True)
        )
        if our_inputs != their_inputs:
            return [f"It is given other tensors, or the same ones in another order. {_OTHER_COMPUTATION}"]
        for name, (ours, theirs) in arguments.items():
            verdict = "This looks like rounding." if size.is_rounding else _OTHER_COMPUTATION
            return [f"Its argument `{name}` is {self._both(ours, theirs)}. {verdict}"]
        return ["Its inputs and its arguments are the same.", *self._about_kernels(size)]

    def _changing_state(self) -> str:
        return "So it comes from a generator that is not seeded, or from state that the step keeps."

    def _about_draws(self, value: Value) -> list[str]:
        if value.arguments.get("generator") == "a generator":
            return [
                "It draws random numbers from a generator of its own, which is not seeded for each micro-batch.",
                "Leave out `generator=`, so that it draws from the global one, which Lockstep seeds.",
            ]
        causes = self._other_seed() or self._other_machines() or ["Look for an added or a removed draw before it."]
        return ["It draws random numbers, and the generator was in another state.", *causes]

    def _about_kernels(self, size: sizes.Size) -> list[str]:
        """Return what it may mean that equal inputs have given other bits."""
        machines = self._other_machines()
        if size.is_one_value and not machines:
            return ["A single value suggests a flipped bit: faulty hardware, or a write that torch has not seen."]
        if size.is_rounding:
            cause = "Its kernel is not deterministic." if self._is_one_trace else "Other kernels add in another order."
            return [f"This looks like rounding. {cause}", *machines]
        return [
            "More than the last bits differ, so this looks like another computation.",
            "A lower precision such as TF32, a sum that nearly cancels, or faulty hardware can do that.",
            *machines,
        ]

    def _other_machines(self) -> list[str]:
        tables = []
        for trace in self._traces:
            known = facts(trace.launch)
            threads = {"threads": known["settings"].get("threads")}
            tables.append({"the device": known["launch"]["device"]} | known["versions"] | known["machine"] | threads)
        changes = list(differing(tables).items())[:4]
        told = [f"{name} is {self._both(*map(shown, values))}" for name, values in changes]
        return [f"On the machines, {'; '.join(told)}."] if told else []

    def _about_ranks(self, graphs: tuple[Graph, Graph]) -> Iterator[str]:
        for side, graph, other in zip(self._sides, graphs, reversed(graphs), strict=True):
            working = {graph.values[position].rank for position in graph.results if graph.values[position].inputs}
            ranks = origins.ranks_that_differ(graph, other)
            if len(working) > 1 and len(ranks) == 1 and not self._is_one_trace:
                yield f"In {side.name}, only what rank {ranks.pop()} has computed differs."
        if self._is_one_trace and self._traces[0].launch.get("world_size") != 1:
            odd = set.intersection(*(origins.ranks_that_differ(*pair) for pair in (graphs, graphs[::-1])))
            if len(odd) == 1:
                yield f"Only micro-batches that have run on rank {odd.pop()} differ, so suspect that rank's device."

    # The sum and the update

    def _in_sum(self, first: Phase, second: Phase) -> Iterator[Explanation]:
        changed = _changed(first.update.gradient, second.update.gradient)
        if not changed:
            return
        rows = self._where | _tensor_rows("gradient of", changed, first.update.gradient, second.update.gradient)
        if changed[0] not in first.update.gradient or changed[0] not in second.update.gradient:
            cause = "Only one of the two trains that parameter."
        elif any(trace.is_compiled for trace in self._traces):
            cause = "Without `compile`, each operator gives the same bits. So the compiled kernels differ."
        else:
            cause = (
                "While they were recorded, all operators gave the same bits. So the cause is in the sum over the "
                "ranks, or does not strike each time."
            )
        yield Explanation("The first difference is in the summed gradient.", rows, [cause, *self._other_machines()])

    def _in_update(self, first: Phase, second: Phase) -> Iterator[Explanation]:
        ours = first.update
        theirs = second.update
        changed = _changed(ours.weights_after, theirs.weights_after)
        if not changed:
            return
        rows = self._where | _tensor_rows("tensor", changed, ours.weights_after, theirs.weights_after)
        earlier = [name for name in _changed(ours.weights_before, theirs.weights_before) if name in changed]
        if earlier:
            rows = self._where | _tensor_rows("tensor", earlier, ours.weights_before, theirs.weights_before)
            cause = "It differs before this step already, and does not reach the gradient."
            yield Explanation("The first difference is in what the step starts from.", rows, [cause])

        settings = differing([ours.settings, theirs.settings])
        if "the optimizer" in settings:
            settings = {"the optimizer": settings["the optimizer"]}
        state = _changed(ours.state_before, theirs.state_before)
        if settings:
            told = [f"{name} is {self._both(*map(shown, values))}" for name, values in settings.items()]
            sentences = [f"The gradient is the same, but {listed(told, 4, '; ')}. {_OTHER_COMPUTATION}"]
        elif state:
            sentences = [
                f"The gradient and the settings are the same, but the optimizer's {state[0]} differs before the step.",
                "So an earlier step had other settings, or code between two steps has changed that state.",
            ]
        else:
            size = sizes.between(ours.weights_after[changed[0]], theirs.weights_after[changed[0]])
            sentences = [
                "The gradient, the optimizer's settings and its state are the same.",
                *self._about_kernels(size),
            ]
            sentences.append("A change to the optimizer's own code would show here too.")
        rows["optimizer"] = self._either(*(update.settings.get("the optimizer", "") for update in (ours, theirs)))
        yield Explanation("The first difference is in the update.", rows, sentences)

    # Small pieces

    def _either(self, first: str, second: str | None = None) -> str:
        """Return what both sides have, or a line for each."""
        if second is None or first == second:
            return first
        return f"{self._sides[0].name}: {first or 'none'}\n{self._sides[1].name}: {second or 'none'}"

    def _side_with(self, found: Origins) -> str:
        return self._sides[0 if found.first else 1].name

    def _micro_batch(self, found: Origins) -> str:
        values = (found.first, found.second)
        number = next(value.place.micro_batch for value in values if value is not None)
        ranks = [
            f"on rank {value.rank} in {side.name}"
            for side, value in zip(self._sides, values, strict=True)
            if value is not None and side.trace.launch.get("world_size") != 1
        ]
        return "" if number is None else ", ".join([str(number), *ranks])


def _changed_rows(first: Value, second: Value) -> list[int]:
    if len(first.rows) != len(second.rows):
        return []
    return [row for row, text in enumerate(first.rows) if text != second.rows[row]]


def _changed(first: dict[str, Digest], second: dict[str, Digest]) -> list[str]:
    identities = [{name: digest.identity for name, digest in each.items()} for each in (first, second)]
    return list(differing(identities))


def _tensor_rows(label: str, names: list[str], first: dict[str, Digest], second: dict[str, Digest]) -> dict[str, str]:
    name = names[0]
    size = sizes.between(first[name], second[name]).text if name in first and name in second else ""
    return {label: listed(names, 1), "difference": size}


def _change_by(value: Value, graph: Graph) -> sizes.Size:
    """Return by how much an operator has changed its input, if that has the shape of its output."""
    for given in origins.inputs_of(value, graph):
        if given.digest.shape == value.digest.shape:
            return sizes.between(given.digest, value.digest)
    return sizes.Size("", False)


def _effect_on_gradient(first: Phase, second: Phase) -> str:
    ours = first.update.gradient
    theirs = second.update.gradient
    changed = [name for name in _changed(ours, theirs) if name in ours and name in theirs]
    if not changed:
        return ""
    share = sizes.overall([(ours[name], theirs[name]) for name in ours if name in theirs])
    return f"the step's gradient differs by about {share:.1e} of its norm" if share else ""
