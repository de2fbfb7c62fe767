"""Small scripts in the styles of well-known ones, and the checks that each of them must pass under `wlab run`."""

import textwrap
from statistics import fmean
from typing import NamedTuple

import pytest
from forked_scripts import Witnessed, freeze_and_prune, run_to_end
from sampling import one_in, pairs

PRELUDE = """
import copy, itertools, random, sys
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

EPOCHS = int(sys.argv[1])
X = torch.randn(32, 6, generator=torch.Generator().manual_seed(1))
Y = X[:, :3].argmax(1)

def mlp(inputs, outputs, norm=False):
    middle = nn.BatchNorm1d(8) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(inputs, 8), middle, nn.Tanh(), nn.Linear(8, outputs))

def bce(scores, target):
    return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, target))

def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
LOADER = "loader = DataLoader(TensorDataset(X, Y), 8, shuffle=True)\n"
SHORT, ENDLESS = [3], [100_000]


def write_script(folder, *parts):
    path = folder / "train.py"
    path.write_text(PRELUDE + "".join(map(textwrap.dedent, parts)))
    return path


class Style(NamedTuple):
    source: str
    optimizers: str  # the script's names for them, the main one first
    edited: dict[str, str]  # layers to edit: wlab's name, and the script's
    layers: int
    norms: tuple[str, ...] = ()  # the script's names of the norms of edited layers
    shares_loss: bool = False  # the other optimizers have no loss of their own
    combine: object = sum  # gives an update's loss from the values that were backpropagated
    steps: int = 2  # in which every network is updated

    def state(self, process):
        """The script's weights, buffers and optimizer state, as numbers."""
        return process.peek(
            "({name: [t.tolist() for t in v.state_dict().values()] for name, v in globals().items() "
            "if isinstance(v, nn.Module) and name != 'self'}, "
            "{name: [sorted((k, torch.as_tensor(t).tolist()) for k, t in o.state.get(p, {}).items()) "
            "for g in o.param_groups for p in g['params']] for name, v in globals().items() "
            "if isinstance(v, torch.optim.Optimizer) for o in [getattr(v, 'base_optimizer', v)]})"
        )


def check_left_alone(style, folder):
    path = write_script(folder, style.source)
    plain, watched = (run_to_end(path, SHORT, flags) for flags in (None, []))
    assert watched.events() == plain.events()
    main, *others = style.optimizers.split()
    step, losses = 0, {}
    for name, values in plain.updates():
        step += name == main
        if values:
            curve = "train-loss" if name == main else f"train-loss-{name}"
            losses.setdefault(curve, {}).setdefault(step, []).append(style.combine(values))
    assert len(losses) == (1 if style.shares_loss else 1 + len(others))
    curves = {name: curve for name, curve in watched.curves().items() if name.startswith("train-loss")}
    assert curves == {
        name: pytest.approx({step: fmean(values) for step, values in curve.items()}, rel=1e-4, abs=1e-6)
        for name, curve in losses.items()
    }


def check_edits(style, folder):
    path = write_script(folder, style.source)
    with Witnessed(path, ENDLESS, ["--paused"]) as process:
        run = process.connect()
        run.step(2 * style.steps)
        assert len(run.layers()) == style.layers
        early, first_state = run.checkpoint().checkpoint, style.state(process)
        statistics = [f"torch.stack([{norm}.running_mean, {norm}.running_var], 1)" for norm in style.norms]
        for number, (layer, module) in enumerate(style.edited.items()):
            before = [process.peek(each) for each in statistics[number : number + 1]]
            freeze_and_prune(process, run, layer, module, steps=style.steps)
            for rows in before:
                now = process.peek(statistics[number])
                assert now[1] == rows[2] and now[2] != rows[3]
        groups = process.peek(
            f"[len(g['params']) for o in [{style.optimizers.replace(' ', ',')}] for g in o.param_groups]"
        )
        assert sorted(len(group.parameters) for group in run.optimizers()) == sorted(groups)
        late, last_state = run.checkpoint().checkpoint, style.state(process)
        run.restore(early)
        assert style.state(process) == first_state
        run.step(style.steps)
        run.restore(late)
        assert style.state(process) == last_state
        step = run.status().step
        process.stop()
    with Witnessed(path, ENDLESS, ["--paused", "--resume"]) as process:
        run = process.connect()
        assert run.status().step == step and style.state(process) == last_state
        frozen = [process.peek(f"{module}.weight") for module in style.edited.values()]
        run.step(2 * style.steps)
        for before, module in zip(frozen, style.edited.values()):
            now = process.peek(f"{module}.weight")
            assert now[1] == before[1] and now != before
        process.stop()


def check_resume_after_a_kill(style, folder):
    """The last thing that the run does is an edit, so no checkpoint has it."""
    path, (layer, module) = write_script(folder, style.source), [*style.edited.items()][-1]
    with Witnessed(path, ENDLESS, ["--paused"]) as process:
        run = process.connect()
        run.step(2 * style.steps)
        run.freeze(f"name:{layer}", [2])
        run.prune(f"name:{layer}", [0])
        weights, norms = process.peek(f"{module}.weight"), [f"{norm}.running_mean[1]" for norm in style.norms[-1:]]
        statistics = list(map(process.peek, norms))
    with Witnessed(path, ENDLESS, ["--paused", "--resume"]) as process:
        run = process.connect()
        assert process.peek(f"{module}.weight") == weights
        run.step(2 * style.steps)
        now = process.peek(f"{module}.weight")
        assert now[1] == weights[1] and now != weights and list(map(process.peek, norms)) == statistics


def check_nan_guard(style, folder):
    """In turn, the gradients of each edited layer are NaN."""
    with Witnessed(write_script(folder, style.source), ENDLESS, ["--paused"]) as process:
        run = process.connect()
        run.step(2 * style.steps)
        for module in style.edited.values():
            weight = f"{module}.weight"
            trainable = process.peek(f"{weight}.requires_grad")
            process.peek(f"setattr(torch, 'poison', {weight}.requires_grad_().register_hook(lambda g: g * torch.nan))")
            process.peek(f"{weight}.requires_grad_({trainable})")
            with pytest.raises(Exception, match="not finite"):
                run.step(2 * style.steps)
            assert run.status().state == "fault" and "nan" not in repr(style.state(process))
            process.peek("torch.poison.remove()")
            run.step(style.steps)
            assert run.status().fault is None and "nan" not in repr(style.state(process))
        process.stop()


def with_checks(names):
    """Pairs of a style and a check. In `make test`, all styles have their edits checked, and half get another check."""
    others = [check_left_alone, check_nan_guard, check_resume_after_a_kill]
    return pairs(names, [check_edits]) + pairs(one_in(2, names), others)
