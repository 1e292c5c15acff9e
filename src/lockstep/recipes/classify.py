"""Any network on a folder of images, from scratch. The work is in vision/folder_classifier.py."""

from dataclasses import dataclass

from lockstep.recipes.vision.folder_classifier import FolderClassifier


@dataclass
class Classify(FolderClassifier):
    """Any network, ResNet-18 by default, trained from scratch on your folder of images."""

    defaults = {
        "epochs": 10,
        "batch_size": 32,
        "micro_batch_size": 16,
        "best_metric": "accuracy",
        "precision": "auto",
        "sync_batchnorm": False,
        "scheduler_interval": "epoch",
        "drop_last": True,
    }
