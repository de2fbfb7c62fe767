"""Fixes as a file, duplicates, and scoring the training samples."""

import csv
import json
import random

import pytest
import torch
import torch.nn.functional as F
from harness import command, refused
from loops import Background
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import wlab
from wlab.client import fixes_file
from wlab.client.results import Fix

MODEL = "model = nn.Sequential(nn.Flatten(), nn.Linear(36, 3), nn.Dropout(0.5))\n"
SPLIT = "whole = TensorDataset(X, Y); whole.classes = ['a', 'b', 'c']; train_data = torch.utils.data.Subset(whole, {})"


@pytest.mark.parametrize("seed", range(30))
def test_the_file_survives_a_spreadsheet(tmp_path, seed):
    chance, path = random.Random(seed), tmp_path / "fixes.csv"
    pieces = ["=", "+", "-", "@", "'", '"', ";", ",", "#", "007", "1e5", "1-2", "é", "a b", "12", "true", ".0", "\\"]

    def text():
        return "".join(chance.choices(pieces, k=chance.randint(1, 3)))

    fixes = [Fix(text(), deny, None if deny else text(), text(), i) for i, deny in enumerate([True, False] * 5)]
    fixes_file.write(path, fixes)
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert not any(cell[:1] in tuple("=+-@") or cell in ("007", "1e5", "1-2", "true") for row in rows for cell in row)
    order = chance.sample(range(len(header)), len(header))
    with path.open("w", encoding=chance.choice(["utf-8", "utf-8-sig"]), newline="") as file:
        writer = csv.writer(file, delimiter=chance.choice(",;\t"), lineterminator=chance.choice(["\r\n", "\n", "\r"]))
        titles = [name.replace("_", " ").title() for name in header]
        writer.writerows([*(row[i] for i in order), ""] for row in [titles, *rows, [""] * len(header)])
    assert fixes_file.read(path) == fixes


