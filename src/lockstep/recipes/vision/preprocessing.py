"""How a picture becomes a network's input. A run keeps this in run.json."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import lockstep


@dataclass(frozen=True)
class Preprocessing:
    """Resize as `lockstep.datasets.read_image` does, then take (pixel / 255 - mean) / std."""

    size: int = 224
    crop: float | None = None
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    @classmethod
    def of(cls, run: lockstep.Run) -> "Preprocessing":
        kept = run.info["preprocessing"]
        return cls(kept["size"], kept["crop"], kept["interpolation"], tuple(kept["mean"]), tuple(kept["std"]))

    @property
    def resize(self) -> dict[str, Any]:
        """Return the arguments of `read_image` and `image_folder`."""
        return {"size": self.size, "crop": self.crop, "interpolation": self.interpolation}

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"mean": list(self.mean), "std": list(self.std)}
