"""Scripts with several networks or optimizers, under `wlab run` without flags."""

import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from forked_scripts import Witnessed, freeze_and_prune, on_two_ranks, run_to_end
from harness import ROOT, Process, refused, wait_for
from styles import ENDLESS, LOADER, SHORT, Style, with_checks, write_script

GAN = """
D, G = mlp(6, 1, norm=True), mlp(4, 6, norm=True)
opt_d, opt_g = Adam(D.parameters(), 0.01), Adam(G.parameters(), 0.01)
"""
DCGAN = """
for epoch in range(EPOCHS):
    for real, _ in loader:
        D.zero_grad()
        bce(D(real), 1).backward()
        fake = G(torch.randn(8, 4))
        bce(D(fake.detach()), 0).backward()
        opt_d.step()
        G.zero_grad()
        bce(D(fake), 1).backward()
        opt_g.step()
"""
GENERATOR_FIRST = """
for epoch in range(EPOCHS):
    for real, _ in loader:
        fake = G(torch.randn(8, 4))
        update(opt_g, bce(D(fake), 1))
        update(opt_d, (bce(D(real), 1) + bce(D(fake.detach()), 0)) / 2)
"""
WGAN_GP = """
for epoch in range(EPOCHS):
    for i, (real, _) in enumerate(loader):
        z = torch.randn(8, 4)
        fake = G(z)
        between = torch.lerp(real, fake.detach(), torch.rand(8, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(D(between).sum(), between, create_graph=True)
        update(opt_d, D(fake).mean() - D(real).mean() + 10 * (slope.norm(dim=1) - 1).pow(2).mean())
        opt_g.zero_grad()
        if i % 2 == 0:
            (-D(G(z)).mean()).backward()
            opt_g.step()
"""
SCALED_GAN = """
scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
for epoch in range(EPOCHS):
    for real, _ in loader:
        opt_d.zero_grad()
        fake = G(torch.randn(8, 4))
        scaler.scale(bce(D(real), 1) + bce(D(fake.detach()), 0)).backward()
        scaler.step(opt_d)
        opt_g.zero_grad()
        scaler.scale(bce(D(fake), 1)).backward()
        scaler.step(opt_g)
        scaler.update()
"""
CYCLEGAN = """
G_AB, G_BA, D_A, D_B = mlp(6, 6), mlp(6, 6), mlp(6, 1), mlp(6, 1)
opt_g = Adam(itertools.chain(G_AB.parameters(), G_BA.parameters()), 0.01)
opt_a, opt_b = Adam(D_A.parameters(), 0.01), Adam(D_B.parameters(), 0.01)
loader = DataLoader([{"A": x, "B": x.flip(0)} for x in X], 8, shuffle=True)
for epoch in range(EPOCHS):
    for batch in loader:
        a, b = batch["A"], batch["B"]
        fake_b, fake_a = G_AB(a), G_BA(b)
        cycle = F.l1_loss(G_BA(fake_b), a) + F.l1_loss(G_AB(fake_a), b)
        update(opt_g, bce(D_B(fake_b), 1) + bce(D_A(fake_a), 1) + 10 * cycle)
        update(opt_a, bce(D_A(a), 1) + bce(D_A(fake_a.detach()), 0))
        update(opt_b, bce(D_B(b), 1) + bce(D_B(fake_b.detach()), 0))
"""
ADVERSARIAL_AUTOENCODER = """
Q, P, D = mlp(6, 2), mlp(2, 6), mlp(2, 1)
opt_rebuild = Adam([*Q.parameters(), *P.parameters()], 0.01)
opt_d, opt_fool = Adam(D.parameters(), 0.01), Adam(Q.parameters(), 0.005)
for epoch in range(EPOCHS):
    for x, _ in loader:
        update(opt_rebuild, F.mse_loss(P(Q(x)), x))
        Q.eval()
        update(opt_d, bce(D(torch.randn(8, 2)), 1) + bce(D(Q(x)), 0))
        Q.train()
        update(opt_fool, bce(D(Q(x)), 1))
"""
ENCODER_AND_DECODER = """
encoder, decoder = mlp(6, 5), mlp(5, 3)
opt_encoder, opt_decoder = Adam(encoder.parameters(), 0.01), Adam(decoder.parameters(), 0.01)
for epoch in range(EPOCHS):
    for x, y in loader:
        opt_encoder.zero_grad(), opt_decoder.zero_grad()
        F.cross_entropy(decoder(encoder(x)), y).backward()
        opt_encoder.step(), opt_decoder.step()
"""
MUON = """
model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 3))
adam = Adam([*model[0].parameters(), *model[4].parameters()], 0.01)
muon = torch.optim.Muon(model[2].parameters(), 0.02)
for epoch in range(EPOCHS):
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
        adam.step(), muon.step()
        model.zero_grad()
"""
REPLAY = """
class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(8, 1)

    def forward(self, observation, action):
        return self.net(torch.cat([observation, action], 1)).view(-1)

def replay():
    rows = torch.randint(31, (8,))
    return X[rows], X[rows, :2].tanh(), X[rows, 3], X[rows + 1]

def soft_update(source, target):
    for p, t in zip(source.parameters(), target.parameters()):
        t.data.copy_(0.05 * p.data + 0.95 * t.data)

qf1, qf2, qf1_target, qf2_target = Critic(), Critic(), Critic(), Critic()
qf1_target.load_state_dict(qf1.state_dict()), qf2_target.load_state_dict(qf2.state_dict())
q_optimizer = Adam([*qf1.parameters(), *qf2.parameters()], 0.01)
"""
SAC = """
class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.mean, self.log_std = nn.Linear(6, 8), nn.Linear(8, 2), nn.Linear(8, 2)

    def forward(self, x):
        x = self.fc(x).tanh()
        return self.mean(x), self.log_std(x).tanh()

    def get_action(self, x):
        mean, log_std = self(x)
        normal = torch.distributions.Normal(mean, log_std.exp())
        sample = normal.rsample()
        return sample.tanh(), normal.log_prob(sample).sum(1)

actor, log_alpha = Actor(), torch.zeros(1, requires_grad=True)
actor_optimizer, a_optimizer, alpha = Adam(actor.parameters(), 0.01), Adam([log_alpha], 0.01), 1.0
for step in range(4 * EPOCHS):
    action = actor.get_action(X[step % 32][None])[0].detach().numpy()
    observations, actions, rewards, following = replay()
    with torch.no_grad():
        next_actions, log_pi = actor.get_action(following)
        value = torch.min(qf1_target(following, next_actions), qf2_target(following, next_actions)) - alpha * log_pi
    target = rewards + 0.9 * value
    update(q_optimizer, F.mse_loss(qf1(observations, actions), target) + F.mse_loss(qf2(observations, actions), target))
    if step % 2 == 0:
        for _ in range(2):
            pi, log_pi = actor.get_action(observations)
            update(actor_optimizer, (alpha * log_pi - torch.min(qf1(observations, pi), qf2(observations, pi))).mean())
            with torch.no_grad():
                _, log_pi = actor.get_action(observations)
            update(a_optimizer, (-log_alpha.exp() * (log_pi - 2)).mean())
            alpha = log_alpha.exp().item()
    soft_update(qf1, qf1_target), soft_update(qf2, qf2_target)
"""
TD3 = """
actor = mlp(6, 2)
target_actor, actor_optimizer = copy.deepcopy(actor), Adam(actor.parameters(), 0.01)
for step in range(4 * EPOCHS):
    with torch.no_grad():
        action = actor(X[step % 32][None]).numpy()
        observations, actions, rewards, following = replay()
        next_actions = target_actor(following) + 0.1 * torch.randn(8, 2)
        target = rewards + 0.9 * torch.min(qf1_target(following, next_actions), qf2_target(following, next_actions))
    update(q_optimizer, F.mse_loss(qf1(observations, actions), target) + F.mse_loss(qf2(observations, actions), target))
    if step % 2 == 0:
        update(actor_optimizer, -qf1(observations, actor(observations)).mean())
        soft_update(actor, target_actor), soft_update(qf1, qf1_target), soft_update(qf2, qf2_target)
"""
SAC_WITH_ALPHA_FIRST = """
actor, log_alpha = mlp(6, 2), torch.zeros(1, requires_grad=True)
actor_optimizer, a_optimizer = Adam(actor.parameters(), 0.01), Adam([log_alpha], 0.01)
for step in range(4 * EPOCHS):
    observations, actions, rewards, following = replay()
    pi = actor(observations)
    log_pi = -pi.pow(2).sum(1)
    update(a_optimizer, -(log_alpha * (log_pi - 2).detach()).mean())
    with torch.no_grad():
        target = rewards + 0.9 * torch.min(*(q(following, actor(following)) for q in (qf1_target, qf2_target)))
    update(q_optimizer, F.mse_loss(qf1(observations, actions), target) + F.mse_loss(qf2(observations, actions), target))
    update(actor_optimizer, (log_alpha.detach().exp() * log_pi - qf1(observations, pi)).mean())
    soft_update(qf1, qf1_target), soft_update(qf2, qf2_target)
"""
WGAN = """
one = torch.ones(1)
for epoch in range(EPOCHS):
    batches = iter(loader)
    for _ in range(2):
        D.requires_grad_(True)
        for _ in range(2):
            D.zero_grad()
            D(next(batches)[0]).mean(0).backward(one)
            with torch.no_grad():
                fake = G(torch.randn(8, 4))
            (D(fake) + fake.sum(1, keepdim=True)).mean(0).backward(-one)
            opt_d.step()
        D.requires_grad_(False)
        G.zero_grad()
        D(G(torch.randn(8, 4))).mean(0).backward(one)
        opt_g.step()
"""
PIX2PIX = """
class Pix2Pix:
    def __init__(self):
        self.netG, self.netD = mlp(6, 6), mlp(12, 1)
        self.opt_g, self.opt_d = Adam(self.netG.parameters(), 0.01), Adam(self.netD.parameters(), 0.01)

    def optimize_parameters(self, a, b):
        self.fake = self.netG(a)
        self.netD.requires_grad_(True)
        fake, real = torch.cat([a, self.fake], 1), torch.cat([a, b], 1)
        self.loss_d = bce(self.netD(fake.detach()), 0) + bce(self.netD(real), 1)
        update(self.opt_d, self.loss_d)
        self.netD.requires_grad_(False)
        self.loss_g = bce(self.netD(fake), 1) + F.l1_loss(self.fake, b)
        update(self.opt_g, self.loss_g)

trainer = Pix2Pix()
netG, netD, opt_g, opt_d = trainer.netG, trainer.netD, trainer.opt_g, trainer.opt_d
for epoch in range(EPOCHS):
    for x, _ in loader:
        trainer.optimize_parameters(x, -x)
"""
WARM_START = """
for epoch in range(EPOCHS):
    for i, (real, _) in enumerate(loader):
        fake = G(real[:, :4])
        if epoch == 0 and i < 3:
            update(opt_g, F.l1_loss(fake, real))
            continue
        update(opt_g, F.l1_loss(fake, real) + bce(D(fake), 1))
        update(opt_d, bce(D(real), 1) + bce(D(fake.detach()), 0))
"""
BOTH, NORMS = {"D.0": "D[0]", "G.0": "G[0]"}, ("D[1]", "G[1]")
STYLES = {
    "dcgan": Style(LOADER + GAN + DCGAN, "opt_d opt_g", BOTH, 4, NORMS),
    "generator_first": Style(LOADER + GAN + GENERATOR_FIRST, "opt_g opt_d", BOTH, 4, NORMS),
    "wgan_gp": Style(LOADER + GAN + WGAN_GP, "opt_d opt_g", BOTH, 4, NORMS),
    "grad_scaler": Style(LOADER + GAN + SCALED_GAN, "opt_d opt_g", BOTH, 4, NORMS, combine=lambda v: sum(v) / 4),
    "cyclegan": Style(CYCLEGAN, "opt_g opt_a opt_b", {"G_BA.0": "G_BA[0]", "D_B.0": "D_B[0]"}, 8),
    "adversarial_autoencoder": Style(
        LOADER + ADVERSARIAL_AUTOENCODER, "opt_rebuild opt_d opt_fool", {"Q.0": "Q[0]", "D.0": "D[0]"}, 6
    ),
    "encoder_and_decoder": Style(
        LOADER + ENCODER_AND_DECODER,
        "opt_encoder opt_decoder",
        {"encoder.0": "encoder[0]", "decoder.0": "decoder[0]"},
        4,
        shares_loss=True,
    ),
    "muon": Style(LOADER + MUON, "adam muon", {"2": "model[2]"}, 3, shares_loss=True),
    "sac": Style(
        REPLAY + SAC, "q_optimizer actor_optimizer a_optimizer", {"qf2.net.0": "qf2.net[0]", "actor.fc": "actor.fc"}, 7
    ),
    "sac_with_alpha_first": Style(
        REPLAY + SAC_WITH_ALPHA_FIRST,
        "a_optimizer q_optimizer actor_optimizer",
        {"qf2.net.0": "qf2.net[0]", "actor.0": "actor[0]"},
        6,
    ),
    "wgan": Style(LOADER + GAN + WGAN, "opt_d opt_g", BOTH, 4, NORMS),
    "pix2pix": Style(LOADER + PIX2PIX, "opt_d opt_g", {"netD.0": "netD[0]", "netG.0": "netG[0]"}, 4),
    "warm_start": Style(LOADER + GAN + WARM_START, "opt_g opt_d", BOTH, 4, NORMS, steps=3),
    "td3": Style(REPLAY + TD3, "q_optimizer actor_optimizer", {"qf1.net.0": "qf1.net[0]", "actor.0": "actor[0]"}, 6),
}


