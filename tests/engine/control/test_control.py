"""Pausing, settings, denials and faults."""

import multiprocessing
import os
import signal
import threading

import pytest
from harness import CNN, MLP, NOISY, SPY, refused, wait_for

WORKERS = "train_data = DataLoader(train_data, 8, shuffle=True, num_workers=2, prefetch_factor=4)"
GATE = """
import threading
inside, gate = threading.Event(), threading.Event()
def hold(module, args):
    if len(args[0]) > 3:
        inside.set()
        gate.wait(60)
model.register_forward_pre_hook(hold)
"""


def test_a_pause_in_a_slow_step_is_not_lost(serve):
    run = serve(MLP, GATE, paused=False)
    run.module.inside.wait(60)
    assert run.status().step == 0  # answered in the middle of the step
    pausing = threading.Thread(target=run.pause)
    pausing.start()
    wait_for(run.run._command_queue._queue.qsize)
    run.module.gate.set()
    pausing.join()
    run.set(batch_size=4)
    run.layers()
    assert (run.status().state, run.status().step) == ("paused", 1)


def test_an_edit_in_the_middle_of_an_evaluation_starts_it_again(serve):
    run = serve(MLP, GATE)
    results = []
    evaluating = threading.Thread(target=lambda: results.append(run.evaluate()))
    evaluating.start()
    run.module.inside.wait(60)
    assert run.status().state == "evaluating"
    editing = threading.Thread(target=run.prune, args=(0, [1, 2]))
    editing.start()
    wait_for(run.run._command_queue._queue.qsize)
    run.module.gate.set()
    editing.join()
    evaluating.join()
    assert results[0].values == run.evaluate().values


def test_the_step_limit(serve):
    run = serve(MLP, paused=False, steps=7, eval_every=5)
    assert (run.until("paused").step, list(run.metrics()["eval-loss"])) == (7, [5, 7])
    with refused("at_step_limit", "steps-left"):
        run.resume()
    run.set(steps_left=3)
    run.resume()
    assert run.until("paused").step == 10


def test_a_set_learning_rate_is_the_one_in_use_and_lasts(serve):
    run = serve(
        MLP,
        """
        groups = [{"params": model[1].parameters()}, {"params": model[3:].parameters(), "lr": 0.05}]
        optimizer = torch.optim.SGD(groups, 0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        used = []
        optimizer.register_step_pre_hook(lambda o, *_: used.append([group["lr"] for group in o.param_groups]))
        """,
    )
    run.step(3)
    run.set(lr=0)
    run.step(1)
    reply = run.set(lr=0.001)
    assert reply.values == {"lr": 0.001, "lr_scale": pytest.approx(0.001 / (0.1 * 0.9**4))}
    run.step(10)
    assert run.module.used[3:5] == [[0, 0], [0.001, 0.0005]]
    shown = run.status().lr
    run.step(1)
    assert run.module.used[-1][0] == shown == pytest.approx(0.001 * 0.9**10)
    assert run.set(lr_scale=1).values["lr"] == pytest.approx(0.1 * 0.9**15)


def test_a_learning_rate_set_during_warm_up_warns(serve):
    warm_up = "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, n / 10))"
    run = serve(MLP, "optimizer = torch.optim.SGD(model.parameters(), 0.1)", warm_up)
    with refused("zero_learning_rate", "--hold"):
        run.set(lr=0.01)
    run.step(2)
    assert "0.05" in run.set(lr=0.01).notes[0]
    run.step(12)
    assert run.set(lr=0.02).notes == []


def test_an_epoch_scheduler_steps_once_an_epoch_whatever_is_denied(serve):
    run = serve(
        MLP,
        NOISY,
        "train_data = DataLoader(train_data, 16)\nscheduler_interval = 'epoch'",
        "scheduler = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD(model.parameters(), 1 / 64), 0.5)",
    )
    run.step(9)
    assert run.status().lr == 1 / 128
    run.deny("64-79")  # the rest of this epoch
    run.step(1)
    assert (run.status().epoch, run.status().lr) == (2, 1 / 256)


def test_a_prefetched_sample_is_not_trained_on_after_its_denial(serve):
    run = serve(MLP, NOISY, WORKERS, SPY)
    run.step(1)
    run.deny(range(0, 80, 2))
    run.deny([1])
    run.step(14)
    assert {i for batch in run.seen_ids()[1:] for i in batch} == set(range(3, 80, 2))
    with refused("no_batches"):
        run.deny(where="not denied")
    run.allow([4])
    run.step(11)
    assert 4 in {i for batch in run.seen_ids()[-11:] for i in batch}


def test_forked_workers_finish_beside_a_stream(serve):
    run = serve(MLP, NOISY, WORKERS, "eval_data = DataLoader(eval_data, 8, num_workers=1)", eval_every=10)
    events = []
    streaming = threading.Thread(target=lambda: events.extend(run.events(follow=True)))
    streaming.start()
    run.step(200)
    assert (run.status().epoch, len(multiprocessing.active_children())) == (20, 3)
    run.close()
    streaming.join()
    assert [event.kind for event in events].count("eval") == 20
    assert multiprocessing.active_children() == []


