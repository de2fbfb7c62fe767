"""Scripts with one optimizer at a time, in unusual shapes, under `wlab run` without flags."""

import subprocess
import sys
from contextlib import suppress

import pytest
from forked_scripts import Witnessed, freeze_and_prune, run_to_end
from harness import wait_for
from styles import ENDLESS, LOADER, SHORT, Style, with_checks, write_script

import wlab

MODEL = """
model = mlp(6, 3, norm=True)
optimizer = Adam(model.parameters(), 0.01)
"""
LOOP = """
for epoch in range(EPOCHS):
    for x, y in loader:
        update(optimizer, F.cross_entropy(model(x), y))
"""
NO_LOADER = """
for step in range(4 * EPOCHS):
    rows = torch.randint(32, (8,))
    update(optimizer, F.cross_entropy(model(X[rows]), Y[rows]))
"""
LAZY = """
model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(3))
optimizer = Adam(model.parameters(), 0.01)
"""
STREAM = """
class Stream(IterableDataset):
    def __iter__(self):
        yield from zip(X, Y)

loader = DataLoader(Stream(), 8)
"""
NO_LENGTH = """
class Shuffled(torch.utils.data.Sampler):
    def __iter__(self):
        yield from torch.randperm(32).tolist()

loader = DataLoader(TensorDataset(X, Y), 8, sampler=Shuffled())
"""
DQN = """
q_network, target_network = mlp(6, 3), mlp(6, 3)
optimizer = Adam(q_network.parameters(), 0.01)
target_network.load_state_dict(q_network.state_dict())
for step in range(8 * EPOCHS):
    action = random.randrange(3) if random.random() < 0.3 else q_network(X[step % 32][None]).argmax(1).item()
    if step > 3 and step % 2 == 0:
        rows = torch.randint(31, (8,))
        with torch.no_grad():
            target = X[rows, 0] + 0.9 * target_network(X[rows + 1]).max(1).values
        update(optimizer, F.mse_loss(target, q_network(X[rows]).gather(1, Y[rows, None]).squeeze()))
    if step % 6 == 0:
        for t, p in zip(target_network.parameters(), q_network.parameters()):
            t.data.copy_(p.data)
"""
PPO = """
class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.actor, self.log_std = mlp(6, 1), mlp(6, 2), nn.Parameter(torch.zeros(1, 2))

    def get_action_and_value(self, x, action=None):
        normal = torch.distributions.Normal(self.actor(x), self.log_std.exp())
        action = normal.sample() if action is None else action
        return action, normal.log_prob(action).sum(1), self.critic(x).view(-1)

agent = Agent()
optimizer = Adam(agent.parameters(), 0.01, eps=1e-5)
for iteration in range(EPOCHS):
    optimizer.param_groups[0]["lr"] = 0.01 / (1 + iteration / 10)
    with torch.no_grad():
        actions, old, values = map(torch.cat, zip(*(agent.get_action_and_value(x) for x in X.split(4))))
    for rows in torch.randperm(32).split(8):
        _, log_prob, value = agent.get_action_and_value(X[rows], actions[rows])
        ratio, advantage = (log_prob - old[rows]).exp(), X[rows, 0] - values[rows]
        loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
        optimizer.zero_grad()
        (loss + 0.5 * (value - X[rows, 0]).pow(2).mean()).backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
"""
REINFORCE = """
class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.affine1, self.dropout, self.affine2 = nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 2)
        self.saved_log_probs, self.rewards = [], []

    def forward(self, x):
        return F.softmax(self.affine2(self.dropout(self.affine1(x)).tanh()), dim=1)

policy = Policy()
optimizer = Adam(policy.parameters(), 0.01)
for episode in range(4 * EPOCHS):
    for t in range(random.randint(3, 30)):
        choice = torch.distributions.Categorical(policy(X[t][None]))
        action = choice.sample()
        policy.saved_log_probs.append(choice.log_prob(action))
        policy.rewards.append(action.item() - 0.3)
    update(optimizer, torch.cat([-p * r for p, r in zip(policy.saved_log_probs, policy.rewards)]).sum())
    del policy.rewards[:], policy.saved_log_probs[:]
"""
SAM = """
class SAM(torch.optim.Optimizer):
    def __init__(self, params, base_optimizer, **settings):
        super().__init__(params, dict(rho=0.05, **settings))
        self.base_optimizer = base_optimizer(self.param_groups, **settings)
        self.param_groups = self.base_optimizer.param_groups

    @torch.no_grad()
    def first_step(self):
        parameters = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        for p in parameters:
            self.state[p]["old_p"] = p.data.clone()
            p.add_(p.grad * 0.05 / (norm + 1e-12))
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            p.data = self.state[p]["old_p"]
        self.base_optimizer.step()
        self.zero_grad()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()

model = mlp(6, 3, norm=True)
optimizer = SAM(model.parameters(), SGD, lr=0.1, momentum=0.9)
for epoch in range(EPOCHS):
    for x, y in loader:
        def closure():
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        closure()
"""
SAM_IN_TWO_CALLS = SAM + "        optimizer.first_step(), closure(), optimizer.second_step()\n"
SAM_WITH_CLOSURE = SAM + "        optimizer.step(closure)\n"
NEW_OPTIMIZER_EACH_EPOCH = """
for epoch in range(EPOCHS):
    optimizer = SGD(model.parameters(), 0.1 / (1 + epoch))
    for x, y in loader:
        update(optimizer, F.cross_entropy(model(x), y))
"""