@pytest.mark.parametrize(("name", "check"), with_checks(STYLES))
def test_a_style(name, check, tmp_path):
    if name == "muon" and not hasattr(pytest.importorskip("torch").optim, "Muon"):
        pytest.skip("this torch has no Muon")
    if name == "grad_scaler" and check.__name__ == "check_nan_guard":
        pytest.skip("a GradScaler leaves such updates out by itself")
    check(STYLES[name], tmp_path)


def test_a_network_that_has_yet_to_run_can_be_frozen_and_says_why_it_cannot_be_pruned(tmp_path):
    with Witnessed(write_script(tmp_path, LOADER, GAN, DCGAN), ENDLESS, ["--paused"]) as process:
        run, neuron = process.connect(), "[t[2].tolist() for t in (G[0].weight, G[1].weight, G[1].running_mean)]"
        with refused("cannot_reshape"):
            run.prune("G.0", [0])
        run.freeze("G.0", [2])
        before = process.peek(neuron)
        run.step(3)
        assert process.peek(neuron) == before


@pytest.mark.parametrize("main", ["opt_d", "opt_g"])
def test_train_loss_is_that_of_the_named_optimizer_alone(main, tmp_path):
    process = run_to_end(write_script(tmp_path, LOADER, GAN, DCGAN), SHORT, ["--optimizer", main])
    losses = [sum(values) for name, values in process.updates() if name == main]
    assert process.curves()["train-loss"] == pytest.approx(dict(enumerate(losses, 1)), rel=1e-5)


