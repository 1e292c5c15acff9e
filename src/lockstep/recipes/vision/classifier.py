"""What every image classifier does once it is trained: report, evaluate, predict and export."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import lockstep
from lockstep.recipes.vision.checks import require
from lockstep.recipes.vision.preprocessing import Preprocessing

Split = Literal["train", "val", "test"]
Weights = Literal["best", "ema", "last"]


@dataclass
class Classifier(lockstep.Recipe):
    """Its `build` puts `classes` and `preprocessing` in the trainer's `info`, and calls `keep_held_out`."""

    def network(self, classes: int, preprocessing: Preprocessing) -> Any:
        """Return the model, with random weights."""
        raise NotImplementedError

    def images(self, run: lockstep.Run, data: Path | None, split: Split | None, **options: Any) -> "tuple[str, Any]":
        """Return the name and the `Images` of the split that `evaluate` was asked for."""
        raise NotImplementedError

    def keep_held_out(self, data: dict[str, Any], preprocessing: Preprocessing, on_device: bool | None = None) -> Any:
        """Keep the held-out splits for the closing report. Returns the validation set, if there is one."""
        from lockstep.recipes.vision.transforms import Prepare

        self._classes = data["train"].classes
        self._held = {
            split: images.tensors(transform=Prepare(preprocessing), on_device=on_device)
            for split, images in data.items()
            if split != "train"
        }
        return self._held.get("val")

    def train(self, trainer: "lockstep.Trainer") -> None:
        from lockstep.recipes.vision import inference, reports

        best = trainer.fit()["best"]
        weights = "best" if best else None
        for split, dataset in self._held.items():
            scores, confusion = inference.measure(trainer, dataset, len(self._classes), weights)
            if split == "test":
                trainer.log(scores, split="test")
            if trainer.is_leader:
                title = f"{split}, with the best weights (step {best['step']})" if best else split
                trainer.print(reports.summary(title, scores, confusion, self._classes))
                trainer.log_image(f"confusion-{split}", reports.picture(confusion, self._classes, title))

    def evaluate(
        self,
        run: lockstep.Run,
        data: Path | None = None,
        split: Split | None = None,
        weights: Weights | None = None,
        out: Path | None = None,
        skip_bad_files: bool = False,
    ) -> dict[str, Any]:
        """Print the accuracy, overall and by class, and the confusion matrix.

        Args:
            data: The images. Unset, the ones that the run was given.
            split: Unset, val, or test if the run has no val.
                With --data, a folder without val/ gives its test/, and else all its images.
                Only train scores pictures that the run trained on.
            weights: Which of the run's weights. Unset, the best.
            out: Also write the confusion matrix to this file: a picture if it ends in .png, else CSV.
            skip_bad_files: Name the files that cannot be read and go on without them.
        """
        from lockstep.recipes.vision import inference, reports, transforms

        if out is not None:
            reports.check_target(out, or_png=True)
        classes = run.info["classes"]
        notes = list[str]()
        name, images = self.images(run, data, split, skip_bad_files=skip_bad_files, say=notes.append)
        trainer = inference.trainer(run.config, lambda: self._trained(run, weights))
        dataset = images.tensors(transform=transforms.Prepare(Preprocessing.of(run)))
        scores, confusion = inference.measure(trainer, dataset, len(classes))
        if trainer.is_leader:
            trainer.print("\n".join([*notes, reports.summary(name, scores, confusion, classes)]))
            if out is not None:
                reports.write_confusion(out, confusion, classes)
                trainer.print(f"Wrote {out}")
        return scores

    def predict(
        self,
        run: lockstep.Run,
        files: list[Path],
        /,
        out: Path | None = None,
        top: int = 1,
        weights: Weights | None = None,
        skip_bad_files: bool = False,
    ) -> None:
        """Name the class of each picture.

        Args:
            files: Image files, and folders to search for them.
            out: Write CSV to this file, in place of the table.
            top: How many of the likeliest classes to give.
            weights: Which of the run's weights. Unset, the best.
            skip_bad_files: End with status 0 even if some files cannot be read.
        """
        from lockstep.recipes.vision import inference, reports

        require({"top": top}, "above 0", "top")
        if not files:
            raise lockstep.InputError("No pictures were given. Name image files, or folders that hold some.")
        paths = lockstep.datasets.find_images(files)
        if out is not None:
            reports.check_target(out)
        config = dataclasses.replace(run.config, workers=run.config.workers or inference.workers_for(len(paths)))
        trainer = inference.trainer(config, lambda: self._trained(run, weights))
        rows, broken = inference.classify_files(trainer, paths, Preprocessing.of(run), run.info["classes"], top)
        if trainer.is_leader and rows and out is not None:
            reports.write_predictions(out, rows)
            trainer.print(f"Wrote {len(rows):,} predictions to {out}")
        elif trainer.is_leader and rows:
            trainer.print(reports.predictions(rows))
        if broken:  # The other files' answers are out by now, so a long job is not lost to one file.
            named = "".join(f"\n  {line}" for line in broken)
            message = f"{len(broken):,} of {len(paths):,} files cannot be read:{named}"
            if not skip_bad_files or not rows:
                raise lockstep.InputError(f"{message}\nReplace or remove them, or add --skip-bad-files.")
            trainer.print(message)

    def export(self, run: lockstep.Run) -> tuple[Any, tuple[Any, ...]]:
        import torch

        size = Preprocessing.of(run).size
        example = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
        return self._trained(run, None).eval(), (example,)

    def _trained(self, run: lockstep.Run, weights: Weights | None) -> Any:
        model = self.network(len(run.info["classes"]), Preprocessing.of(run))
        model.load_state_dict(run.weights(weights))
        return model
