"""The loss of each sample and each token, in the ways that language models compute theirs."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import command, refused
from pytest import approx
from rewinding import attached
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from wlab.engine.training.tokens.sequences import Sequences
from wlab.engine.training.tokens.texts import Texts

LETTERS = "_?abcdefghi"  # padding, the mask, and nine letters
SIZE, LENGTH = 12, 7


def decode(ids):
    return "".join(LETTERS[i] for i in ids)


def texts():
    tokens = torch.randint(2, len(LETTERS), (SIZE, LENGTH), generator=torch.Generator().manual_seed(0))
    for row in range(SIZE):
        tokens[row, LENGTH - row % 3 :] = 0
    return tokens


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(len(LETTERS), 8, padding_idx=0), nn.Linear(8, len(LETTERS))

    def forward(self, tokens, target=None):
        hidden = self.embed(tokens)
        return self.head(hidden if target is None else self.embed(target) + hidden.mean(1, keepdim=True))


# Each returns the loss, and for the test the logits and the targets, with -100 where a token has no loss.
def causal(model, tokens):
    logits, targets = model(tokens[:, :-1]), tokens[:, 1:]
    loss = F.cross_entropy(logits.view(-1, len(LETTERS)), targets.reshape(-1), ignore_index=0)
    return loss, logits, targets.masked_fill(targets == 0, -100)


def shifted(model, tokens):
    logits, targets = model(tokens)[:, :-1], tokens.masked_fill(tokens == 0, -100)[:, 1:]
    return F.cross_entropy(logits.reshape(-1, len(LETTERS)), targets.reshape(-1)), logits, targets


def transposed(model, tokens):
    logits, targets = model(tokens[:, :-1]), tokens.masked_fill(tokens == 0, -100)[:, 1:]
    return F.cross_entropy(logits.transpose(1, 2), targets), logits, targets


def masked(model, tokens):
    hidden = torch.zeros_like(tokens, dtype=torch.bool)
    hidden[:, 2] = True
    logits, targets = model(tokens.masked_fill(hidden, 1)), tokens.masked_fill(~hidden, -100)
    return F.cross_entropy(logits.view(-1, len(LETTERS)), targets.view(-1)), logits, targets


def sequence_to_sequence(model, tokens):
    targets = tokens[:, :4].flip(1)
    logits = model(tokens, F.pad(targets[:, :-1], (1, 0), value=1))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()), logits, targets


def script(loss_of, loader=True):
    def loop(own, run):
        batches = own.loader or [(part,) for part in texts().split(4)]
        for (tokens,) in itertools.chain.from_iterable(itertools.repeat(batches)):
            own.optimizer.zero_grad()
            loss, logits, targets = loss_of(own.model, tokens)
            each = F.cross_entropy(logits.detach().transpose(1, 2), targets, reduction="none")
            own.tokens += [row[wanted >= 0].tolist() for row, wanted in zip(each, targets)]
            own.losses.append(loss.item())
            loss.backward()
            own.optimizer.step()

    torch.manual_seed(0)
    model = Model()
    own = SimpleNamespace(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), tokens=[], losses=[])
    own.loader = DataLoader(TensorDataset(texts()), 4) if loader else None
    return own, loop


@pytest.mark.parametrize("loss_of", [causal, shifted, transposed, masked, sequence_to_sequence])
def test_each_sample_and_each_token_has_its_own_loss(loss_of, tmp_path):
    own, loop = script(loss_of)
    with attached(tmp_path, own, loop, decode=decode) as run:
        run.step(3)
        means = [sum(row) / len(row) for row in own.tokens[:SIZE]]
        assert [record.loss for record in run.samples()] == approx(means, rel=1e-4)
        for sample in (0, 5, 10):
            text = run.sample(sample).text
            assert [loss for loss in text.losses if loss is not None] == approx(own.tokens[sample], rel=1e-4)
            assert text.text.startswith(decode(texts()[sample].tolist()).rstrip("_"))
        assert run.status().samples_seen == SIZE
        assert run.metrics()["train-perplexity"] == approx(
            {i + 1: math.exp(x) for i, x in enumerate(own.losses[:3])}, rel=1e-4
        )
        limit = sum(sorted(means)[-3:-1]) / 2
        assert run.deny(where=f"loss > {limit}").samples == [i for i, mean in enumerate(means) if mean > limit]
        with refused("column_not_measured", "margin"):
            run.deny(where="margin < 0")
        with refused("column_not_measured", "prediction"):
            run.samples(where="prediction == 1")


def test_tokens_are_counted_without_padding_and_a_loop_with_no_dataset_has_texts(tmp_path):
    own, loop = script(shifted, loader=False)
    with attached(tmp_path, own, loop, decode=decode) as run:
        run.step(3)
        status, curves = run.status(), run.metrics()
        assert (status.tokens_seen, status.samples_seen) == (int((texts() != 0).sum()), SIZE)
        assert curves["tokens-per-second"] and "samples-per-second" not in curves
        means = [sum(row) / len(row) for row in own.tokens[4:8]]
        worst = run.texts(step=2, limit=1)[0]
        wanted = decode(texts()[4 + means.index(max(means))].tolist()).rstrip("_")
        assert (worst.id, worst.step, worst.loss, worst.text) == (None, 2, approx(max(means)), wanted)
        assert wanted in command("texts", "--step", 2, "--server", run.address).stdout
        with refused("no_such_step"):
            run.texts(step=9)


@pytest.mark.parametrize("penalty", [0, 0.5])
def test_an_evaluation_has_a_perplexity_only_if_the_loss_is_the_mean_of_the_tokens(penalty, tmp_path):
    def loop(own, run):
        for (tokens,) in itertools.cycle(own.loader):
            logits, targets = own.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
            (F.cross_entropy(logits, targets, reduction="sum") / len(targets) + penalty).backward()
            own.optimizer.step()
            run.log({"eval-loss": 2.0})

    with attached(tmp_path, script(causal)[0], loop) as run:
        run.step(3)
        assert run.status().health.get("eval-perplexity") == (None if penalty else approx(math.exp(2)))


def test_a_model_file_can_be_a_language_model(serve):
    run = serve("""