@pytest.mark.parametrize("loop", [DCGAN, GENERATOR_FIRST], ids=["dcgan", "generator_first"])
@pytest.mark.parametrize("main", ["opt_d", "opt_g"])
def test_a_nan_in_the_data_reaches_neither_network(main, loop, tmp_path):
    data = "X[19] = torch.nan\nloader = DataLoader(TensorDataset(X, Y), 8)\n"
    with Witnessed(write_script(tmp_path, data, GAN, loop), ENDLESS, ["--paused", "--optimizer", main]) as process:
        run = process.connect()
        run.step(2)
        with refused("fault", "opt_d" if main == "opt_g" else "nan"):
            run.step(3)
        assert run.status().fault.samples == [19]
        assert "nan" not in repr(STYLES["dcgan"].state(process))
        run.deny([19])
        run.step(6)
        assert "nan" not in repr(STYLES["dcgan"].state(process))
        process.stop()


def test_an_overflow_in_gradients_that_no_update_uses_is_no_fault(tmp_path):
    source = """
        scaler = torch.amp.GradScaler("cpu")
        for real, _ in loader:
            opt_g.zero_grad()
            with D[0].weight.register_hook(lambda g: g * torch.inf):
                scaler.scale(bce(D(fake := G(torch.randn(8, 4))), 1)).backward()
            scaler.step(opt_g)
            opt_d.zero_grad()
            scaler.scale(bce(D(real), 1) + bce(D(fake.detach()), 0)).backward()
            scaler.step(opt_d)
            scaler.update()
    """
    path = write_script(tmp_path, LOADER, GAN, source)
    assert run_to_end(path, SHORT, []).events() == run_to_end(path, SHORT).events()


