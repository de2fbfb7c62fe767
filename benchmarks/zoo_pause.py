"""How long a removal from ResNet-18 pauses training, in steps of 16 images of 224x224. It needs torchvision."""

import torch
import torchvision
from pairs import compare
from serving import served, steps

from wlab.engine.edits.requests import Edit, Target, WeightEdit


def resnet():
    data = torch.utils.data.TensorDataset(torch.randn(64, 3, 224, 224), torch.randint(1000, (64,)))
    return {"model": torchvision.models.resnet18(), "train_data": data, "batch_size": 16}


def main():
    with served("zoo_pause.py:resnet") as (run, _):
        for layer in ("layer1.0.conv1", "layer4.1.conv2"):

            def prune(layer=layer):
                done = run.submit(Edit(WeightEdit("prune", [Target(layer, [1, 2])])))
                steps(run, 1)
                assert done.result(0).checkpoint  # the snapshot is part of the pause

            steps(run, 1)
            compare(f"a removal from {layer} and a step, against a step", prune, lambda: steps(run, 1), 7)


if __name__ == "__main__":
    main()