def next_run(run, steps):
    """A client of the run that follows this one, which has so many steps left."""
    first = run.status().run_id
    run.step(steps)
    with pytest.raises(wlab.WlabError):
        run.step(1)

    def has_begun():
        with suppress(wlab.NoServer), wlab.connect(run.address) as client:
            return client.status().run_id != first

    wait_for(has_begun)
    return wlab.connect(run.address)


def usual(*parts, **options):
    return Style("".join(parts), "optimizer", {"0": "model[0]"}, 2, ("model[1]",), **options)


STYLES = {
    "no_loader": usual(MODEL, NO_LOADER),
    "lazy": usual(LOADER, LAZY, LOOP),
    "lazy_without_loader": usual(LAZY, NO_LOADER),
    "iterable_dataset": usual(STREAM, MODEL, LOOP),
    "sampler_without_length": usual(NO_LENGTH, MODEL, LOOP),
    "dqn": Style(DQN, "optimizer", {"0": "q_network[0]"}, 2),
    "ppo": Style(PPO, "optimizer", {"actor.0": "agent.actor[0]", "critic.0": "agent.critic[0]"}, 4),
    "reinforce": Style(REINFORCE, "optimizer", {"affine1": "policy.affine1"}, 2),
    "sam_in_two_calls": usual(LOADER, SAM_IN_TWO_CALLS, combine=lambda values: values[0]),
    "sam_with_closure": usual(LOADER, SAM_WITH_CLOSURE, combine=lambda values: values[0]),
    "new_optimizer_each_epoch": usual(LOADER, MODEL, NEW_OPTIMIZER_EACH_EPOCH),
}


@pytest.mark.parametrize(("name", "check"), with_checks(STYLES))
def test_a_style(name, check, tmp_path):
    check(STYLES[name], tmp_path)


def test_a_freeze_holds_under_an_optimizer_of_another_kind(tmp_path):
    later = "optimizer = SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)\n"
    path = write_script(tmp_path, LOADER, MODEL, LOOP.replace("EPOCHS", "1"), later, LOOP)
    with Witnessed(path, ENDLESS, ["--paused"]) as process:
        run = process.connect()
        run.step(1)
        freeze_and_prune(process, run, "0", "model[0]", steps=4)
        assert [(group.optimizer, group.lr) for group in run.optimizers()] == [("SGD", 0.1)]
        curve = process.stop().curves()["train-loss"]
    assert curve == pytest.approx(dict(enumerate(process.events("backward"), 1)))


def test_a_run_goes_on_from_adam_to_lbfgs(tmp_path):
    later = """
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(X), Y)
            loss.backward()
            return loss
        for step in range(3):
            optimizer.step(closure)
    """
    path = write_script(tmp_path, MODEL, NO_LOADER, later)
    plain, watched = (run_to_end(path, SHORT, flags) for flags in (None, []))
    assert watched.events() == plain.events()
    losses = [values[0] for _, values in plain.updates()]
    assert watched.curves()["train-loss"] == pytest.approx(dict(enumerate(losses, 1)))


def test_a_new_head_in_the_same_optimizer_starts_a_run_that_can_be_edited(tmp_path):
    new_head = "model[3] = nn.Linear(8, 5)\noptimizer.add_param_group({'params': model[3].parameters()})\n"
    path = write_script(tmp_path, LOADER, MODEL, LOOP.replace("EPOCHS", "1"), new_head, LOOP)
    with Witnessed(path, ENDLESS, ["--paused"]) as process, next_run(process.connect(), 4) as run:
        assert [layer.neurons for layer in run.layers()] == [8, 5]
        freeze_and_prune(process, run, "0", "model[0]")


def test_a_check_of_shapes_ahead_of_the_loader_does_not_hinder_a_resume(tmp_path):
    path = write_script(tmp_path, MODEL, "model(X)\nwith torch.no_grad():\n    model(X)\n", LOADER, LOOP)
    run_to_end(path, SHORT, [])
    assert list(run_to_end(path, SHORT, ["--resume"]).curves()["train-loss"]) == list(range(1, 25))