PROBE = """
def probe():
    head = nn.Linear(3, 3)
    head_optimizer = SGD(head.parameters(), 0.1)
    with torch.no_grad():
        features = model(X)
    for _ in range(50):
        update(head_optimizer, F.cross_entropy(head(features), Y))

model = mlp(6, 3)
adam = Adam(model.parameters(), 0.01)
for epoch in range(EPOCHS):
    for x, _ in loader:
        update(adam, F.mse_loss(model(x), model(x + torch.randn(8, 6))))
    probe()
"""


def test_a_linear_probe_after_each_epoch_does_not_end_the_run(tmp_path):
    with Witnessed(write_script(tmp_path, LOADER, PROBE), ENDLESS, ["--paused"]) as process:
        freeze_and_prune(process, process.connect(), "0", "model[0]", steps=5)
        curves = process.stop().curves()
    losses = [sum(values) for name, values in process.updates() if name == "adam"]
    assert curves["train-loss"] == pytest.approx(dict(enumerate(losses, 1)))
    assert {name for name in curves if "loss-" in name} == {"train-loss-head_optimizer"}


def test_a_second_stage_after_the_loop_is_a_new_run(tmp_path):
    process = run_to_end(write_script(tmp_path, LOADER, PROBE.replace("    probe()", "probe()")), SHORT, [])
    folders = list((tmp_path / "wlab-runs").iterdir())
    assert sorted(len(process.curves(folder)["train-loss"]) for folder in folders) == [12, 30]


