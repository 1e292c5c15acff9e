"""What any part, on any rank, has to tell the user. The loop collects it, and the leader prints each line once."""

from lockstep.cluster.world import World

_OUTSIDE = "Outside the promise of equal bits: "


class Notices:
    def __init__(self, world: World) -> None:
        self._world = world
        self._lines: dict[str, bool] = {}  # whether each has been collected
        self.outside_promise: list[str] = []
        """The reasons that have been collected, from all ranks."""

    def say(self, line: str) -> None:
        self._lines.setdefault(line, False)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")

    def leave_promise(self, reason: str) -> None:
        self.say(f"{_OUTSIDE}{reason}.")

    def collect(self, alone: bool = False) -> list[str]:
        """The lines that are new. All ranks must call this, unless it is `alone`, as after a failure."""
        own, new = [line for line, collected in list(self._lines.items()) if not collected], []
        for rank, lines in enumerate([own] if alone else self._world.all_gather(own)):
            for line in lines:
                if not self._lines.get(line):
                    self._lines[line] = True
                    new.append(f"{line.removesuffix('.')} (on rank {rank})." if rank else line)
        self.outside_promise += [line.removeprefix(_OUTSIDE)[:-1] for line in new if line.startswith(_OUTSIDE)]
        return new
