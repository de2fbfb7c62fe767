"""Other people's training scripts, unchanged, on small generated data. Most need `make test-zoo`."""

from contextlib import ExitStack

import numpy as np
import pytest
from forked_scripts import Witnessed, freeze_and_prune, on_two_ranks, run_to_end
from harness import refused, wait_for
from public_scripts import PUBLIC, SAMPLES, SCRIPTS, WORDS

from wlab.text import code_of

pytestmark = pytest.mark.skipif(not PUBLIC.is_dir(), reason=f"the public scripts are not in {PUBLIC}")
STRICT = ["--strict"]
DENIED = {1, 6, 7, 18}


def copied(script, folder):
    if script.missing:
        pytest.skip(f"it needs {script.missing[0]}, from the second environment: make test-zoo")
    return script.copy(folder)


def backpropagated(process, optimizer, combine=sum):
    losses = [combine(values) for name, values in process.updates() if name == optimizer]
    assert len(losses) > 1
    return pytest.approx(dict(enumerate(losses, 1)), rel=1e-5)


@pytest.mark.parametrize("name", SCRIPTS)
def test_left_alone_it_ends_with_the_same_bits_and_wlab_has_its_losses(name, tmp_path):
    script = SCRIPTS[name]
    path = copied(script, tmp_path)
    plain, watched = (run_to_end(path, script.short, flags, **script.environment) for flags in (None, STRICT))
    assert watched.events() == plain.events()
    curves = watched.curves()
    is_lbfgs = name == "time_sequence_prediction"  # which evaluates the loss many times in a step
    assert curves["train-loss"] == backpropagated(plain, script.optimizer, (lambda v: v[0]) if is_lbfgs else sum)
    if name == "dcgan":
        assert curves["train-loss-optimizerG"] == backpropagated(plain, "optimizerG")


@pytest.mark.parametrize("name", [name for name, script in SCRIPTS.items() if script.layers])
def test_it_survives_a_freeze_and_a_prune_and_obeys_a_denial(name, tmp_path):
    script = SCRIPTS[name]
    with Witnessed(copied(script, tmp_path), script.endless, [*STRICT, "--paused"]) as process:
        run = process.connect()
        run.step(1)
        if script.has_dataset:
            run.deny(sorted(DENIED))
        start = len(process.trained_on())
        for layer, module in script.layers.items():
            freeze_and_prune(process, run, layer, module)
        if script.has_dataset:
            run.step(2)
            assert {i for batch in process.trained_on()[start:] for i in batch} == set(range(SAMPLES)) - DENIED
        process.stop()


def test_nanogpt_shrinks_and_its_own_checkpoint_loads_into_a_fresh_model(tmp_path):
    script = SCRIPTS["nanoGPT"]
    with Witnessed(copied(script, tmp_path), script.endless, [*STRICT, "--paused"]) as process:
        run = process.connect()
        run.step(2)
        reply = run.shrink(flops=0.3, steps=4)
        assert reply.values["flops"] <= 0.3 * reply.values["flops_before"]
        assert "needs_load_into" in map(code_of, reply.notes)
        fresh = "__import__('wlab').load_into(GPT(GPTConfig(**model_args)), 'out/ckpt.pt')"
        sizes = "[list(p.shape) for p in {}.parameters()]"
        assert process.peek(sizes.format(fresh)) == process.peek(sizes.format("raw_model"))
        assert process.peek(f"{fresh}(X, Y)[1].item()") < 5
        process.stop()


def test_a_size_that_is_written_into_the_script_refuses_a_prune_and_not_a_freeze(tmp_path):
    script = SCRIPTS["time_sequence_prediction"]
    with Witnessed(copied(script, tmp_path), script.endless, [*STRICT, "--paused"], **script.environment) as process:
        run = process.connect()
        run.step(1)
        run.freeze("lstm2", [2])
        with refused("cannot_reshape"):
            run.prune("lstm2", [0])
        before = process.peek("seq.lstm2.weight_ih")
        run.step(1)
        after = process.peek("seq.lstm2.weight_ih")
        assert after[2::51] == before[2::51] and after[3] != before[3] and len(after) == len(before)
        process.stop()


