"""What any part, on any rank, has to tell the user. The loop collects it, and the leader prints each line once."""

from lockstep.cluster.world import World

_OUTSIDE = "Outside the promise of equal bits: "


class Notices:
    """Lines for the user. Saying one involves no other rank, and saying it again does nothing."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._is_collected: dict[str, bool] = {}  # for each line
        self.outside_promise: list[str] = []
        """The reasons given to `leave_promise` that have been collected, from all ranks."""

    def say(self, line: str) -> None:
        self._is_collected.setdefault(line, False)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")

    def leave_promise(self, reason: str) -> None:
        """Say that this run is outside the promise of equal bits on any number of processes, and why."""
        self.say(f"{_OUTSIDE}{reason}.")

    def collect(self, alone: bool = False) -> list[str]:
        """Return all ranks' new lines. All ranks must call this, unless it is `alone`, as after a failure."""
        pending = [line for line, is_collected in list(self._is_collected.items()) if not is_collected]
        pending_by_rank = [pending] if alone else self._world.all_gather(pending)
        new_lines = []
        for rank, lines in enumerate(pending_by_rank):
            for line in lines:
                if not self._is_collected.get(line):
                    self._is_collected[line] = True
                    new_lines.append(f"{line.removesuffix('.')} (on rank {rank})." if rank else line)
        for line in new_lines:
            if line.startswith(_OUTSIDE):
                self.outside_promise.append(line.removeprefix(_OUTSIDE).removesuffix("."))
        return new_lines
