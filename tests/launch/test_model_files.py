"""The forms of a model file, and the sources of --data."""

import gzip
import runpy
from pathlib import Path

import numpy as np
import pytest
from harness import MLP, NOISY, SPY, Served, refused, write_model
from PIL import Image

import wlab
from wlab import UsageError
from wlab.cli.start import PLANTED
from wlab.launch.data_option.fitting import fit
from wlab.launch.data_option.reading import read
from wlab.text import code_of

EXAMPLES = Path(wlab.__file__).parent / "examples"
TWO_INPUTS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = nn.Linear(36, 5), nn.Linear(6, 4), nn.Linear(9, 3)

    def forward(self, image, extra):
        return self.out(torch.cat([self.a(image.flatten(1)), self.b(extra)], 1).relu())
"""
ONE_OUTPUT = "model = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, 1))\n"
BOTH = "train_data = eval_data = "
SEQUENCE_FIRST = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.b(self.a(x).relu().mean(0))

def collate(items):
    return torch.stack([x[0] for x, _ in items], 1), torch.stack([y for _, y in items])

train_data = eval_data = DataLoader(train_data, 16, collate_fn=collate)
"""
SUBCLASS = """
class Loss(nn.NLLLoss):
    def forward(self, output, target):
        return super().forward(output.log_softmax(1), target)
criterion = Loss()
"""
STEP = """
def step(model, batch):
    output = model(batch[0])
    penalty = 1e-4 * sum(p.square().sum() for p in model.parameters())
    return F.cross_entropy(output, batch[1], reduction="none") + penalty, output
"""
AUTOCAST = """
def step(model, batch):
    with torch.autocast("cpu"):
        return F.cross_entropy(model(batch[0]), batch[1])
"""
LEFTOVERS = """
net, criterion = model, nn.CrossEntropyLoss()
del model
loss, step, metrics = torch.ones(()), 3, {"train_loss": []}
train_loader, train_data = DataLoader(train_data, 16), X
"""
CLASSES = {
    "tuple inputs": TWO_INPUTS + BOTH + "[((x, x[0, 0]), y) for x, y in zip(X, Y)]",
    "three columns": TWO_INPUTS + BOTH + "TensorDataset(X, X[:, 0, 0], Y)",
    "dict inputs": TWO_INPUTS + BOTH + "[(dict(extra=x[0, 0], image=x), y) for x, y in zip(X, Y)]",
    "dict samples": MLP + BOTH + "[dict(pixels=x, label=y, path='a.png') for x, y in zip(X, Y)]",
    "arrays": MLP + "train_data = (X.double().numpy(), Y.numpy())",
    "binary": ONE_OUTPUT + BOTH + "(X, (Y[:, None] > 0).float())\nloss = nn.BCEWithLogitsLoss()",
    "sigmoid": ONE_OUTPUT + BOTH + "(X, (Y > 0).long())\nmodel.append(nn.Sigmoid())",
    "functional loss": MLP + "loss_fn = F.cross_entropy",
    "per-sample function": MLP + "loss = lambda o, t: F.cross_entropy(o, t, reduction='none')",
    "scalar function": MLP + "loss = lambda o, t: F.cross_entropy(o, t)",
    "loss subclass": MLP + SUBCLASS,
    "step": MLP + STEP,
    "sequence first": SEQUENCE_FIRST,
    "script leftovers": MLP + LEFTOVERS,
}
FORMS = CLASSES | {
    "regression": ONE_OUTPUT + BOTH + "TensorDataset(X, X.mean((1, 2, 3)))",
    "own regression loss": ONE_OUTPUT + BOTH + "(X, X[:, 0, 0, :1])\nloss = nn.L1Loss()",
    "autoencoder": MLP + BOTH + "X\ndef step(model, x): return (model(x) - x.flatten(1)[:, :3]) ** 2",
    "autocast": MLP + AUTOCAST,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_and_can_be_edited(serve, form):
    classes = form in CLASSES
    losses = form not in ("scalar function", "autocast")
    run = serve(FORMS[form], lr=0.01)
    before = run.evaluate().values["eval-loss"]
    run.prune(0, [1])
    run.grow(0, 2)
    assert ("train-acc" in run.step(60).values) == classes
    assert run.evaluate().values["eval-loss"] != before
    curve = list(run.metrics()["train-loss"].values())
    assert sum(curve[-20:]) < sum(curve[:20])
    record = run.sample(0).record
    assert (record.prediction is not None, record.loss is not None, record.encounters > 5) == (classes, losses, True)
    assert any(code_of(note) == "no_sample_losses" for note in run.run.notes) != losses


def test_which_name_wins(serve):
    run = serve(
        MLP,
        "train_dataset, test_dataset, val_dataset = train_data, TensorDataset(X[:7], Y[:7]), eval_data",
        "del train_data, eval_data\ntrain_loader = DataLoader(train_dataset, 5)\nnet = nn.Linear(1, 1)",
    )
    assert (
        run.file.names.items() >= {"train_data": "train_loader", "eval_data": "val_dataset", "model": "model"}.items()
    )
    assert (run.status().batch_size, run.status().eval_samples) == (5, 20)


@pytest.mark.parametrize(
    ("text", "code", "mention"),
    [
        ("a, b = nn.Linear(1, 1), nn.Linear(1, 1)", "invalid_model_file", "`model`.*a, b"),
        ("class A(nn.Module): pass\nclass B(nn.Module): pass", "invalid_model_file", "A, B"),
        ("model = 'resnet'", "invalid_model_file", "`model`.*'resnet'"),
        (MLP + "del eval_data\nval_set, val_ds = (X, Y), (X[:5], Y[:5])", "invalid_model_file", "`eval_data`.*val_"),
        (MLP + "del train_data", "invalid_model_file", "--data"),
        (MLP + "train_data = []", "invalid_data", ""),
        (MLP + "train_data = X", "invalid_model_file", "step"),
        (MLP + "batch_size = 0", "invalid_model_file", "`batch_size`"),
        (MLP + "scheduler_interval = 'daily'", "invalid_model_file", "daily"),
        (
            MLP + "optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())",
            "invalid_optimizer",
            r"model\.parameters\(\)",
        ),
        (MLP + "loss = lambda o, t: 1.0", "invalid_model_file", "float"),
        ("model = nn.Linear(5, 3)", "user_code_failed", "mat1 and mat2"),
        (
            MLP + "import warnings\nwarnings.simplefilter('ignore')\nmodel = torch.jit.script(model)",
            "unsupported_layer",
            "TorchScript",
        ),
        (MLP + "train_data = TensorDataset(X, Y, Y)", "user_code_failed", "`step"),
        ("def f(:", "user_code_failed", "SyntaxError"),
        ("raise SystemExit(4)", "user_code_failed", r"exit\(4\)"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(serve, text, code, mention):
    with refused(code, mention):
        serve(text)


def test_a_build_function_a_sibling_module_and_a_main_block(tmp_path):
    (tmp_path / "wlab_test_sibling.py").write_text("WIDTH = 7")
    text = """
        import argparse
        from wlab_test_sibling import WIDTH
        argparse.ArgumentParser().parse_args()

        def build():
            return {"model": nn.Sequential(nn.Flatten(), nn.Linear(36, WIDTH)), "train_data": train_data}

        if __name__ == "__main__":
            raise SystemExit
    """
    path = write_model(tmp_path, text)
    with refused("invalid_model_file", "'build'", kind=UsageError):
        Served(Path(f"{path}:biuld"))
    run = Served(Path(f"{path}:build"))
    assert (run.layers()[0].neurons, run.status().batch_size) == (7, 64)
    run.close()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_file(serve, tmp_path, encoding):
    serve(MLP, "# é").step(2)
    path = tmp_path / "a" / "model.py"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert serve().status().step == 2


def test_a_loaders_sampler_and_collate_are_honoured(serve):
    loader = """
        from torch.utils.data import SubsetRandomSampler, default_collate
        def collate(items):
            x, y = default_collate(items)
            return x.index_fill(3, torch.tensor([5]), 7), y
        sampler = SubsetRandomSampler(range(10, 32), torch.Generator())
        train_data = DataLoader(train_data, 5, sampler=sampler, collate_fn=collate, drop_last=True)
    """
    run = serve(MLP, NOISY, loader, SPY)
    run.step(8)
    first, second = ([i for batch in run.seen_ids()[start : start + 4] for i in batch] for start in (0, 4))
    assert len(set(first)) == 20 and set(first) < set(range(10, 32))
    assert first != second
    assert run.status().epoch == 2
    assert all((batch[..., 5] == 7).all() for batch in run.module.seen)
    for request in (lambda: run.deny("10-27"), lambda: run.set(batch_size=23)):
        with refused("no_batches", "drop_last"):
            request()


def test_a_batch_sampler_keeps_its_batches(serve):
    run = serve(MLP, NOISY, "train_data = DataLoader(train_data, batch_sampler=[[9, 8, 7, 6, 5], [0, 1, 2, 3]])", SPY)
    run.deny([7])
    run.step(3)
    assert run.seen_ids() == [[9, 8, 6, 5], [0, 1, 2, 3], [9, 8, 6, 5]]
    with refused("batch_size_fixed", "batch_sampler"):
        run.set(batch_size=2)


@pytest.mark.parametrize("wrap", ["Stream()", "DataLoader(Stream(), 16, num_workers=1)"])
def test_an_iterable_dataset_trains_and_says_what_it_cannot_do(serve, wrap):
    stream = (
        f"class Stream(IterableDataset):\n  def __iter__(self): return zip(X[:40], Y)\ntrain_data = eval_data = {wrap}"
    )
    run = serve(MLP, stream)
    run.step(7)
    run.prune(0, [1])
    now = run.status()
    assert (now.epoch, now.samples_seen, now.exact, "eval-acc" in run.evaluate().values) == (2, 96, False, True)
    for request in (run.samples, lambda: run.deny([1]), lambda: run.sample(0)):
        with refused("no_sample_ids", "IterableDataset"):
            request()
    with refused("run_changed", "IterableDataset"):
        serve()
    assert serve(resume=True).step(1).step == 8


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + b"".join(n.to_bytes(4, "big") for n in array.shape) + array.tobytes()


@pytest.fixture
def pictures():
    return np.random.default_rng(0).integers(0, 256, (12, 6, 6), dtype=np.uint8), np.arange(12, dtype=np.uint8) // 4


@pytest.mark.parametrize("kind", ["idx", "npz", "folders"])
def test_each_data_source_gives_the_same_samples(serve, tmp_path, pictures, kind):
    images, labels = pictures
    source = tmp_path / "data"
    source.mkdir()
    if kind == "idx":
        (source / "Train-Images.IDX3-ubyte").write_bytes(idx(images))
        (source / "train-labels-idx1-ubyte.gz").write_bytes(idx(labels))  # unpacked by a browser
        (source / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images[:4])))
        (source / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels[:4])))
    elif kind == "npz":
        source = source / "all.npz"
        np.savez(
            source, X_train=images, y_train=labels[:, None], test_images=images[:4, ..., None], test_labels=labels[:4]
        )
    else:
        for split, count in (("Train", 12), ("val", 4)):
            for i in range(count):
                (source / split / f"class {labels[i]}").mkdir(parents=True, exist_ok=True)
                Image.fromarray(images[i]).save(source / split / f"class {labels[i]}" / f"{i:02}.PNG")
        (source / "Train" / "class 0" / "Thumbs.db").write_text("junk")
        (source / "Train" / ".DS_Store").write_text("junk")
    run = serve("model = nn.Sequential(nn.Linear(36, 3))", data=str(source))  # it takes vectors, and gets them
    assert (run.step(2).step, run.status().eval_samples, "eval-acc" in run.evaluate().values) == (2, 4, True)
    assert [record.label for record in run.samples()] == labels.tolist()
    assert (run.state.train.source.dataset[5][0] * 255).round().tolist() == images[5:6].tolist()
    assert run.sample(5).label_name == ("class 1" if kind == "folders" else None)