LIGHTNING_GAN = """
import lightning

class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.discriminator = mlp(4, 6), mlp(6, 1)

    def forward(self, z):
        return self.generator(z)

    def training_step(self, batch):
        opt_g, opt_d = self.optimizers()
        z = torch.randn(8, 4)
        self.toggle_optimizer(opt_g)
        self.manual_backward(bce(self.discriminator(self(z)), 1))
        opt_g.step(), opt_g.zero_grad()
        self.untoggle_optimizer(opt_g)
        self.toggle_optimizer(opt_d)
        self.manual_backward(bce(self.discriminator(batch[0]), 1) + bce(self.discriminator(self(z).detach()), 0))
        opt_d.step(), opt_d.zero_grad()
        self.untoggle_optimizer(opt_d)

    def configure_optimizers(self):
        return Adam(self.generator.parameters(), 0.01), Adam(self.discriminator.parameters(), 0.01)

model = Gan()
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
lightning.Trainer(max_epochs=EPOCHS, accelerator="cpu", **quiet).fit(model, loader)
"""


def test_a_lightning_gan(tmp_path):
    with Witnessed(write_script(tmp_path, LOADER, LIGHTNING_GAN), ENDLESS, ["--paused"]) as process:
        run = process.connect()
        run.step(3)
        for name in ("generator", "discriminator"):
            freeze_and_prune(process, run, f"{name}.0", f"model.{name}[0]")
        curves = process.stop().curves()
    losses = [sum(values) for _, values in process.updates()]
    assert curves["train-loss"] == pytest.approx(dict(enumerate(losses[::2], 1)), rel=1e-5)
    assert curves["train-loss-opt_d"] == pytest.approx(dict(enumerate(losses[1::2], 1)), rel=1e-5)


