"""The optimizer of a live run: changing it, and every other edit under each one."""

import json
from pathlib import Path

import pytest
import torch
from harness import CNN, MLP, OnlyExperimentService, bits, command, refused
from sampling import one_in

import wlab
from wlab.optim.rule_settings import RULES
from wlab.text import code_of

LEARNING = [rule for rule in RULES if rule not in ("frequency_estimator", "assign", "user_defined_program")]
EXAMPLES = Path(wlab.__file__).parent / "examples"
SPARSE = """
X = torch.randint(30, (100, 3))
train_data, eval_data = TensorDataset(X[:80], Y[:80]), TensorDataset(X[80:], Y[80:])
model = nn.Sequential(nn.Embedding(60, 4, sparse=True), nn.Flatten(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 3))
"""
SCHEDULED = """
optimizer = torch.optim.AdamW([{"params": model[1].parameters()}, {"params": model[2:].parameters(), "lr": 0.02}], 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
"""


def chosen(rule):
    spec = f"{rule} lr=0.02 weight_decay=0.001"
    if "proximal" in rule or rule in ("ftrl", "online_yogi"):
        spec += " l1=0.001 l2=0.01"
    return spec


def now(run):
    return run.read(lambda state: bits(run.model, state.network.optimizer))


def rows(run, module, neurons):
    def read(state):
        tensors = [t for p in module.parameters() for t in (p, *state.network.optimizer.state.get(p, {}).values())]
        return [t[neurons].tolist() for t in tensors if isinstance(t, torch.Tensor) and t.ndim]

    return run.read(read)


@pytest.mark.parametrize("rule", one_in(2, LEARNING))
def test_freezing_rates_surgery_undo_and_resuming(serve, rule):
    run = serve(CNN, optimizer=chosen(rule))
    linear, x = run.model[8], run.module.X[:9]
    run.step(3)
    assert [group.optimizer for group in run.optimizers()] == [rule]

    run.freeze(2, [1, 5])
    held, others = rows(run, linear, [1, 5]), rows(run, linear, [0, 2])
    run.step(4)
    assert rows(run, linear, [1, 5]) == held and rows(run, linear, [0, 2]) != others

    before, start = now(run), linear.weight.detach().clone()
    run.set(eval_every=0, name="other")
    run.lr(2, [3], factor=0.25)
    run.step(1)
    slowed = linear.weight.detach() - start
    run.undo()
    assert now(run) == before
    run.step(1)
    full = linear.weight.detach() - start
    torch.testing.assert_close(slowed[3], full[3] / 4, atol=1e-7, rtol=0)
    assert slowed[4].equal(full[4])

    kept = rows(run, run.model[11], slice(None))[-1]
    run.prune(2, [0, 2])
    outputs = run.read(lambda _: (run.model.eval()(x), run.model.train())[0])
    run.grow(2, 3)
    run.sort(0, "weight_norm")
    torch.testing.assert_close(run.read(lambda _: (run.model.eval()(x), run.model.train())[0]), outputs)
    assert rows(run, run.model[11], slice(None))[-1] == kept
    run.step(3)
    assert rows(run, linear, [0, 3])[0] == held[0] and run.model[11].weight[:, -3:].any()
    run.reinit(1, [2])
    run.step(2)
    end = now(run)
    assert all(p.isfinite().all() for p in run.model.parameters())
    run.close(save=False)
    run = serve(optimizer=chosen(rule))
    run.until("paused")
    run.step(2)
    assert now(run) == end


@pytest.mark.parametrize("rule", LEARNING)
def test_a_sparse_embedding_under_each(serve, rule):
    run = serve(SPARSE, optimizer=chosen(rule))
    table = run.model[0].weight
    first = table.detach().clone()
    run.step(3)
    run.prune(0, [1])
    run.freeze(0, [0])
    held = table.detach().clone()
    run.step(3)
    assert table[30:].equal(first[30:, [0, 2, 3]]) and table[:, 0].equal(held[:, 0]) and not table.equal(held)


@pytest.mark.parametrize("own", [False, True])
def test_ftrl_undoes_no_edit(serve, own):
    ftrl = "import wlab.optim\noptimizer = wlab.optim.Ftrl(model.parameters(), 1e-3, l1=1e-4)"
    run = serve(MLP, ftrl if own else "")
    weight = run.model[1].weight
    if not own:
        first = weight.detach().clone()
        run.set_optimizer("ftrl", {"l1": 1e-4})
        run.step(1)
        assert (weight - first).abs().max() < 0.01
    run.step(2)
    reply = run.override(0, [0], weights=[0.5] * 36)
    assert any("keep_weights" in note for note in reply.notes) == own
    run.zero(0, [1])
    run.reinit(0, [2])
    run.grow(0, 1)
    run.set(lr=1e-4)
    edited = weight.detach().clone()
    run.step(3)
    assert (weight - edited).abs().max() < 1e-3 < edited[[0, 2, -1]].abs().mean(1).min()


