"""wlab.optim on its own: no run and no server."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

from wlab import optim
from wlab.optim.rule_settings import RULES

VECTORS = json.loads(Path(__file__).with_name("optimizer-vectors.json").read_text())
CLASSES = {kind.rule: kind for name in optim.__all__ if hasattr(kind := getattr(optim, name), "rule")}
LEARNING = [rule for rule in RULES if rule not in ("frequency_estimator", "assign", "user_defined_program")]


def close(actual, expected):
    torch.testing.assert_close(actual.detach(), torch.as_tensor(expected), **VECTORS["about"]["tolerance"])


def rows_of(gradient, rows):
    """Each row twice, at half its value, as when a batch looks it up twice."""
    return torch.sparse_coo_tensor([rows * 2], gradient[rows * 2] / 2, gradient.shape, check_invariants=True)


def stepped(optimizer, weight, *gradients):
    for gradient in gradients:
        weight.grad = gradient if isinstance(gradient, torch.Tensor) else torch.tensor(gradient)
        optimizer.step()
    return weight


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["id"])
def test_the_reference_trajectories(case):
    weight = nn.Parameter(torch.tensor(case["initial_weights"]))
    options = {k: (v["lower"], v["upper"]) if isinstance(v, dict) else v for k, v in case["options"].items()}
    optimizer = CLASSES[case["optimizer"]](
        [weight], tag=0, initial_slots=case["initial_slots"], **case["params"], **options
    )
    for i, (gradient, expected) in enumerate(
        zip(torch.tensor(case["gradients"]), case["weights_after_step"], strict=True)
    ):
        optimizer.set_rate(0, case["lr"][i] if isinstance(case["lr"], list) else case["lr"])
        given = rows_of(gradient, case["touched_rows"][i]) if "touched_rows" in case else gradient
        close(stepped(optimizer, weight, given.clone()), expected)
        assert weight.grad.to_dense().equal(given.to_dense())
    for name, expected in case["final_slots"].items():
        close(optimizer.state[weight][name], expected)


def test_bias_correction_is_the_learning_rate_that_the_reference_passes():
    case = next(case for case in VECTORS["cases"] if case["id"] == "adam_bias_corrected")
    weight, lr = nn.Parameter(torch.tensor(case["initial_weights"])), case["lr"][0] * 0.1 / math.sqrt(0.001)
    optimizer = optim.Adam([weight], lr, bias_correction=True, **case["params"])
    close(stepped(optimizer, weight, *case["gradients"]), case["weights_after_step"][-1])


def test_quantization_rounds_the_forward_pass_alone():
    case = VECTORS["quantization"]
    levels, values = case["simulated_quantization"], torch.tensor(case["input"]).reshape(-1, 1)
    table = nn.Embedding.from_pretrained(values.clone(), freeze=False, sparse=True)
    limits = levels["clipping_limits"]
    optimizer = optim.SGD(
        table.parameters(), simulated_quantization=(limits["lower"], limits["upper"], levels["num_buckets"])
    )
    with optimizer.quantized(table):
        output = table(torch.arange(len(values)))
    close(output.flatten(), torch.tensor(case["output"]).flatten())
    output.sum().backward()
    assert table.weight.equal(values) and table.weight.grad.is_sparse and table.weight.grad.to_dense().eq(1).all()


@pytest.mark.parametrize(
    ("curve", "values"),
    [
        (
            optim.ExponentialDecay(0.1, 10, 0.5, burnin_learning_rate=0.01, burnin_steps=5, min_learning_rate=0.02),
            {0: 0.02, 4: 0.02, 5: 0.1, 14: 0.1, 15: 0.05, 25: 0.025, 35: 0.02},
        ),
        (optim.ExponentialDecay(0.1, 10, 0.25, staircase=False), {0: 0.1, 5: 0.05, 10: 0.025}),
        (optim.ManualSteps(0.01, [(4, 0.05), (8, 0.005)], warmup=True), {0: 0.01, 2: 0.03, 4: 0.05, 7: 0.05, 8: 0.005}),
        (optim.ManualSteps(0.01, [(0, 0.05), (8, 0.005)], warmup=True), {0: 0.05, 7: 0.05, 8: 0.005}),
        (
            optim.CosineDecay(0.1, 100, 0.02, 10, 10),
            {0: 0.02, 5: 0.06, 10: 0.1, 20: 0.1, 40: 0.085355, 60: 0.05, 100: 0, 101: 0},
        ),
    ],
)
def test_the_schedules_give_the_check_values(curve, values):
    optimizer = optim.SGD([nn.Parameter(torch.ones(1))])
    scheduler, rates = optim.Scheduler(optimizer, curve), []
    for _ in range(102):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert {step: rates[step] for step in values} == pytest.approx(values, abs=1e-6)


@pytest.mark.parametrize("rule", [*LEARNING, "assign"])
def test_sparse_gradients_touch_only_their_rows(rule):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(6, 3))
    optimizer = CLASSES[rule]([weight], 0.1, weight_decay_factor=0.1, clipping_limits=(-0.5, None))
    stepped(optimizer, weight, torch.randn(6, 3))
    before = copy.deepcopy([weight.detach(), *optimizer.state[weight].values()])
    stepped(optimizer, weight, rows_of(torch.randn(6, 3), [1, 4]))
    for old, new in zip(before, [weight, *optimizer.state[weight].values()], strict=True):
        assert (old != new).any(1).nonzero().flatten().tolist() == [1, 4]


@pytest.mark.parametrize("rule", LEARNING)
def test_large_tensors_in_pieces_and_a_loaded_state_change_nothing(rule):
    torch.manual_seed(0)
    values, gradients = torch.randn(1000, 300), torch.randn(3, 1000, 300)
    whole, head = nn.Parameter(values.clone()), nn.Parameter(values[-9:].clone())
    stepped(CLASSES[rule]([whole], 0.1), whole, *gradients)
    first = CLASSES[rule]([head], 0.1)
    stepped(first, head, *gradients[:2, -9:])
    second = CLASSES[rule]([head])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    close(stepped(second, head, gradients[2, -9:]), whole[-9:].detach())


@pytest.mark.parametrize("kind", [optim.Ftrl, optim.OnlineYogi])
@pytest.mark.parametrize("l1", [0.0, 0.8])
def test_keep_weights_is_the_same_rule_from_slots_that_give_the_weights(kind, l1):
    torch.manual_seed(0)
    values, gradients = torch.randn(200, dtype=torch.float64) / 5, torch.randn(30, 200, dtype=torch.float64)
    kept, literal = nn.Parameter(values.clone()), nn.Parameter(values.clone())
    plain = kind([literal], 0.1, l1=l1, l2=0.2)
    plain.state[literal] = {
        next(iter(RULES[kind.rule].slots)): torch.full_like(values, 0.1),
        "linears": -(values * (0.1**0.5 / 0.1 + 0.4) + values.sign() * l1),
    }
    keeping = kind([kept], 0.1, l1=l1, l2=0.2, keep_weights=True)
    close(stepped(keeping, kept, *gradients), stepped(plain, literal, *gradients).detach())
    assert bool((kept == 0).any()) == bool(l1)
    with torch.no_grad():
        kept.fill_(3)
    keeping.param_groups[0]["lr"] = 0.01
    close(stepped(keeping, kept, torch.zeros_like(values)), torch.full_like(values, 3))


def test_the_bounds_of_bounded_adagrad():
    weight = nn.Parameter(torch.zeros(2))
    settings = {"max_var_update": 0.4, "max_accumulator": 4.0, "initial_slots": {"accumulators": 1.0}}
    optimizer = optim.BoundedAdagrad([weight], 0.5, update_accumulator_first=False, **settings)
    close(stepped(optimizer, weight, [0.5, 3.0]), [-0.25, -0.4])
    close(optimizer.state[weight]["accumulators"], [1.25, 4.0])


def test_the_frequency_estimator_finds_the_interval_of_each_row():
    table = nn.Parameter(torch.randn(4, 1))
    optimizer = optim.FrequencyEstimator([table], tau=0.5, max_delta=50, outlier_threshold=3, weight_exponent=2)
    for step in range(1, 121):
        hit = [0]
        if step % 5 == 0:
            hit.append(1)
        if step <= 100 or step == 120:
            hit.append(2)
        stepped(optimizer, table, rows_of(torch.zeros(4, 1), hit))
    torch.testing.assert_close(table.detach().flatten(), torch.tensor([1.0, 5, 20, 50]), atol=1e-3, rtol=0)
    close(optimizer.sampling_weights(table)[2:, 0], [0.16, 1.0])


def test_assign_and_a_function_of_the_users():
    weight = nn.Parameter(torch.tensor([1.0, 2.0]))
    close(stepped(optim.Assign([weight]), weight, [5.0, 6.0]), [5.0, 6.0])
    optimizer = copy.deepcopy(
        optim.UserDefined([weight], lambda g, w, last, lr: (w - lr * g, w), {"last": 0.0}, lr=0.5)
    )
    (weight,) = optimizer.param_groups[0]["params"]
    close(stepped(optimizer, weight, [2.0, 4.0]), [4.0, 4.0])
    close(optimizer.state[weight]["last"], [5.0, 6.0])
    with pytest.raises(ValueError, match=r"\b2\b"):
        stepped(optim.UserDefined([weight], lambda g, w, m, lr: w, {"m": 0.0}), weight, [1.0, 1.0])


def test_centred_rmsprop_survives_a_steady_gradient():
    weight = nn.Parameter(torch.zeros(500))
    assert stepped(optim.CenteredRMSProp([weight]), weight, *[torch.linspace(1, 9, 500)] * 300).isfinite().all()


@pytest.mark.parametrize(
    ("build", "values_named"),
    [
        (lambda p: optim.Adam(p, beta_1=0.9), "'beta_1'.*'beta1'"),
        (lambda p: optim.Adam(p, epsilon=0), r"epsilon.*adam.*\b0\b"),
        (lambda p: optim.Adam([{"params": p, "beta2": 1}]), r"beta2.*\b1\b"),
        (lambda p: optim.SGD(p, math.nan), r"lr.*\bnan\b"),
        (lambda p: optim.Ftrl(p, lr_power=0.5), r"lr_power.*0\.5"),
        (lambda p: optim.Adagrad(p, initial_slots={"accumulators": 0}), r"adagrad.*accumulators.*\b0\b"),
        (lambda p: optim.SGD(p, clipping_limits=(1, -1)), r"clipping_limits.*\b1\b.*-1"),
        (lambda p: optim.SGD(p, simulated_quantization=(0, 1, 1)), r"simulated_quantization.*\(0, 1, 1\)"),
        (lambda p: optim.FrequencyEstimator(p), r"frequency_estimator.*\[2, 2\]"),
        (lambda p: optim.ManualSteps(0.1, [(5, 1), (5, 2)]), r"\b5\b.*\b5\b"),
        (lambda p: optim.CosineDecay(0.1, 5, warmup_steps=6), r"total_steps.*5.*warmup_steps.*6"),
    ],
)
def test_bad_settings_are_named(build, values_named):
    with pytest.raises(ValueError, match=values_named):
        build([nn.Parameter(torch.ones(2, 2))])
