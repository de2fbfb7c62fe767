"""A tiny detector on generated shapes, to try recipes with: `wlab serve boxes.py --config boxes.config`.

A sample is an image and a dict of `boxes`, as (ymin, xmin, ymax, xmax) from 0 to 1, and their `labels`. Each cell of a
4x4 grid says which shapes have their centre in it, and where their edges are.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

SIDE, GRID = 48, 4
class_names = ["square", "disc", "cross"]


class Shapes(Dataset[tuple[Tensor, dict[str, Tensor]]]):
    def __init__(self, first: int, size: int) -> None:
        self.first, self.size = first, size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, i: int) -> tuple[Tensor, dict[str, Tensor]]:
        chance = torch.Generator().manual_seed(self.first + i)
        image, boxes = 0.2 * torch.rand(3, SIDE, SIDE, generator=chance), []
        labels = torch.randint(3, (1 + i % 3,), generator=chance)
        for label in labels.tolist():
            side = int(torch.randint(10, 20, (), generator=chance))
            top, left = torch.randint(SIDE - side + 1, (2,), generator=chance).tolist()
            x = torch.linspace(-1, 1, side).abs().expand(side, side)
            shape = (x <= 1, x.hypot(x.T) <= 1.05, x.minimum(x.T) < 0.3)[label]
            image[:, top : top + side, left : left + side][:, shape] = 0.4 + 0.6 * torch.rand(3, 1, generator=chance)
            boxes.append([top, left, top + side, left + side])
        return image, {"boxes": torch.tensor(boxes) / SIDE, "labels": labels}


def block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(block(3, 16, 2), block(16, 32, 2), block(32, 48, 3), block(48, 48, 1))
        self.head = nn.Conv2d(48, len(class_names) + 4, 1)

    def forward(self, images: Tensor) -> Tensor:
        """For each cell, a logit for each class, and the edges of its box from the cell's corner, in cells."""
        cells: Tensor = self.head(self.backbone(F.interpolate(images, SIDE, mode="area")))
        return cells.flatten(2).transpose(1, 2)

    def regularization_loss(self) -> Tensor:
        return 1e-4 * self.head.weight.square().sum()


def wanted(targets: dict[str, Any], device: torch.device) -> Tensor:
    """The target for each grid cell. It accepts lists or padded tensors, and class ids or multi-hot labels."""
    cells = torch.zeros(len(targets["boxes"]), GRID * GRID, len(class_names) + 4, device=device)
    for own, boxes, labels, number in zip(cells, targets["boxes"], targets["labels"], targets["num_boxes"]):
        boxes, labels = boxes[:number] * GRID, labels[:number]
        corners = ((boxes[:, :2] + boxes[:, 2:]) / 2).long().clamp(0, GRID - 1)
        hot = labels if labels.ndim == 2 else F.one_hot(labels, len(class_names))
        own[corners[:, 0] * GRID + corners[:, 1]] = torch.cat([hot, boxes - corners.repeat(1, 2)], 1)
    return cells


def loss(output: Tensor, targets: dict[str, Any], reduction: str = "mean") -> Tensor:
    classes, edges = wanted(targets, output.device).split([len(class_names), 4], 2)
    by_class = F.binary_cross_entropy_with_logits(output[..., :-4], classes, reduction="none")
    by_edge = F.smooth_l1_loss(output[..., -4:], edges, reduction="none", beta=0.1) * classes.amax(2, keepdim=True)
    losses: Tensor = (by_class.sum(2) + by_edge.sum(2)).mean(1)
    return losses if reduction == "none" else losses.mean()


def recall(output: Tensor, targets: dict[str, Any]) -> float:
    """The percentage of shapes whose cell predicts their class."""
    present = wanted(targets, output.device)[..., :-4] > 0
    return 100 * float((output[..., :-4][present] > 0).sum() / present.sum().clamp(min=1))


model = Detector()
train_data, eval_data = Shapes(0, 2000), Shapes(2000, 128)
metrics = {"recall": recall}
batch_size = 32
