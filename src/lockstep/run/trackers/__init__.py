"""Copies of a run's metrics and pictures for TensorBoard, Weights & Biases and MLflow.

The run folder is the truth. Each launch first brings a tracker into line with it, and then passes on new rows.
"""

import time
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.run.trackers import mlflow_store
from lockstep.run.trackers.channel import Channel
from lockstep.run.trackers.entries import Entry, Start, picture_entry, scalar_entry

CLOSE_SECONDS = 120.0


def check_installed(names: Iterable[str]) -> None:
    """Refuse a tracker whose library is missing, before any training is done."""
    for name in names:
        # A plain folder of that name, such as the `wandb` that W&B leaves beside a script, has no origin.
        spec = find_spec(name)
        if spec is None or spec.origin is None:
            raise InputError(
                f"The {name} tracker needs the {name} package. Run `pip install {name}`, or use --trackers none."
            )


class Trackers:
    """The leader's trackers. No method raises, and only `close` waits.

    Build it after the run folder's logs were cut back to `step`, and before any new row is written.
    """

    def __init__(
        self,
        names: Iterable[str],
        run_dir: Path,
        run_id: str,
        step: int,
        config: dict[str, Any],
        say: Callable[[str], None],
    ) -> None:
        self._channels: list[Channel] = []
        for name in names:
            try:
                warning = mlflow_store.warning() if name == "mlflow" else None
                if warning:
                    say(warning)
                self._channels.append(Channel(name, Start.now(run_dir, run_id, step, config), say))
            except Exception as error:
                say(f"The {name} tracker is off for this launch: {error}")

    def scalars(self, step: int, split: str, values: dict[str, Any]) -> None:
        """Pass on a row of metrics.jsonl, or with the split "timing" a row of timing.jsonl."""
        self._put(scalar_entry(step, split, values, time.time()))

    def image(self, step: int, png_path: Path) -> None:
        """Pass on a picture that is already in the run folder."""
        self._put(picture_entry(step, png_path, time.time()))

    def close(self) -> None:
        """Wait, for a limited time, until the trackers have everything."""
        channels = self._channels
        self._channels = []
        deadline = time.monotonic() + CLOSE_SECONDS
        for channel in channels:
            channel.put(None)
        for channel in channels:
            channel.wait(deadline - time.monotonic())

    def _put(self, entry: Entry) -> None:
        if entry.values or entry.picture:
            for channel in self._channels:
                channel.put(entry)