def test_the_first_rollout_after_a_resume_has_the_saved_weights(tmp_path):
    path = write_script(
        tmp_path, PPO.replace("    for rows in", "    first = values if iteration == 0 else first\n    for rows in")
    )
    run_to_end(path, SHORT, [])
    with Witnessed(path, ENDLESS, ["--paused", "--resume"]) as process:
        run = process.connect()
        wanted = process.peek("agent.critic(X).view(-1)")
        run.step(1)
        assert process.peek("first") == pytest.approx(wanted, abs=1e-6)


FOLDS = """
for fold in range(3):
    loader = DataLoader(torch.utils.data.Subset(TensorDataset(X, Y), [i for i in range(32) if i % 4 != fold]), 8)
    model = mlp(6, 3)
    optimizer = Adam(model.parameters(), 0.01)
    for epoch in range(2):
        for x, y in loader:
            update(optimizer, F.cross_entropy(model(x), y))
"""
FOLDS_IN_A_FUNCTION = """
def fit(model, rows):
    optimizer = Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for epoch in range(2):
        for x, y in DataLoader(TensorDataset(X[rows], Y[rows]), 8):
            update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step()
    return model

models = [fit(mlp(6, 3), torch.arange(32) % 4 != fold) for fold in range(3)]
"""
FOLDS_WITH_RESET_WEIGHTS = FOLDS.replace("    model = mlp(6, 3)\n", "    model = copy.deepcopy(start)\n").replace(
    "for fold", "start = mlp(6, 3)\nfor fold"
)
FOLDS_WITHOUT_LOADER = """
for fold in range(3):
    model = mlp(6, 3)
    optimizer = Adam(model.parameters(), 0.01)
    for step in range(6):
        update(optimizer, F.cross_entropy(model(X[fold:]), Y[fold:]))
"""
NEW_HEADS = """
model = mlp(6, 3)
for task in range(3):
    model[3] = nn.Linear(8, 3 + task)
    optimizer = Adam(model.parameters(), 0.01)
    for epoch in range(2):
        for x, y in DataLoader(TensorDataset(X[:24], Y[:24]), 8):
            update(optimizer, F.cross_entropy(model(x), y))
"""
THREE_MODELS = {
    "folds": FOLDS,
    "folds_in_a_function": FOLDS_IN_A_FUNCTION,
    "folds_from_one_start": FOLDS_WITH_RESET_WEIGHTS,
    "folds_without_loader": FOLDS_WITHOUT_LOADER,
    "new_heads": NEW_HEADS,
}


@pytest.mark.parametrize("name", THREE_MODELS)
def test_each_model_has_a_run_of_its_own(name, tmp_path):
    path = write_script(tmp_path, THREE_MODELS[name])
    plain, watched = (run_to_end(path, SHORT, flags) for flags in (None, []))
    assert watched.events() == plain.events()
    losses = plain.events("backward")
    curves = [watched.curves(folder)["train-loss"] for folder in (tmp_path / "wlab-runs").iterdir()]
    assert len(curves) == 3
    for start in (0, 6, 12):
        assert pytest.approx(dict(enumerate(losses[start : start + 6], 1))) in curves


@pytest.mark.parametrize("name", ["folds", "folds_without_loader", "new_heads"])
def test_the_next_run_is_at_the_same_address_and_paused_if_the_last_was(name, tmp_path):
    with Witnessed(write_script(tmp_path, THREE_MODELS[name]), SHORT, ["--paused"]) as process:
        run = process.connect()
        run.freeze(0, [1])
        with next_run(run, 6) as second:
            assert (second.status().state, second.status().step, second.layers()[0].frozen) == ("paused", 0, 0)
            freeze_and_prune(process, second, "0", "model[0]", steps=1)
            second.stop()
        process.finish()


def test_a_script_without_a_loader_trains_to_its_end_under_torchrun(tmp_path):
    source = """
        class LM(nn.Module):
            def __init__(self):
                super().__init__()
                self.tokens, self.qkv, self.head = nn.Embedding(32, 16), nn.Linear(16, 48), nn.Linear(16, 32, False)
                self.head.weight = self.tokens.weight

            def forward(self, x, y):
                h = self.tokens(x)
                logits = self.head(h + F.scaled_dot_product_attention(*self.qkv(h).chunk(3, -1), is_causal=True))
                return logits, F.cross_entropy(logits.flatten(0, 1), y.flatten())

        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(LM())
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(6):
            for rows in torch.randint(32, (2, 4, 9)):
                (model(rows[:, :-1], rows[:, 1:])[1] / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
            print("stepped", flush=True)
        torch.distributed.destroy_process_group()
    """
    line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    line += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "--", "wlab", "run", "--port", "0"]
    done = subprocess.run([*line, write_script(tmp_path, source), "1"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("stepped")) == (0, 12), done.stderr
