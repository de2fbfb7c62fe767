"""A Transformers model's config follows its shapes, or the reply says how to load what the script saves."""

import copy

import numpy as np
import pytest
import torch
import zoo
from torch import nn

from wlab.surgery.network import Network
from wlab.surgery.reshaping import plan
from wlab.surgery.reshaping.configs import fits_config
from wlab.surgery.reshaping.reshape import reshape
from wlab.surgery.reshaping.saving_notes import saving_notes
from wlab.surgery.rollback.transaction import Transaction
from wlab.text import code_of

transformers = pytest.importorskip("transformers")

IDS = torch.arange(3, 15).view(2, 6)
SIZES = {
    "vocab_size": 32,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "use_cache": False,
}
LLAMA = f"""
from transformers import LlamaConfig, LlamaForCausalLM
model = LlamaForCausalLM(LlamaConfig(**{SIZES}))
train_data, eval_data = TensorDataset(torch.randint(32, (32, 6))), None
def step(model, batch):
    return model(input_ids=batch[0], labels=batch[0]).loss
"""


def decoder(family="Llama", **sizes):
    torch.manual_seed(0)
    return getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**SIZES | sizes))


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=24, n_layer=2, n_head=3, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


def own_loop(model, inputs=IDS, **variables):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Network(model, optimizer, lambda: model(inputs), variables=lambda: list(variables.items()))


def prune(network, ending, ids):
    """In every layer whose name has this ending. Returns the codes of the notes about saving."""
    targets = [(layer, np.array(ids)) for layer in network.layers if layer.name.endswith(ending)]
    with Transaction() as tx, network.with_copies():
        return codes(saving_notes(network, reshape(network, tx, plan.removal(network, targets))))


def codes(notes):
    return {code_of(note) for note in notes} & {"config_updated", "needs_load_into"}


def assert_reloads(model, folder):
    model.save_pretrained(folder)
    assert torch.equal(type(model).from_pretrained(folder)(IDS).logits, copy.deepcopy(model).eval()(IDS).logits)


@pytest.mark.parametrize(
    ("build", "edits", "fields"),
    [
        (gpt2, {"c_fc": [0, 1]}, {"n_inner": 94}),
        (gpt2, {"c_attn": [0], "wte": range(8)}, {"n_embd": 16, "n_head": 2, "n_inner": 96}),
        (decoder, {"q_proj": [0]}, {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}),
        (decoder, {"embed_tokens": range(4), "q_proj": [0]}, {"hidden_size": 20, "num_attention_heads": 4}),
        (lambda: decoder("Qwen2"), {"k_proj": [0]}, {"num_key_value_heads": 2, "head_dim": 4}),
    ],
)
def test_from_pretrained_loads_the_pruned_model(build, edits, fields, tmp_path):
    network = own_loop(model := build())
    rng = torch.get_rng_state()
    *earlier, last = [prune(network, ending, ids) for ending, ids in edits.items()]
    assert last == {"config_updated"} and all(notes == {"needs_load_into"} for notes in earlier)
    assert torch.equal(rng, torch.get_rng_state()) and fits_config(network)
    assert {name: getattr(model.config, name) for name in fields} == fields
    assert_reloads(model, tmp_path)


def test_a_config_that_would_change_a_scale_factor_is_left_alone():
    network = own_loop(model := decoder("Gemma", head_dim=4))
    assert prune(network, "embed_tokens", range(12)) == {"needs_load_into"}
    assert model.config.hidden_size == 24 and not fits_config(network)


def test_the_config_follows_dry_runs_undo_restore_and_a_restart(serve, tmp_path):
    run = serve(LLAMA)
    config = run.model.config
    run.step(1)
    assert codes(run.prune("model.layers.0.mlp.up_proj", [0]).notes) == {"needs_load_into"}
    preview = run.prune("model.layers.1.mlp.up_proj", [5], dry_run=True)
    assert "intermediate_size 40 -> 39" in " ".join(preview.notes) and config.intermediate_size == 40
    assert codes(run.prune("model.layers.1.mlp.up_proj", [5]).notes) == {"config_updated"}
    assert codes(run.grow("*.up_proj", 3).notes) == {"config_updated"} and config.intermediate_size == 42
    run.undo()
    assert config.intermediate_size == 39
    run.step(1)
    run = serve()
    assert run.model.config.intermediate_size == 39
    assert_reloads(run.model, tmp_path / "saved")
    run.restore(step=0)
    assert run.model.config.intermediate_size == 40


def test_a_prune_names_all_the_heads_that_share_a_key(serve):
    run = serve(LLAMA)
    queries, keys = (f"model.layers.0.self_attn.{kind}_proj" for kind in "qk")
    for message in (
        run.prune(queries, heads=[3], dry_run=True).message,
        run.prune(queries, [9], dry_run=True).message,
        run.prune(keys, heads=[1]).message,
    ):
        assert "heads 2,3 (8 neurons) of layer 1 " in message and "head 1 (4 neurons) of layer 2 " in message
    assert [layer.neurons for layer in run.layers()[1:4]] == [16, 8, 8]


def test_a_checkpoint_without_configs_gets_them_from_its_shapes():
    network, resumed = own_loop(gpt2()), own_loop(gpt2())
    prune(network, "c_fc", [0])
    with Transaction() as tx:
        resumed.load_state_dict({key: value for key, value in network.state_dict().items() if key != "configs"}, tx)
    assert resumed.model.config.n_inner == 95


def test_the_config_of_an_ema_follows_inside_a_wrapper(tmp_path):
    model = zoo.Custom(lambda m, x: m.lm(x).logits, lm=decoder())
    ema = copy.deepcopy(model).requires_grad_(False)
    network = own_loop(model, ema=ema)
    before = copy.deepcopy(network.state_dict())
    assert prune(network, "up_proj", [0]) == {"config_updated"}
    assert_reloads(ema.lm, tmp_path)
    with Transaction() as tx:
        network.load_state_dict(before, tx)
    assert ema.lm.config.intermediate_size == model.lm.config.intermediate_size == 40


def test_an_adapter_gets_a_warning_and_the_merged_model_loads(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(decoder(), peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    assert prune(own_loop(model), "gate_proj", [0]) == {"config_updated", "needs_load_into"}
    assert_reloads(model.merge_and_unload(), tmp_path)


def test_a_plain_model_gets_a_warning_only_in_an_own_loop():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)), torch.ones(2, 4)
    assert prune(network := own_loop(model, x), "0", [0]) == {"needs_load_into"} and fits_config(network)
    assert prune(zoo.network_of(model, x), "0", [0]) == set()
