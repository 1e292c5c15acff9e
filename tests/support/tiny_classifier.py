"""A network of 50 parameters under a timm name, and the folder that the stored image runs were trained on."""

import shutil

import numpy as np
import timm
from PIL import Image
from torch import nn


class TinyClassifier(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.classifier = nn.Sequential(nn.Dropout(0.5), nn.Linear(6, num_classes))

    def get_classifier(self):
        return self.classifier[1]

    def forward(self, x):
        return self.classifier(self.features(x))


@timm.models.register_model
def tiny_classifier(pretrained=False, num_classes=2, **options):
    return TinyClassifier(num_classes)


def write_folder(root):
    """A new run would use the table's split, and the split folders in the classes, and leave the copy out."""
    for number in range(20):
        path = root / ("cat", "dog")[number % 2] / ("train", "val")[number >= 16] / f"{number}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((np.arange(48).reshape(4, 4, 3) * (number + 3) % 256).astype(np.uint8)).save(path)
    shutil.copy(root / "cat/train/0.bmp", root / "cat/val/copy.bmp")
    (root / "splits.csv").write_text("file,split\ncat/train/2.bmp,test\n")
