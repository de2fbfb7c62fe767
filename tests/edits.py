"""A random edit of the harness's CNN, which keeps the model about the size that it has."""


def random_edit(run, chance, **safeguards):
    layer = chance.randrange(3)
    size = run.layers()[layer].neurons
    some, sample = chance.sample(range(size), chance.randint(1, 2)), chance.randrange(80)
    edits = [
        lambda: run.freeze(layer, some, **safeguards),
        lambda: run.unfreeze(layer, **safeguards),
        lambda: run.lr(layer, some, factor=chance.random() * 2, **safeguards),
        lambda: run.zero(layer, some, **safeguards),
        lambda: run.reinit(layer, some, **safeguards),
        lambda: run.override(layer, some, biases=[chance.random() for _ in some], **safeguards),
        lambda: run.sort(layer, "weight_norm", **safeguards),
        lambda: run.prune(layer, some, **safeguards) if size > 7 else run.grow(layer, 2, **safeguards),
        lambda: run.deny([sample], **safeguards) if run.status().denied < 20 else run.allow("0-79", **safeguards),
        lambda: run.relabel(sample, chance.randrange(3), **safeguards),
        lambda: run.set(lr=chance.uniform(1e-4, 3e-3), batch_size=chance.randint(8, 20), **safeguards),
        lambda: run.set_optimizer(chance.choice(["adam", "adagrad", "file"]), **safeguards),
        lambda: run.restore(run.checkpoints()[-1].id, **safeguards),
        lambda: run.undo(yes=True, **safeguards),
    ]
    return chance.choice(edits)()