@pytest.mark.parametrize(
    ("content", "mention"),
    [
        (b"", "empty"),
        (b"path,class\na,b", "path, class"),
        (b"source,action\na.png,remove", "Line 2 .*'remove'"),
        (b"# mine\nsource,action,label\na.png,relabel,", "Line 3 .*no label"),
        ("source,action\né,deny".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, mention):
    (path := tmp_path / "fixes.csv").write_bytes(content)
    with refused("invalid_data", mention):
        fixes_file.read(path)


def test_fixes_go_from_an_ended_run_to_one_with_another_split(serve, tmp_path):
    run, path = serve(MODEL, SPLIT.format("range(10, 90)"), folder="first"), tmp_path / "fixes.csv"
    labels = run.module.Y.tolist()
    run.deny([0, 75])
    run.relabel(1, (labels[11] + 1) % 3)
    run.relabel(2, (labels[12] + 1) % 3)
    run.close(save=False)
    assert command("fixes", "export", path, "--run-dir", run.run_dir).returncode == 0

    run = serve(MODEL, f"Y[12] = {(labels[12] + 2) % 3}", SPLIT.format("range(79, -1, -1)"), folder="second")
    reply = run.import_fixes(path)
    assert reply.values == {"denied": 1, "relabelled": 1, "unmatched": 1, "outdated": 1}
    assert [note.rpartition(": ")[2] for note in reply.notes] == ["85.", "12."]
    assert [(row.id, row.source) for row in run.samples(where="denied or relabelled")] == [(68, "11"), (69, "10")]
    assert run.sample(68).record.label == (labels[11] + 1) % 3 and not run.import_fixes(path).changed
    run.undo()
    assert run.fixes() == []

    path.write_text("source,action,label\n3,deny,\n4,relabel,z\n")
    with refused("no_such_class", "relabel 4"):
        run.import_fixes(path)
    assert run.fixes() == []


def test_a_start_with_fixes_applies_them_once(serve, tmp_path):
    (path := tmp_path / "fixes.csv").write_text("source,action\n3,deny\n4,deny\n")
    run = serve(MODEL, fixes=path)
    run.step(5)
    assert [row.id for row in run.samples(where="encounters == 0")] == [3, 4]
    run.allow([3])
    run.close()
    assert [row.id for row in serve(MODEL, fixes=path).samples(where="denied")] == [4]


def test_a_script_trains_on_the_fixes(tmp_path):
    (path := tmp_path / "fixes.csv").write_text("source,action,label\n20,deny,\n21,relabel,2\n")
    x, model = torch.arange(40.0)[:, None].repeat(1, 2), nn.Linear(2, 3)
    loader = DataLoader(Subset(TensorDataset(x, torch.arange(40) % 2), range(39, 7, -1)), 8)
    optimizer, trained = torch.optim.SGD(model.parameters(), 1e-4), {}
    with wlab.attach(model, optimizer, loader, port=0, run_dir=tmp_path / "run", fixes=path):
        for inputs, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            trained |= zip(inputs[:, 0].tolist(), labels.tolist())
    assert 20 not in trained and (trained[21], trained[23]) == (2, 1)


def test_duplicates(serve):
    run = serve(MODEL, "X[7], Y[7] = X[3], Y[3]\nX[9], Y[9] = X[5], (Y[5] + 1) % 3\nX[81], Y[81] = X[11], Y[11]")
    found = json.loads(command("duplicates", "--json", "--server", run.address).stdout)
    assert [(d["group"], d["origin"], d["id"], d["conflicting"], d["shared"]) for d in found] == [
        (1, "train", 3, False, False),
        (1, "train", 7, False, False),
        (2, "train", 5, True, False),
        (2, "train", 9, True, False),
        (3, "train", 11, False, True),
        (3, "eval", 1, False, True),
    ]
    run.relabel(9, found[2]["label"])
    assert not any(member.conflicting for member in run.duplicates())


def test_duplicates_where_the_collate_fn_cuts_the_target_from_a_table(serve):
    table = """
rows = torch.cat([X.flatten(1), Y[:, None]], 1)
rows[7] = rows[3]

def collate(batch):
    batch = torch.stack(batch)
    return batch[:, :-1], batch[:, -1]

train_data, eval_data = DataLoader(rows, 16, collate_fn=collate), None
model, loss = nn.Sequential(nn.Linear(36, 1), nn.Flatten(0)), nn.MSELoss()
"""
    assert [member.id for member in serve(table).duplicates()] == [3, 7]


def test_scoring_gives_every_sample_its_loss_and_changes_no_step(serve):
    ends = []
    for scores in (False, True):
        run = serve(MODEL, folder=str(scores))
        run.deny([1])
        run.step(2)
        if scores:
            reply, rows = run.evaluate("train"), run.samples()
            logits = run.read(lambda state: state.task.model[:2](run.module.X[:80]).detach())  # noqa: B023
            expected = F.cross_entropy(logits, run.module.Y[:80], reduction="none")
            assert [row.loss for row in rows] == pytest.approx(expected.tolist(), abs=1e-5)
            assert [row.prediction for row in rows] == logits.argmax(1).tolist()
            assert reply.values["train-loss"] == pytest.approx(float(expected.mean()))
            assert sum(row.encounters for row in rows) == 32 and len(run.suspects(top=79)) == 79
        run.step(5)
        ends.append((run.bits(), run.metrics()["train-loss"]))
        run.close()
    assert ends[0] == ends[1]


def test_a_scripts_training_and_evaluation_samples_are_scored(tmp_path):
    torch.manual_seed(0)
    y = torch.arange(120) % 3
    x = 4 * F.one_hot(y).float() + 0.1 * torch.randn(120, 3)
    y[100] = 2
    model, whole = nn.Linear(3, 3), TensorDataset(x, y)
    optimizer, runs = torch.optim.SGD(model.parameters(), 0.5), []
    train, held_out = (DataLoader(Subset(whole, rows), 30) for rows in (range(90), range(90, 120)))

    def work():
        with wlab.attach(model, optimizer, train, port=0, run_dir=tmp_path, paused=True) as attached:
            runs.append(attached)
            while True:
                for inputs, labels in train:
                    optimizer.zero_grad()
                    F.cross_entropy(model(inputs), labels).backward()
                    optimizer.step()
                with torch.no_grad():
                    for inputs, labels in held_out:
                        F.cross_entropy(model(inputs), labels)

    with Background(work, lambda: runs and runs[0]) as run:
        run.step(7)
        with refused("no_eval_data", "wlab eval"):
            run.suspects(origin="eval")
        run.evaluate()
        run.evaluate("train")
        losses = F.cross_entropy(model(x), y, reduction="none").tolist()
        assert [row.loss for row in (*run.samples(), *run.samples("eval"))] == pytest.approx(losses, abs=1e-5)
        assert [(s.source, s.likely_label) for s in run.suspects(origin="eval", top=1)] == [("100", 1)]


def test_scoring_a_language_model(serve):
    run = serve("""
        X = torch.randint(20, (24, 9))
        train_data, eval_data = TensorDataset(X[:, :-1], X[:, 1:]), None
        model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
        step = lambda model, batch: F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())
    """)
    run.evaluate("train")
    tokens = run.module.X
    losses = F.cross_entropy(run.model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], reduction="none").mean(1)
    assert [row.loss for row in run.samples()] == pytest.approx(losses.tolist(), abs=1e-5)
