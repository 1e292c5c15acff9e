"""The digits recipe, slowed to a crawl from step 20 until a file named `go` exists. A test can then interrupt it."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from lockstep.recipes.digits import Digits


@dataclass
class Held(Digits):
    pause: float = 1.0

    def train(self, trainer):
        for progress in trainer.steps():
            if progress.step >= 20 and not Path("go").exists():
                note = Path(f"{os.getpid()}.tmp")
                note.write_text(str(os.getpid()))
                note.replace(f"rank-{trainer.rank}-of-{trainer.world_size}")
                time.sleep(self.pause)
