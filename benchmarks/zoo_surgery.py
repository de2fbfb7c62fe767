"""Removes two neurons, adds two and sorts, in up to 30 hidden layers of each model, and checks each with the oracle.

    python benchmarks/zoo_surgery.py [--alone] [MODEL ...]

It needs torchvision, transformers and torch-pruning: `make zoo` installs them and runs it.
"""

import copy
import signal
import sys
from collections import Counter

import numpy as np
import oracle
import torch
import zoo_models

from wlab.errors import Refused
from wlab.surgery.network import Network
from wlab.surgery.reshaping import plan
from wlab.surgery.reshaping.reshape import reshape
from wlab.surgery.rollback.transaction import Transaction

REMOVED = [1, 2]
OPERATIONS = ("remove", "grow", "sort")
PEER_SECONDS = 10  # Torch-Pruning's limit of CPU time for one layer: on some models it never returns


def give_up(*_):
    raise TimeoutError


class Subject:
    def __init__(self, name, most=30):
        model, self.x = zoo_models.build(name)
        self.model = oracle.randomise(model)
        self.original = copy.deepcopy(self.model)
        self.network = Network(model, torch.optim.SGD(model.parameters(), 0.1), lambda: model(self.x))
        hidden = [a for a in self.network.layers if a.neurons not in (zoo_models.CLASSES, zoo_models.WORDS)]
        self.layers = [hidden[i] for i in np.unique(np.linspace(0, len(hidden) - 1, most).round().astype(int))]

    def plans(self, layer, operation):
        if operation == "remove":
            return plan.removal(self.network, [(layer, np.array(REMOVED))])
        if operation == "grow":
            return plan.growth(self.network, layer, 2)
        ids = np.arange(layer.neurons)
        order = plan.descending_order(self.network, layer, np.random.default_rng(0).random(len(ids)))
        if (order == ids).all():
            order = plan.descending_order(self.network, layer, ids.astype(float))
        return plan.permutation(self.network, layer, order)

    def judge(self, edited, operation):
        try:
            oracle.trains(edited, self.x)
            error = oracle.error(self.original, edited, self.x, operation)
        except Exception as failure:
            return "broken", str(failure)
        return "works" if error <= oracle.TOLERANCE else "wrong", f"off by {error:.1e}"

    def ours(self, layer, operation):
        """Try an edit with wlab, and roll it back. Returns the outcome and a detail."""
        width, weight = layer.neurons, layer.weight.detach().clone()
        try:
            with Transaction() as tx:
                reshape(self.network, tx, self.plans(layer, operation), seed=1)
                enough = {"remove": width - layer.neurons >= 2, "grow": layer.neurons - width >= 2}
                done = enough[operation] if operation in enough else not torch.equal(weight, layer.weight)
                outcome = self.judge(self.model, operation) if done else ("wrong", "the layer did not change as asked")
                tx.rollback()
        except Refused as refusal:
            outcome = "refused", str(refusal)
        intact = all(map(torch.equal, self.model.state_dict().values(), self.original.state_dict().values()))
        return outcome if intact else ("broken", "the rollback left changes")

    def torch_pruning(self, layer):
        """Try the removal with Torch-Pruning's DependencyGraph at its defaults. It cannot grow or sort."""
        import torch_pruning

        model = copy.deepcopy(self.original).eval()
        module = model.get_submodule(layer.name)
        signal.signal(signal.SIGPROF, give_up)
        signal.setitimer(signal.ITIMER_PROF, PEER_SECONDS)
        try:
            graph = torch_pruning.DependencyGraph().build_dependency(
                model, self.x, output_transform=lambda output: oracle.tensors(output), verbose=False
            )
            group = graph.get_pruning_group(module, graph.get_pruner_of_module(module).prune_out_channels, REMOVED)
            if not graph.check_pruning_group(group):
                return "refused", "check_pruning_group"
            group.prune()
        except Exception as failure:
            return "refused", str(failure)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return self.judge(model, "remove")


def row(name, layers, counts):
    cells = [counts[operation, "works"] for operation in OPERATIONS]
    cells.append(sum(counts[operation, bad] for operation in OPERATIONS for bad in ("broken", "wrong")))
    cells += [counts["peer", outcome] for outcome in ("works", "refused", "broken", "wrong")]
    print(f"| {name} | {layers} | {' | '.join(map(str, cells))} |", flush=True)


def main(names, peer):
    print(
        "| Model | Layers | Remove | Grow | Sort | Broken or wrong "
        "| Torch-Pruning: removes | Raises or hangs | Broken | Wrong |"
    )
    print("|---" * 10 + "|")
    total = Counter()
    layers = 0
    for name in names:
        subject = Subject(name)
        counts = Counter()
        for layer in subject.layers:
            for operation in OPERATIONS:
                outcome, detail = subject.ours(layer, operation)
                counts[operation, outcome] += 1
                if outcome != "works":
                    print(f"{name}, {operation} in {layer}: {outcome}: {detail}", file=sys.stderr, flush=True)
            if peer:
                counts["peer", subject.torch_pruning(layer)[0]] += 1
        row(name, len(subject.layers), counts)
        total += counts
        layers += len(subject.layers)
    row("all", layers, total)
    print(", ".join(f"{kind} {total[kind, 'works'] / layers:.1%}" for kind in (*OPERATIONS, "peer")))
    return any(total[operation, bad] for operation in OPERATIONS for bad in ("broken", "wrong"))


if __name__ == "__main__":
    chosen = [word for word in sys.argv[1:] if word != "--alone"]
    sys.exit(main(chosen or zoo_models.MODELS, peer="--alone" not in sys.argv))