def test_without_an_optimizer_the_word_model_is_told_what_is_missing_and_trains_on(tmp_path):
    path = copied(SCRIPTS["word_language_model"], tmp_path)
    arguments = [*WORDS.split(), "--epochs=1", "--log-interval=1", "--lr=1"]
    plain, watched = (run_to_end(path, arguments, flags, WLAB_STRICT="0") for flags in (None, []))
    assert watched.events() == plain.events()
    assert watched.err.count("without a torch optimizer") == 1
    with Witnessed(path, arguments, STRICT) as strict:
        assert len(strict.finish(1).events("backward")) <= 3


def test_nanogpt_resumes_with_its_edits(tmp_path):
    script = SCRIPTS["nanoGPT"]
    path, ((layer, module),) = copied(script, tmp_path), script.layers.items()
    state = "[t.tolist() for p in model.parameters() for t in (p, *dict(sorted(optimizer.state[p].items())).values())]"
    with Witnessed(path, script.endless, [*STRICT, "--paused"]) as process:
        freeze_and_prune(process, process.connect(), layer, module)
        saved, frozen = process.peek(state), process.peek(f"{module}.weight[1]")
        process.stop()
    with Witnessed(path, script.endless, [*STRICT, "--paused", "--resume"]) as process:
        run = process.connect()
        assert run.status().step == 6 and process.peek(state) == saved
        run.step(2)
        assert process.peek(f"{module}.weight[1]") == frozen and process.peek(state) != saved
        process.stop()
    last = run_to_end(path, script.short, [*STRICT, "--resume"])
    curve = last.curves()["train-loss"]
    assert list(curve) == list(range(1, 17))
    assert {step - 8: loss for step, loss in curve.items() if step > 8} == backpropagated(last, "optimizer")


def test_nanogpt_on_two_ranks(tmp_path):
    script = SCRIPTS["nanoGPT"]
    path, ((layer, module),) = copied(script, tmp_path), script.layers.items()
    source = path.read_text()
    for cuda_only in (
        "device = f'cuda:{ddp_local_rank}'",
        "torch.cuda.set_device(device)",
        ", device_ids=[ddp_local_rank]",
    ):
        assert cuda_only in source
        source = source.replace(cuda_only, "")
    path.write_text(source)
    with ExitStack() as stack:
        plain = [rank.finish() for rank in on_two_ranks(stack, path, [*script.short, "--backend=gloo"])]
        watched = [rank.finish() for rank in on_two_ranks(stack, path, [*script.short, "--backend=gloo"], STRICT)]
        assert [rank.events() for rank in watched] == [rank.events() for rank in plain]
        losses = np.mean([[sum(values) for _, values in rank.updates()] for rank in plain], axis=0)
        assert watched[0].curves()["train-loss"] == pytest.approx(dict(enumerate(losses, 1)), rel=1e-5)

        first, second = on_two_ranks(stack, path, [*script.endless, "--backend=gloo"], [*STRICT, "--paused"])
        freeze_and_prune(first, first.connect(), layer, module)
        # Rank 0 answers when its own step is over, and the other rank may still be in its update.
        assert wait_for(lambda: first.peek(f"{module}.weight") == second.peek(f"{module}.weight"), 10)
        first.stop()
        second.finish()


@pytest.mark.parametrize(("name", "length"), [("nanoGPT", "--max_iters=40"), ("mnist", "--epochs=10")])
def test_undo_try_and_eval_and_then_a_normal_end(name, length, tmp_path):
    script = SCRIPTS[name]
    ((layer, _),) = script.layers.items()
    state = (
        "[hash(t.detach().numpy().tobytes()) for p in model.parameters() for t in (p, *optimizer.state[p].values())]"
    )
    with Witnessed(copied(script, tmp_path), [*script.arguments.split(), length], [*STRICT, "--paused"]) as process:
        run = process.connect()
        run.step(5)
        before, figures = sorted(process.peek(state)), run.evaluate().values
        run.prune(layer, [0, 1])
        assert run.evaluate().values != figures
        run.step(3)
        run.undo()
        assert sorted(process.peek(state)) == before and run.evaluate().values == figures
        trial = run.try_edit(lambda run: run.set(lr_scale=1), 6)
        losses = [values for _, values in process.updates()]
        assert losses[8:14] == losses[14:20] and trial.script_steps == 12 and trial.same_inputs
        assert trial.baseline.metrics == trial.edited.metrics and "eval-loss" in trial.edited.metrics
        assert sorted(process.peek(state)) == before
        run.resume()
        assert len(process.finish().updates()) >= 40
