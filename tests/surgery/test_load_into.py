"""`wlab.load_into` on the files that scripts save themselves, which record no sizes."""

import argparse

import numpy as np
import pytest
import torch
import zoo
from harness import refused
from language_models import GPT, gpt2, llama, logits_of
from torch import nn

import wlab
from wlab.surgery.reshaping import plan

IDS = torch.randint(20, (3, 7), generator=torch.Generator().manual_seed(0))


def pruned(model, heads=None, **neurons):
    network = zoo.network_of(model, IDS)

    def find(end):
        return next(layer for layer in network.layers if layer.name.endswith(end))

    if heads:
        zoo.apply(network, plan.removal(network, [(find(heads), np.array(network.head_neurons(find(heads), [1])))]))
    for end, ids in neurons.items():
        zoo.remove(network, find(end).id, ids)
    return model


def assert_same_outputs(fresh, model):
    assert torch.equal(logits_of(fresh.eval()(IDS)), logits_of(model.eval()(IDS)))


def test_the_ways_in_which_scripts_save_a_pruned_model(tmp_path):
    model = pruned(GPT(), heads="c_attn", **{"mlp.0": [0, 5]})
    weights, other = model.state_dict(), GPT().state_dict()

    def under(prefix, tensors=weights):
        return {prefix + name: tensor for name, tensor in tensors.items()}

    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}}
    for saved in (
        weights,
        under("module._orig_mod."),
        {name: tensor for name, tensor in weights.items() if name != "wte.weight"},
        {"model": under("_orig_mod."), "optimizer": optimizer, "iter_num": 3, "best_val_loss": torch.tensor(1.0)},
        {"ema": other, "model_state_dict": weights},
        {"state_dict": under("gpt.") | {"loss.weight": torch.ones(20)}, "optimizer_states": [optimizer]},
    ):
        torch.save(saved, tmp_path / "ckpt.pt")
        fresh = wlab.load_into(GPT(), tmp_path / "ckpt.pt")
        assert (fresh.attn.n_head, fresh.attn.n_embd, fresh.d_model) == (3, 12, 16)
        assert fresh.lm_head.weight is fresh.wte.weight
        assert_same_outputs(fresh, model)

    torch.save({"student": weights, "teacher": other}, tmp_path / "two.pt")
    with refused("ambiguous_name", "student", "teacher"):
        wlab.load_into(GPT(), tmp_path / "two.pt")
    assert_same_outputs(wlab.load_into(GPT(), tmp_path / "two.pt", key="student"), model)
    with refused("weights_mismatch", "pupil", "student"):
        wlab.load_into(GPT(), tmp_path / "two.pt", key="pupil")


def test_files_that_cannot_be_loaded(tmp_path):
    model = GPT()
    weights = model.state_dict()
    for saved, code, mention in (
        ({"model": weights, "args": argparse.Namespace()}, "file_unreadable", r"safe_globals\(\[argparse.Namespace"),
        (nn.Linear(2, 2), "file_unreadable", "state_dict"),
        ({"epoch": 3}, "file_unreadable", "state_dict"),
        (weights | {"wte.weight": torch.ones(20, 16)}, "weights_mismatch", "ties"),
        ({"model": weights | {"more.bias": torch.ones(2)}}, "weights_mismatch", "more.bias"),
    ):
        torch.save(saved, tmp_path / "bad.pt")
        with refused(code, mention):
            wlab.load_into(model, tmp_path / "bad.pt")
    for content in (b"", b"some text that is no pickle", (tmp_path / "bad.pt").read_bytes()[:500]):
        (tmp_path / "bad.pt").write_bytes(content)
        with refused("file_unreadable", "bad.pt"):
            wlab.load_into(model, tmp_path / "bad.pt")
    with refused("no_such_file", "save_pretrained"):
        wlab.load_into(model, tmp_path)
    torch.save({"model": weights, "args": argparse.Namespace()}, tmp_path / "trusted.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_same_outputs(wlab.load_into(GPT(), tmp_path / "trusted.pt"), model)


@pytest.mark.parametrize(
    ("build", "edits"),
    [
        (gpt2, {"heads": "c_attn", "c_fc": [1, 2], "mlp.c_proj": [3]}),
        (llama, {"heads": "k_proj", "up_proj": [1, 2], "down_proj": [3, 4]}),
    ],
)
def test_a_folder_from_save_pretrained(tmp_path, build, edits):
    model = pruned(build(), **edits)
    for folder, size in (("whole", "1GB"), ("sharded", "3KB")):
        model.save_pretrained(tmp_path / folder, max_shard_size=size)
        fresh = wlab.load_into(build(), tmp_path / folder)
        assert fresh.lm_head.weight is fresh.get_input_embeddings().weight
        assert_same_outputs(fresh, model)
    assert (tmp_path / "sharded" / "model.safetensors.index.json").exists()


def test_an_adapter_whose_rank_was_pruned(tmp_path):
    from peft import LoraConfig, get_peft_model

    def build(base=lambda model: model):
        torch.manual_seed(0)
        config = LoraConfig(r=4, target_modules=["mlp.0"], modules_to_save=["norm"], init_lora_weights=False)
        return get_peft_model(base(GPT()), config)

    model = pruned(build(), **{"lora_A.default": [1]})
    model.base_model.model.norm.modules_to_save["default"].bias.data += 1
    model.save_pretrained(tmp_path)
    for path in (tmp_path, tmp_path / "adapter_model.safetensors"):
        assert_same_outputs(wlab.load_into(build(), path), model)
    with refused("weights_mismatch", "get_peft_model"):
        wlab.load_into(GPT(), tmp_path)
    build(lambda base: pruned(base, **{"mlp.0": [0]})).save_pretrained(tmp_path)
    with refused("weights_mismatch", "mlp.0", "23"):
        wlab.load_into(build(), tmp_path)