def test_bad_data_is_refused_with_the_cause(tmp_path, pictures):
    def check(path, code, mention):
        with refused(code, mention, kind=wlab.WlabError):
            fit(read(str(path), None), None)

    check(tmp_path / "nothing", "no_such_file", "")
    check(tmp_path, "invalid_data", "cats/1.png")
    images, labels = tmp_path / "train-images-idx3-ubyte", tmp_path / "train-labels-idx1-ubyte"
    images.write_bytes(idx(pictures[0]))
    check(tmp_path, "invalid_data", "train.*labels")
    for data, code, mention in [
        (idx(pictures[1][:5]), "invalid_data", r"\(12, 6, 6\).*\(5,\)"),
        (idx(pictures[1])[:-1], "invalid_data", r"\b12\b.*\b11\b"),
        (gzip.compress(idx(pictures[1]))[:-12], "invalid_data", labels.name),
        (b"<html>", "invalid_data", "b'<htm'"),
        (b"\0\0\x08\x02" + b"\xff" * 8, "limit_exceeded", "16"),
    ]:
        labels.write_bytes(data)
        check(tmp_path, code, mention)
    check(images, "invalid_data", "numpy.savez")
    np.savez(tmp_path / "a.npz", a=pictures[0])
    check(tmp_path / "a.npz", "invalid_data", "x_train")
    np.savez(tmp_path / "a.npz", x=np.array([{}]), y=[1])
    check(tmp_path / "a.npz", "invalid_data", r"a\.npz.*allow_pickle")


def test_the_demo_learns_and_its_faults_can_be_found(tmp_path):
    planted = runpy.run_path(str(EXAMPLES / "demo.py"))
    truth = fit(read("digits", None), None).train.tensors[1]
    wrong = set((planted["train_labels"] != truth).nonzero().flatten().tolist())
    assert str(len(wrong)) in PLANTED[0].split()
    run = Served(EXAMPLES / "demo.py", run_dir=tmp_path / "run")
    run.step(600)
    assert run.evaluate().values["eval-acc"] >= 95
    assert {n.id for n in run.neurons(1, where="dead")} == {3, 11, 20}
    assert {n.id for n in run.neurons(3, where="dead")} >= {5, 9, 17, 26, 33, 41}
    assert len(wrong & {record.id for record in run.samples(sort="margin", limit=40)}) >= 36
    run.close()
