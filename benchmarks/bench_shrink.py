"""`wlab shrink` beside Torch-Pruning, on Fashion-MNIST: accuracy after the same steps, and speed in ONNX Runtime.

`python bench_shrink.py --models residual --seeds 0 --cache DIR` measures a part, and keeps the trained models in DIR.
"""

import argparse
import copy
import io
import os
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
import torch_pruning
from serving import watched
from shrink_models import FINE_TUNING_RATE, MODELS, Attention
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import wlab
from wlab.examples.fashion_mnist import read

STEPS, SHARES = 400, (1 / 2, 1 / 3)
SCHEDULE = ((1500, 2e-3), (500, FINE_TUNING_RATE))  # of the first training: steps, and their learning rate
IMAGES, LABELS = read("train").tensors
TEST_IMAGES, TEST_LABELS = read("t10k").tensors


def batch_loss(model: nn.Module) -> torch.Tensor:
    ids = torch.randint(len(LABELS), (64,))
    return F.cross_entropy(model.train()(IMAGES[ids]), LABELS[ids])


def train(model: nn.Module, *schedule: tuple[int, float]) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters())
    for steps, optimizer.param_groups[0]["lr"] in schedule:
        for _ in range(steps):
            optimizer.zero_grad()
            batch_loss(model).backward()
            optimizer.step()
    return model


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    predictions = torch.cat([model.eval()(images).argmax(1) for images in TEST_IMAGES.split(200)])
    return 100 * (predictions == TEST_LABELS).float().mean().item()


def flops(model: nn.Module) -> int:
    with FlopCounterMode(display=False) as counter:
        model.eval()(IMAGES[:1])
    return counter.get_total_flops()


def by_wlab(name: str, weights: Path, seed: int, share: float) -> nn.Module:
    os.environ.update(SHRINK_MODEL=name, SHRINK_WEIGHTS=str(weights))
    with watched("shrink_models.py:trained", 0, seed) as (run, address), wlab.connect(address) as client:
        client.set(eval_every=0)
        client.shrink(flops=share, steps=STEPS)
        assert client.status().step == STEPS
        return copy.deepcopy(run.state.network.model)


def by_torch_pruning(model: nn.Module, share: float, *, taylor: bool, is_global: bool) -> nn.Module:
    """It takes a share of the channels, so this looks for the smallest one that meets the FLOPs."""
    gradients = copy.deepcopy(model)
    for _ in range(32 * taylor):
        batch_loss(gradients).backward()
    low, high, best = 0.0, 0.9, None
    for _ in range(8):
        ratio, pruned = (low + high) / 2, copy.deepcopy(model).eval()
        attention = [module for module in pruned.modules() if isinstance(module, Attention)]
        importance = torch_pruning.importance
        pruner = torch_pruning.pruner.BasePruner(
            pruned,
            IMAGES[:1],
            importance.GroupTaylorImportance() if taylor else importance.GroupMagnitudeImportance(p=2),
            global_pruning=is_global,
            pruning_ratio=ratio,
            max_pruning_ratio=0.9,
            round_to=None if attention else 4,  # as wlab does. Other widths are slow in ONNX Runtime
            ignored_layers=[[module for module in pruned.modules() if isinstance(module, nn.Linear)][-1]],
            num_heads={module.qkv: module.num_heads for module in attention},
            prune_num_heads=True,
            prune_head_dims=False,
            head_pruning_ratio=ratio,
            unwrapped_parameters=[(pruned.positions, 2)] if attention else None,
        )
        for parameter, source in zip(pruned.parameters(), gradients.parameters()):
            parameter.grad = None if source.grad is None else source.grad.clone()
        pruner.step()
        for module in attention:
            module.num_heads = module.qkv.out_features // 3 // module.head_dim
        low, high, best = (low, ratio, pruned) if flops(pruned) <= share * flops(model) else (ratio, high, best)
    assert best
    return train(best, (STEPS, FINE_TUNING_RATE))


def speed_up(model: nn.Module, original: nn.Module) -> float:
    """In ONNX Runtime, on one thread and a batch of 64."""
    options, sessions = onnxruntime.SessionOptions(), []
    options.intra_op_num_threads = 1
    for each in (original, model):
        torch.onnx.export(each.eval(), (IMAGES[:64],), file := io.BytesIO(), input_names=["x"], dynamo=False)
        sessions.append(onnxruntime.InferenceSession(file.getvalue(), options))

    def seconds(session: onnxruntime.InferenceSession) -> float:
        start = time.thread_time()
        session.run(None, {"x": IMAGES[:64].numpy()})
        return time.thread_time() - start

    return statistics.median(seconds(sessions[0]) / seconds(sessions[1]) for _ in range(40))


def measure(name: str, seeds: list[int], cache: Path, *, with_others: bool) -> None:
    rows: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for seed in seeds:
        torch.manual_seed(seed)
        original, weights = MODELS[name](), cache / f"{name}-{seed}.pt"
        if not weights.exists():
            torch.save(train(original, *SCHEDULE).state_dict(), weights)
        original.load_state_dict(torch.load(weights))
        models = {"before": original}
        if with_others:
            models["trained on, whole"] = train(copy.deepcopy(original), (STEPS, FINE_TUNING_RATE))
        for share in SHARES:
            models[f"{share:.0%} wlab"] = by_wlab(name, weights, seed, share)
            for taylor, is_global in [(False, False), (False, True), (True, False), (True, True)] * with_others:
                title = f"{share:.0%} {'Taylor' if taylor else 'magnitude'}, {'global' if is_global else 'by layer'}"
                models[title] = by_torch_pruning(original, share, taylor=taylor, is_global=is_global)
        for title, model in models.items():
            rows[title].append((accuracy(model), flops(model) / flops(original), speed_up(model, original)))
    for title, found in rows.items():
        accuracies, shares, speeds = zip(*found)
        print(
            f"{name}, {title}: accuracy {statistics.mean(accuracies):.2f} ({min(accuracies):.2f} to "
            f"{max(accuracies):.2f}), {statistics.mean(shares):.1%} of the FLOPs, "
            f"{statistics.mean(speeds):.2f}x as fast",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--only-wlab", action="store_true")
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for model_name in given.models:
            measure(model_name, given.seeds, given.cache or Path(folder), with_others=not given.only_wlab)