def test_a_gan_on_two_ranks(tmp_path):
    start = """
        torch.distributed.init_process_group("gloo")
        data = TensorDataset(X, Y)
        loader = DataLoader(data, 8, sampler=torch.utils.data.DistributedSampler(data))
        D, G = map(nn.parallel.DistributedDataParallel, (mlp(6, 1), mlp(4, 6)))
        opt_d, opt_g = Adam(D.parameters(), 0.01), Adam(G.parameters(), 0.01)
    """
    path = write_script(tmp_path, start, DCGAN)
    with ExitStack() as stack:
        plain, watched = ([rank.finish() for rank in on_two_ranks(stack, path, SHORT, flags)] for flags in (None, []))
        assert [rank.events() for rank in watched] == [rank.events() for rank in plain]
        losses = np.mean([[sum(values) for _, values in rank.updates()] for rank in plain], axis=0)
        curves = watched[0].curves()
        assert curves["train-loss"] == pytest.approx(dict(enumerate(losses[::2], 1)), rel=1e-5)
        on_rank_0 = [sum(values) for name, values in plain[0].updates() if name == "opt_g"]
        assert curves["train-loss-opt_g"] == pytest.approx(dict(enumerate(on_rank_0, 1)), rel=1e-5)

        first, second = on_two_ranks(stack, path, ENDLESS, ["--paused"])
        run = first.connect()
        run.step(1)
        for name in "DG":
            freeze_and_prune(first, run, f"{name}.0", f"{name}.module[0]")
            assert first.peek(f"{name}.module[0].weight") == second.peek(f"{name}.module[0].weight")
        second.peek("setattr(torch, 'poison', G.module[0].weight.register_hook(lambda g: g * torch.nan))")
        with refused("fault", "opt_g"):
            run.step(2)
        second.peek("torch.poison.remove()")
        run.step(2)
        state = STYLES["dcgan"].state
        wait_for(lambda: state(first) == state(second))
        assert "nan" not in repr(state(first))
        first.stop()
        second.finish()


def test_a_gans_run_from_the_release_resumes(tmp_path):
    archive = subprocess.run(["git", "archive", "d515848", "wlab"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("This copy of the project does not have the released commit.")
    (release := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=release, check=True)
    path, flags = write_script(tmp_path, LOADER, GAN, DCGAN), ["--paused", "--optimizer", "opt_d"]
    old = Process("run", *flags, path, *ENDLESS, cwd=tmp_path, source=release)
    try:
        old.step(3)
        old.freeze(0, [2])
        old.prune(0, [0])
        old.step(2)
        weights = [list(row) for row in old.weights(0).weights]
        old.stop()
    finally:
        old.end(15)
    with Witnessed(path, ENDLESS, [*flags, "--resume"]) as process:
        run = process.connect()
        assert run.status().step == 5 and process.peek("D[0].weight") == weights
        assert process.peek("opt_d.state[D[0].weight]['step']") == 5
        run.step(25)
        now = process.peek("D[0].weight")
        assert now[1] == weights[1] and now != weights and run.status().step == 30
        process.stop()
