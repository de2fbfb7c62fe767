"""The dataset that `--data` makes of folders of images."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from wlab.errors import Refused


class ImageFiles(Dataset[tuple[Tensor, int]]):
    """Gives each image as values from 0 to 1, channels first, converted to one mode and size."""

    def __init__(self, files: list[tuple[Path, int]], mode: str, size: tuple[int, int]) -> None:
        self.paths = [str(path) for path, _ in files]
        self.targets = [label for _, label in files]
        self._mode, self._size = mode, size

    @staticmethod
    def open(path: Path | str) -> Any:
        from PIL import Image, ImageOps

        try:
            with Image.open(path) as image:
                return ImageOps.exif_transpose(image)
        except (OSError, Image.DecompressionBombError) as error:
            raise Refused(f"Cannot read the image {path}: {error}", code="invalid_data") from None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.open(self.paths[index])
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            image = image.convert("I").point(lambda value: value / 257)
        pixels = np.atleast_3d(np.array(image.convert(self._mode).resize(self._size), dtype=np.float32))
        return torch.from_numpy(pixels / 255).permute(2, 0, 1), self.targets[index]
