"""`lockstep eval RUN`."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any, Literal

from lockstep.cli.trained import Command
from lockstep.errors import InputError
from lockstep.job.strategies import STRATEGIES
from lockstep.recipe import Recipe
from lockstep.run.reader import Run


def main(argv: list[str]) -> int:
    return Command("eval", "evaluate", "Score a trained run.", fallback=_validate).main(argv)


def _validate(
    recipe: Recipe, run: Run, data: Path | None = None, weights: Literal["best", "ema", "last"] | None = None
) -> dict[str, Any]:
    """Score a trained run on its recipe's validation set.

    Args:
        data: Where the data is. Unset, as in training.
        weights: Which of the run's weights. Unset, the first of these that exists.
    """
    from lockstep.cluster.world import current
    from lockstep.compute import models

    state = run.weights(weights)
    recipe = dataclasses.replace(recipe, data=data or recipe.data)
    # Ranks that shard the weights must all see the scratch folder, which is on one host.
    stays_sharded = STRATEGIES[run.config.strategy].shards_weights and len(set(current().hosts)) == 1
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        # build() makes a trainer that could train, so it gets a folder of its own and the run stays untouched.
        config = dataclasses.replace(
            run.config,
            run_dir=current().broadcast(scratch),
            branch_from=None,
            ema=None,
            trackers=(),
            strategy=run.config.strategy if stays_sharded else "exact",
            grad_compression="none",
        )
        trainer = recipe.build(config)
        try:
            models.load(trainer.model, models.fitted(trainer.model, state, run.location))
        except InputError as error:
            raise InputError(
                f"The weights of {run.location} do not fit the model that {type(recipe).__name__} builds now. "
                f"Use the code and data that trained it. {str(error).partition(': ')[2].partition('. To use')[0]}."
            ) from None
        scores = trainer.evaluate()
        trainer.print("  ".join(f"{name} {value:.7g}" for name, value in scores.items()))
    return scores