T = torch.randint(0, 11, (40, 7))
train_data, eval_data = TensorDataset(T[:32, :-1], T[:32, 1:]), TensorDataset(T[32:, :-1], T[32:, 1:])
model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11))
def decode(ids):
    return "".join("abcdefghijk"[i] for i in ids)
""")
    run.step(2)
    values, tokens = run.evaluate().values, run.module.T[32:]
    each = F.cross_entropy(run.model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], reduction="none").detach()
    assert [record.loss for record in run.samples("eval")] == approx(each.mean(1).tolist(), rel=1e-4)
    assert run.status().health["eval-perplexity"] == approx(math.exp(values["eval-loss"]))
    assert run.sample(3, "eval").text.text == run.module.decode(tokens[3].tolist())
    assert run.status().tokens_seen == 32 * 6


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "BertForMaskedLM", "T5ForConditionalGeneration"])
def test_a_model_from_transformers_gives_each_sample_the_loss_that_it_has_alone(kind, tmp_path):
    def loop(own, run):
        for (tokens,) in itertools.cycle(own.loader):
            labels = tokens.masked_fill(tokens == 0, -100)
            inputs = {"input_ids": tokens, "attention_mask": tokens != 0, "labels": labels}
            own.model(**inputs).loss.backward()
            own.optimizer.step()

    transformers = pytest.importorskip("transformers")
    architecture = getattr(transformers, kind)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "d_ff": 8}
    config = architecture.config_class(vocab_size=len(LETTERS), pad_token_id=0, decoder_start_token_id=1, **sizes)
    own = SimpleNamespace(model=architecture(config), loader=DataLoader(TensorDataset(texts()), 4))
    for module in own.model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    own.optimizer = torch.optim.SGD(own.model.parameters(), 0)
    alone = [own.model(input_ids=row[None, row != 0], labels=row[None, row != 0]).loss.item() for row in texts()]
    with attached(tmp_path, own, loop, decode=decode) as run:
        run.step(3)
        assert [record.loss for record in run.samples()] == approx(alone, rel=1e-3)


@pytest.mark.filterwarnings("error")
def test_samples_without_targets_do_not_make_the_others_of_their_batch_the_worst():
    kept = Texts()
    for step, row in enumerate([[0, 0, 0], [1, 1, 9], [0, 0, 1]], 1):
        losses = np.array(row, np.float32)[:, None]
        kept.add(1, step, Sequences(None, np.ones((3, 1), np.int32), np.where(losses > 0, 1, -1), losses, 0))
    assert [text.loss for text in kept.worst(9, None, {1: SimpleNamespace(step=3)})] == [9, 1, 1, 1]