def test_a_dead_worker_is_a_fault_that_resuming_clears(serve):
    run = serve(MLP, NOISY, WORKERS)
    run.step(1)
    os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
    with refused("fault"):
        run.step(50)
    assert run.step(50).changed


def test_a_lone_last_sample_joins_the_batch_before_where_batch_norm_needs_it(serve):
    run = serve(MLP, "model.insert(2, nn.BatchNorm1d(10))", NOISY, SPY)
    run.deny("0-14")
    run.step(4)
    assert [len(batch) for batch in run.seen_ids()] == [16, 16, 16, 17]


def test_a_fault_caused_by_a_setting_clears_with_it(serve):
    run = serve(MLP, "model.insert(2, nn.BatchNorm1d(10))", paused=False)
    run.set(batch_size=1)
    stuck = run.until("fault")
    assert "ValueError" in stuck.fault.message  # from BatchNorm
    run.set(batch_size=12)
    wait_for(lambda: run.status().step > stuck.step)


def test_a_nan_in_one_sample(serve):
    clean = serve(CNN, "train_data = DataLoader(train_data, 16)")
    clean.step(2)
    before = clean.bits()
    clean.deny([37])
    clean.step(5)
    after = clean.bits()

    run = serve(CNN, "X[37, 0, 2, 2] = float('nan')\ntrain_data = DataLoader(train_data, 16)", folder="b")
    with refused("fault", r"\b2\b.*\b5\b"):
        run.step(5)
    fault = run.status().fault
    assert (fault.step, fault.module, fault.samples) == (3, "0", [37])  # though BatchNorm spreads it to all
    assert run.bits() == before
    run.resume()
    assert run.until("fault").step == 2
    run.deny([37])
    run.step(5)
    assert run.bits() == after


def test_a_non_finite_gradient_under_a_finite_loss(serve):
    run = serve("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.out = nn.Linear(36, 8, bias=False), nn.Linear(8, 3)

            def forward(self, x):
                return self.out(self.first(x.flatten(1)).square().sqrt())

        X[21] = 0
        train_data = DataLoader(train_data, 16)
    """, paused=False, steps=4)  # fmt: skip
    fault = run.until("fault").fault
    assert (fault.step, fault.module, fault.samples) == (2, "first", [21])
    assert "Backward0" in fault.message  # the name of an autograd op
    assert run.resume(skip=True).samples == list(range(16, 32))
    assert run.until("paused").step == 4


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_the_dataset_shows_its_sample_and_the_users_frames(serve, workers):
    broken = f"""
        class Broken(Noisy):
            def __getitem__(self, i):
                return super().__getitem__(i) if i != 20 else 1 / 0

        train_data = DataLoader(Broken(), 16, num_workers={workers})
    """
    run = serve(MLP, NOISY, broken, paused=False, steps=9)
    fault = run.until("fault").fault
    assert (fault.samples, "ZeroDivisionError" in fault.message) == ([20], True)
    assert "1 / 0" in fault.frames
    assert "wlab/engine" not in fault.frames
    assert [record.id for record in run.samples() if record.label is None] == [20]
    run.deny([20])
    run.resume()
    assert run.until("paused").step == 9


def test_an_update_that_fails_halfway_is_taken_back(serve):
    run = serve(CNN)
    run.step(6)
    run.freeze(0, [1])
    run.step(3)
    before = run.bits()

    def fail(optimizer, *_):
        if run.state.step == 9:
            raise RuntimeError("after the weights have moved")

    hook = run.optimizer.register_step_post_hook(fail)
    run.resume()
    assert "have moved" in run.until("fault").fault.message
    assert (run.status().step, run.bits()) == (9, before)
    hook.remove()
    assert run.step(2).step == 11
    assert list(run.metrics()["train-loss"]) == list(range(1, 12))


def test_a_scheduler_that_runs_out_pauses_once(serve):
    schedule = (
        "scheduler = torch.optim.lr_scheduler.OneCycleLR(torch.optim.SGD(model.parameters()), 0.1, total_steps=5)"
    )
    run = serve(MLP, schedule, paused=False, steps=12)
    assert "ValueError" in run.until("fault").fault.message
    run.resume()
    assert run.until("paused").step == 12


def test_a_failing_evaluation_can_be_skipped(serve):
    run = serve(MLP, "metrics = {'bad': lambda output, target: 1 / (len(target) - 20)}", paused=False, eval_every=3)
    status = run.until("fault")
    assert (status.step, list(run.metrics()["train-loss"])) == (3, [1, 2, 3])
    assert "ZeroDivisionError" in status.fault.message
    run.resume(skip=True)
    wait_for(lambda: run.status().fault and run.status().step == 6)
    run.set(eval_every=0)
    wait_for(lambda: run.status().step > 9)


def test_a_checkpoint_that_a_signal_asks_for_within_a_step_or_a_trial_is_saved(serve):
    run = serve(MLP)
    run.step(2)
    with run.model.register_forward_hook(lambda *_: run.run.request_checkpoint()):
        run.step(1)
    run.step(1)
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [0, 3]
    with run.model.register_forward_hook(lambda *_: run.run.request_checkpoint()):
        run.try_edit(lambda run: run.freeze(0, [1]), 2)
    run.step(1)
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [0, 3, 4]
