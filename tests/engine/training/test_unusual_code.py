"""The three promises, for user code that keeps state or randomness in unusual places."""

import contextlib

import pytest
from harness import MLP, NOISY, refused, wait_for

from wlab import Refused
from wlab.text import code_of

MERGING = """
class Merging(nn.Linear):
    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += 0.3 if not mode else -0.3
            self.merged = not mode
        return super().train(mode)
model[3] = Merging(10, 8)
"""
RENORMING = """
def constrain(layer, args):
    layer.weight.data = layer.weight.data.renorm(2, 0, 0.3)
model[3].register_forward_pre_hook(constrain)
"""
MAX_NORM = """
class Pixels(nn.Embedding):
    def forward(self, x):
        return super().forward((x * 9).long()).mean(1)
model[1] = Pixels(9, 10, max_norm=0.5)
"""
OWN_GENERATORS = """
shared = random.Random(1)
class Augmented(Dataset):
    def __init__(self):
        self.transforms = [{"numpy": np.random.default_rng(0)}, torch.Generator()]

    def __len__(self):
        return 80

    def __getitem__(self, i):
        noise = self.transforms[0]["numpy"].random() + shared.random() + torch.rand((), generator=self.transforms[1])
        return X[i] + noise / 9, Y[i]
train_data = Augmented()
"""
STATEFUL = """
class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.calls = None, 0

    def forward(self, x):
        x = x if self.last is None else x + self.last / (2 + self.calls)
        self.last, self.calls = x.detach().mean(), self.calls + 1
        return x
model.append(Memory())
"""


def try_to_grow(run):
    with contextlib.suppress(Refused):
        run.grow(1, 1, dry_run=True)


@pytest.mark.parametrize("code", [MERGING, RENORMING, MAX_NORM, OWN_GENERATORS, STATEFUL], ids=range(5))
def test_watching_and_restarting_change_nothing(serve, code):
    alone = serve(MLP, code, lr=0.05)
    alone.step(12)
    expected = alone.bits()
    run = serve(MLP, code, folder="b", lr=0.05)
    for look in (run.evaluate, lambda: run.sample(3), run.samples, lambda: try_to_grow(run)):
        run.step(2)
        look()
    run = serve(folder="b", lr=0.05)
    saved = run.checkpoint().checkpoint
    run.step(3)
    run.restore(saved)
    run.step(4)
    assert run.bits() == expected


def test_a_model_with_its_own_generator_is_not_called_exact(serve):
    run = serve(MLP, STATEFUL, "model[-1].chance = torch.Generator()")
    now = run.status()
    assert (now.exact, len(now.notes)) == (False, 1)
    assert code_of(run.run.notes[0]) == "not_exact"


def test_a_nan_does_not_linger_in_an_attribute(serve):
    run = serve(MLP, STATEFUL, "X[40] = float('nan')\ntrain_data = DataLoader(train_data, 16)")
    with refused("fault", r"\b40\b"):
        run.step(5)
    run.deny([40])
    assert run.step(5).step == 7


def test_a_collate_that_sorts_gives_no_records_rather_than_wrong_ones(serve):
    collate = """
        def collate(items):
            return torch.utils.data.default_collate(sorted(items, key=lambda item: item[1]))
        train_data = DataLoader(train_data, 16, collate_fn=collate)
    """
    run = serve(MLP, NOISY, collate)
    run.step(5)
    records = run.samples()
    assert [(r.label, r.loss, r.encounters) for r in records] == [(y, None, 1) for y in run.module.Y[:80].tolist()]
    assert "collate_fn" in records.notes[0]


def test_a_loss_that_reads_hidden_neurons_fixes_them(serve):
    centred = """
        kept, centre = [None], torch.randn(8)
        model[3].register_forward_hook(lambda module, args, output: kept.__setitem__(0, output))
        loss = lambda output, target: F.cross_entropy(output, target) + (kept[0] - centre).square().mean()
    """
    run = serve(MLP, centred)
    for edit in (lambda: run.prune(1, [0]), lambda: run.sort(1, "weight_norm")):
        with refused("cannot_reshape", r"model\.py"):
            edit()
    run.prune(0, [0])
    assert run.step(2).changed


def test_edits_ahead_of_a_frozen_reader_say_so(serve):
    run = serve(MLP, "model[5].requires_grad_(False)")
    before = run.weights(2)
    run.reinit(1, [0])
    assert run.weights(2) == before
    assert code_of(run.unfreeze(2).notes[0]) == "requires_no_grad"
    run.freeze(1)
    assert code_of(run.grow(0, 1).notes[0]) == "new_neurons_cannot_learn"
    assert code_of(run.reinit(0, [0]).notes[0]) == "readers_frozen"


def test_resume_takes_a_changed_rate_and_batch_size_from_the_file(serve):
    text = "optimizer = torch.optim.SGD(model.parameters(), {})\nbatch_size = {}"
    serve(MLP, text.format(0.1, 16)).step(2)
    run = serve(MLP, text.format(0.001, 32), resume=True)
    run.step(1)
    assert (run.status().lr, run.status().batch_size) == (0.001, 32)


def test_an_endless_evaluation_can_be_turned_off(serve):
    endless = "class Endless(IterableDataset):\n  def __iter__(self):\n    while True: yield X[0], Y[0]"
    run = serve(MLP, endless, "eval_data = Endless()", eval_every=2, paused=False)
    run.until("evaluating")
    run.set(eval_every=0)
    wait_for(lambda: run.status().step > 2)


def test_names_that_clash_or_differ(serve):
    run = serve(
        MLP,
        "S, opt = torch.optim.lr_scheduler, torch.optim.SGD(model.parameters(), 0.5)",
        "warm, decay = S.ConstantLR(opt, 1.0), S.ExponentialLR(opt, 0.5)\nboth = S.ChainedScheduler([warm, decay])",
        "metrics = {'loss': lambda output, target: 123}",
    )
    values = run.step(1).values
    assert (run.status().lr, values["train-user-loss"], values["train-loss"] < 9) == (0.25, 123, True)
