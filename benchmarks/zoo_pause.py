"""How long a removal from ResNet-18 holds up training, in steps of 16 images of 224x224. It needs torchvision."""

import torch
import torchvision
from pairs import compare
from serving import served, steps

from wlab.engine.commands import Edit, Target, WeightEdit


def resnet():
    data = torch.utils.data.TensorDataset(torch.randn(64, 3, 224, 224), torch.randint(1000, (64,)))
    return {"model": torchvision.models.resnet18(), "train_data": data, "batch_size": 16}


def main():
    with served("zoo_pause.py:resnet") as (run, _):
        for layer in ("layer1.0.conv1", "layer4.1.conv2"):

            def prune(layer=layer):
                run.keeper.moved_on()  # as after a step, so that the edit takes its snapshot
                done = run.submit(Edit(WeightEdit("prune", [Target(layer, [1, 2])])))
                run.before_step()
                assert done.result(0).checkpoint

            steps(run, 1)
            compare(f"removing two neurons from {layer}", prune, lambda: steps(run, 1), 7, target=3)


if __name__ == "__main__":
    main()
