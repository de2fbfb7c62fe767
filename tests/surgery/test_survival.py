"""What must go on working after a change of shape: optimizers, schedulers, autocast and torch.compile."""

import copy

import numpy as np
import pytest
import torch
import zoo
from harness import CNN, MLP

from wlab.surgery import values
from wlab.surgery.rollback.transaction import Transaction

OPTIMIZERS = {
    "Adam": lambda p: torch.optim.Adam(p, 0.01, eps=1e-14, weight_decay=0.01),
    "AdamW": lambda p: torch.optim.AdamW(p, 0.01, eps=1e-14, weight_decay=0.3),
    "amsgrad": lambda p: torch.optim.Adam(p, 0.01, (0.8, 0.99), eps=1e-14, amsgrad=True),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, eps=1e-14, fused=True),
}


def late_in_training(make, name="channels_last"):
    model, x = zoo.randomised(zoo.EDITABLE[name])
    network = zoo.network_of(model, x, make(model.parameters()))
    zoo.train(network, x, 3)
    for state in network.optimizer.state.values():
        state["step"] += 5000
    return network, x


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("edit", ["grow", "reinit"])
def test_new_weights_move_as_under_a_new_optimizer(optimizer, edit):
    network, x = late_in_training(OPTIMIZERS[optimizer])
    if edit == "grow":
        zoo.grow(network, 0, 2)
    else:
        with Transaction() as tx:
            values.reinitialise(network, tx, network.layers[0], np.array([4, 5]), 1)
            for reader, links in values.outgoing_links(network, network.layers[0], np.array([4, 5])):
                values.zero_links(network, tx, reader, links)

    def new_weights():
        return [network.model[0].weight[-2:], network.model[0].bias[-2:], network.model[2].weight[:, -2:]]

    twins = [tensor.detach().contiguous().clone() for tensor in new_weights()]
    fresh = OPTIMIZERS[optimizer](twins)
    for step in range(30):
        if step == 10:  # this shifts the new weights to other positions
            zoo.remove(network, 0, [0])
        zoo.train(network, x, 1)
        grads = [
            network.model[0].weight.grad[-2:],
            network.model[0].bias.grad[-2:],
            network.model[2].weight.grad[:, -2:],
        ]
        for twin, grad in zip(twins, grads):
            twin.grad = grad.contiguous()
        fresh.step()
    torch.testing.assert_close(new_weights(), twins, rtol=0, atol=1e-7)


@pytest.mark.parametrize("optimizer", ["Adam", "NAdam", "RAdam"])
def test_a_neuron_frozen_since_it_was_added_takes_a_normal_first_step(optimizer):
    network, x = late_in_training(lambda p: getattr(torch.optim, optimizer)(p, 0.01), "mlp")
    zoo.grow(network, 1, 1)
    for frozen, steps in ((True, 200), (False, 0)):
        with Transaction() as tx:
            network.set_rates(tx, {2: network.rates[2].with_value("frozen", np.arange(3), frozen)})
        if steps:
            zoo.train(network, x, steps)
    column = network.model[6].weight[:, -1]
    assert not column.any()
    zoo.train(network, x, 1)
    assert network.model[6].weight[:, -1].abs().tolist() == pytest.approx([0.01] * 3, rel=0.1)


def test_old_weights_are_not_touched_by_the_correction():
    results = []
    for forget in (False, True):
        network, x = late_in_training(OPTIMIZERS["AdamW"])
        zoo.grow(network, 0, 2)
        if forget:
            network.bias_correction.load_state(Transaction(), {}, {})
        zoo.train(network, x, 1)
        results.append(copy.deepcopy(network.model[2].weight.detach()))
    assert torch.equal(results[0][:, :6], results[1][:, :6])
    assert results[1][:, 6:].abs().max() > 3 * results[0][:, 6:].abs().max()


def test_the_correction_is_in_checkpoints_and_comes_to_an_end(serve):
    optimizer = "optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.8, 0.9))"
    run = serve(MLP, optimizer)
    run.step(40)
    run.grow(0, 2)
    run.step(3)
    run.reinit(1, [0])
    run.freeze(0, [11])
    run.step(3)
    saved = run.checkpoint().checkpoint
    run.step(45)
    unbroken = run.bits()
    run = serve()
    run.restore(saved)
    run.step(45)
    assert run.bits() == unbroken
    run.unfreeze(0)
    run.step(45)
    assert not run.read(lambda state: state.network.state_dict()["youth"])


def test_a_schedule_and_its_groups_go_on(serve):
    schedule = """
        groups = [{"params": model[:5].parameters()}, {"params": model[5:].parameters(), "weight_decay": 0.5}]
        optimizer = torch.optim.AdamW(groups)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.02], 40)
    """
    found = []
    for edited in (False, True):
        run = serve(CNN, schedule, folder=str(edited))
        run.step(10)
        if edited:
            run.prune(1, [0])
            run.grow(2, 3)
        run.step(10)
        found.append([{k: v for k, v in group.items() if k != "params"} for group in run.optimizer.param_groups])
    assert found[0] == found[1]


def test_autocast(serve):
    run = serve(
        CNN,
        """
        def step(model, batch):
            with torch.autocast("cpu"):
                output = model(batch[0])
            return F.cross_entropy(output.float(), batch[1], reduction="none"), output
        """,
    )
    for edit in (lambda: run.prune(1, [0]), lambda: run.grow(0, 2), lambda: run.sort(2, "weight_norm")):
        run.step(2)
        assert edit().changed
    before = run.model[0].weight[-1].clone()
    run.step(3)
    assert not torch.equal(run.model[0].weight[-1], before)


def test_a_compiled_model_stays_compiled_through_many_edits(serve):
    compiled = """
        compilations, calls = [], []
        def backend(graph, inputs):
            compilations.append(graph)
            return lambda *args: (calls.append(1), graph(*args))[1]
        model = torch.compile(model, backend=backend)
    """
    results = []
    for folder, extra in (("eager", ""), ("compiled", compiled)):
        run = serve(MLP, extra, folder=folder)
        for i in range(10):
            if i % 3:
                run.grow(i % 2, 2)
            else:
                run.prune(0, [1])
            run.step(2)
        results.append(run.bits())
    assert results[0] == results[1]
    assert len(run.module.calls) >= 20
    compilations, calls = len(run.module.compilations), len(run.module.calls)
    run.prune(0, [0], dry_run=True)
    run.step(1)
    assert (len(run.module.compilations), len(run.module.calls)) == (compilations, calls + 1)