def test_a_part_changes_and_the_rest_goes_on_as_it_was(serve):
    run = serve(MLP, SCHEDULED)
    run.step(3)
    before, rest = now(run), rows(run, run.model[3], slice(None))
    assert run.set_optimizer("ftrl", match="1", dry_run=True).changed and now(run) == before
    reply = run.set_optimizer("ftrl", {"lr": 0.1}, match=r"1\.w")
    assert "1.weight" in reply.message and code_of(reply.notes[0]) == "optimizer_state_reset"
    assert rows(run, run.model[3], slice(None)) == rest
    assert not run.set_optimizer("ftrl", {"lr": 0.1}, match=r"1\.w").changed
    run.step(1)
    assert [(g.optimizer, g.lr, len(g.parameters)) for g in run.optimizers()] == [
        ("AdamW", 0.0025, 1),
        ("AdamW", 0.005, 4),
        ("ftrl", 0.1, 1),
    ]
    assert code_of(run.set_optimizer("adam", match="3|5").notes[0]) == "optimizer_state_kept"
    assert code_of(run.set_optimizer("ftrl", {"l1": 0.01}, match=r"1\.w").notes[0]) == "optimizer_state_kept"
    mixed = run.checkpoint().checkpoint
    run.step(2)
    later = now(run)
    assert "StepLR" in run.set_optimizer("sgd").notes[-1]
    run.step(4)
    assert run.status().lr == 0.01
    run.set_optimizer("file")
    run.step(1)
    assert [g.optimizer for g in run.optimizers()] == ["AdamW", "AdamW"]
    run.restore(mixed)
    run.step(2)
    assert now(run) == later
    for _ in range(6):  # the restore, and back to before FTRL
        run.undo()
    assert now(run) == before
    run.set_optimizer("momentum", match="5")
    run.step(2)
    run.close()
    assert wlab.replay(run.run_dir).same


@pytest.mark.parametrize("own", ["Adagrad", "Rprop", "ASGD"])
def test_back_to_the_files_own(serve, own):
    run = serve(MLP, f"optimizer = torch.optim.{own}(model.named_parameters())")
    for name in ("adam", "file"):
        run.set_optimizer(name, match="3")
        run.prune(1, [0])
        first = run.model[3].weight.detach().clone()
        run.step(2)
        assert not run.model[3].weight.equal(first)


def test_dynamic_rates_are_steered_by_their_tags(serve, tmp_path):
    run = serve(MLP)
    (path := tmp_path / "o").write_text(
        "adagrad {} learning_rate { dynamic { tag: 1 } } low_dimensional_packing_status: ENABLED"
    )
    note = run.set_optimizer(path, {"lr": 0.2}, match="1").notes[0]
    assert code_of(note) == "no_effect" and "low_dimensional_packing_status" in note
    run.set_optimizer("sgd", {"tag": 1}, match="3")
    assert [g.lr for g in run.optimizers()] == [0.001, 0.2, 0.2]
    assert command("set", "lr.1=0", "--server", run.address).returncode == 0
    first = [p.detach().clone() for p in run.model.parameters()]
    run.step(1)
    assert [p.equal(old) for p, old in zip(run.model.parameters(), first)] == [True] * 4 + [False] * 2
    run.undo()
    assert [g.lr for g in run.optimizers()] == [0.001, 0.2, 0.2]
    with refused("no_such_tag"):
        run.set(tags={0: 0.1})


def test_quantization_is_seen_by_the_forward_pass_and_not_stored(serve):
    run = serve(
        MLP, "used = []\nmodel[1].register_forward_hook(lambda m, *_: used.append(m.weight.detach().unique().tolist()))"
    )
    run.set_optimizer("sgd", {"simulated_quantization": (-0.1, 0.1, 2)}, match="1.weight")
    first = run.model[1].weight.detach().clone()
    for act in (run.step, run.evaluate):
        act()
        assert run.module.used[-1] == pytest.approx([-0.1, 0.1])
    assert 0 < (run.model[1].weight - first).abs().max() < 0.01


def test_refusals_change_nothing(serve):
    run = serve(MLP)
    run.step(1)
    before = now(run)
    for arguments, code, mention in (
        ({"optimizer": "adam", "match": "weight"}, "no_match", r"\.\*weight.*1.weight"),
        ({"optimizer": "adam", "match": ""}, "invalid_value", ""),
        ({"optimizer": "frequency_estimator"}, "invalid_optimizer", "--match"),
        ({"optimizer": "mdl_adagrad_light"}, "invalid_optimizer", "mdl_adagrad_light"),
        ({"optimizer": "ftrl", "settings": {"l1": "nan"}}, "invalid_optimizer", "nan"),
    ):
        with refused(code, mention):
            run.set_optimizer(**arguments)
    assert now(run) == before and not run.history().edits
    with OnlyExperimentService(run.address) as old, wlab.connect(old.address) as client:
        for call in (client.optimizers, lambda: client.set_optimizer("sgd"), lambda: client.set(tags={0: 1})):
            with refused("unsupported_by_server"):
                call()


def test_a_changed_flag_is_an_edit(serve):
    serve(MLP, optimizer="sgd").step(2)
    run = serve(optimizer="momentum", lr=0.5)
    run.step(1)
    assert [edit.kind for edit in run.history().edits] == ["optimizer", "settings"]
    assert [(g.optimizer, g.lr) for g in serve().optimizers()] == [("momentum", 0.5)]


def test_the_sparse_example_from_the_command_line(serve):
    run = serve((EXAMPLES / "clicks.py").read_text(), "batch_size = 64")
    server = ("--server", run.address)
    tried = command("try", "--steps", 2, "--json", *server, "--", "optimizer", "set", "adagrad")
    assert json.loads(tried.stdout)["edit"]["changed"] and len(run.optimizers()) == 1
    assert command("optimizer", "set", "ftrl", "lr=0.5", "l1=0.1", "--match", "embedding", *server).returncode == 0
    shown = json.loads(command("optimizer", "show", "--json", *server).stdout)
    assert [(g["optimizer"], g["parameters"][0]) for g in shown] == [
        ("adam", "hidden.weight"),
        ("ftrl", "embedding.weight"),
    ]
    run.step(300)
    empty = (run.model.embedding.weight == 0).all(1)
    assert (
        run.evaluate().values["eval-acc"] > 80 and empty[100:].float().mean() > 0.5 > 0.2 > empty[:100].float().mean()
    )
