"""Reading recipes: what a file says, and what is wrong with one."""

import json
import random

import pytest
from google.protobuf import descriptor_pb2, json_format, text_format
from grpc_tools import protoc
from harness import ROOT, command, refused

from wlab import Refused, UsageError
from wlab.protocol import optimization_parameters_pb2, train_pb2
from wlab.recipe import files, optimizer_arguments, optimizer_choice, patterns
from wlab.recipe.config import recipe_of
from wlab.recipe.explain import explain
from wlab.recipe.parsing import as_text, parse

SHARED = ROOT.parent / "shared"
CLEAN = """train_config {
  batch_size: 8
  freeze_variables: "conv#1//"
  optimizer { momentum_optimizer { learning_rate { constant_learning_rate { learning_rate: .003 } } } }
  data_augmentation_options { random_rotation90 {} }
  data_augmentation_options { resize_image { new_height: 4 new_width: 5 method: AREA } }
}
"""
BARE = CLEAN.removeprefix("train_config {").removesuffix("}\n")


def as_json(**options):
    return json_format.MessageToJson(text_format.Parse(BARE, train_pb2.TrainConfig()), **options)


@pytest.mark.parametrize(
    "data",
    [
        BARE.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", ' # caf\xe9 { " \r').encode("latin-1"),
        ("// a { b\n/* c\n } */" + CLEAN.replace(": ", ":\xa0\t").replace("8\n", "8;\n")).encode(),
        (
            'model { ssd { x: [1, 2] y: "}" z < a: B > } }\n' + CLEAN + "eval_config: { n: 1 } eval_input_reader {}"
        ).encode(),
        as_json().encode(),
        as_json(preserving_proto_field_name=True).encode("utf-16"),
        f'// note\r\n{{"model": {{"ssd": [1]}}, "trainConfig": {as_json()}}}'.encode("utf-8-sig"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, data):
    (tmp_path / "r").write_bytes(data)
    recipe = recipe_of(files.read(tmp_path / "r"))
    assert recipe.fields == recipe_of(CLEAN).fields
    assert (recipe["batch_size"], recipe.optimizer["lr"], recipe["freeze_variables"]) == (8, 0.003, ["conv#1//"])


def step(text):
    return f"data_augmentation_options {{ {text} }}"


@pytest.mark.parametrize(
    ("text", "code", "mention"),
    [
        (
            CLEAN.replace("batch_size", "bach_size"),
            "invalid_recipe",
            "line 2: .*'bach_size'.*'batch_size'",
        ),
        (CLEAN.replace("new_width", "new_with"), "invalid_recipe", "line 6: .*'new_width'"),
        (as_json().replace("newWidth", "newWith"), "invalid_recipe", "line 10: .*'newWith'.*'new_width'"),
        (CLEAN.replace("train_config", "trian_config"), "invalid_recipe", "line 1: .*'train_config'"),
        (CLEAN.replace("batch_size", "Batch_Size"), "invalid_recipe", "line 2: .*Batch_Size.*batch_size"),
        (CLEAN + "num_steps: 5", "invalid_recipe", "line 8: .*train_config"),
        ("model {}", "invalid_recipe", "train_config"),
        (CLEAN.replace(": 8", ": 8.5"), "invalid_recipe", "line 2: .*8.5"),
        (as_json().replace(": 8", ': "x"'), "invalid_recipe", "line 2: batchSize"),
        (as_json().replace(": 8,", ": 8"), "invalid_recipe", "line 3: .*JSON"),
        (CLEAN.replace(": 8", ": 8 batch_size: 9"), "invalid_recipe", "line 2: batch_size"),
        (CLEAN.replace(": 8", ": 0"), "invalid_recipe", "batch_size.* 0"),
        (CLEAN[:-2], "invalid_recipe", "line 1: .*{"),
        (CLEAN.replace('"', "\u201c"), "invalid_recipe", "line 3: "),
        ("# nothing", "invalid_recipe", ""),
        ("\0\1", "invalid_recipe", ""),
        ("optimizer {}", "invalid_optimizer", "rms_prop_optimizer"),
        ("optimizer { adam_optimizer {} }", "invalid_optimizer", "constant_learning_rate"),
        (
            "optimizer { adam_optimizer { learning_rate { manual_step_learning_rate {} } } }",
            "invalid_optimizer",
            "manual_step_learning_rate",
        ),
        ("gradient_clipping_by_norm: nan", "invalid_recipe", "nan"),
        ('freeze_variables: "*.bias"', "invalid_value", r"\*\.bias"),
        ('freeze_variables: "(.*)*x"', "limit_exceeded", r"\(\.\*\)\*x"),
        (step("autoaugment_image {}"), "invalid_recipe", "autoaugment_image"),
        (step("random_horizontal_flip {} rgb_to_gray {}"), "invalid_recipe", "data_augmentation_options"),
        (step("random_horizontal_flip { probability: 2 }"), "invalid_recipe", "probability.* 2"),
        (step("resize_image { new_height: 99999 new_width: 1 }"), "invalid_recipe", "new_height"),
        (step("random_pad_image { min_image_height: 5 }"), "invalid_recipe", "min_image_height"),
        (step("random_distort_color { color_ordering: 2 }"), "invalid_recipe", "color_ordering"),
        (
            "adam {} learning_rate { constant: 0.1 }",
            "invalid_optimizer",
            "epsilon.*adam",
        ),
        ("adagrad {}", "invalid_optimizer", "learning_rate"),
        ("mdl_adagrad_light { l2: 1 mdl_regularize: true }", "invalid_optimizer", "mdl_adagrad_light"),
        ('user_defined_program { program { name: "x" computations {} } }', "invalid_recipe", "XLA.*UserDefined"),
        ("user_defined_program {}", "invalid_optimizer", "XLA"),
    ],
)
def test_what_is_wrong_is_named(text, code, mention):
    with refused(code, mention):
        explain(text, "r")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a {" * 300_000, r"\b32\b"),
        ('{"a":' * 99_999, r"\b32\b"),
        ("#" * 2**21, "1 MiB"),
        ("a " * 400_000, "50,000"),
    ],
    ids=["text", "json", "bytes", "words"],
)
def test_limits(tmp_path, text, limit):
    (tmp_path / "r").write_text(text)
    with refused("limit_exceeded", limit):
        explain(files.read(tmp_path / "r"), "r")
    with refused("limit_exceeded", limit):
        parse(text, "r")


def test_damaged_files_are_read_or_refused():
    chance = random.Random(0)
    outcomes = set()
    pieces = [
        *"{}[]<>:,;\"'#\\-.\n",
        "nan",
        "inf",
        "-1",
        "1e99",
        "9" * 30,
        "null",
        "true",
        "optimizer",
        "\ud800",
        "é",
        " ",
    ]
    ftrl = "ftrl { l1: 1 } learning_rate { dynamic { tag: 1 } } clipping_limits { lower { value: -1 } }"
    for _ in range(3000):
        text = chance.choice([CLEAN, as_json(), ftrl])
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(pieces) + text[at + chance.choice([0, 1, 4]) :]
        try:
            found = explain(text, "r")
        except Refused:
            outcomes.add("refused")
        else:
            outcomes.add(found.kind)
            json.dumps(found.fields, allow_nan=False)
            if found.kind == "TrainConfig" and (fields := parse(text, "r").fields):
                assert parse(as_text(fields), "r").fields == fields
    assert outcomes == {"refused", "TrainConfig", "OptimizationParameters"}


def test_later_fields_are_accepted_and_those_without_effect_reported():
    found = explain(
        "keep_checkpoint_every_n_hours: 0.5 use_bfloat16: true summarize_gradients: true replicas_to_aggregate: 4 "
        "retain_original_images: true use_multiclass_scores: true fine_tune_checkpoint_version: V2 "
        "run_fine_tune_checkpoint_dummy_computation: false update_trainable_variables: 'head' startup_delay_steps: 3",
        "r",
    )
    assert found.fields["keep_checkpoint_every_n_hours"] == 0.5 and "head" in found.effects["trains only"]
    assert len(found.no_effect) == 8 and "sync_replicas" in found.no_effect["replicas_to_aggregate"]


def test_the_message_is_taken_literally_and_a_name_gets_defaults():
    message = optimization_parameters_pb2.OptimizationParameters(
        learning_rate={"constant": 0.05},
        adam={"beta2": 0.9, "epsilon": 0.001},
        clipping_limits={"upper": {"value": 0}},
        gradient_clipping_limits={"lower": {"value": -0.4}},
        weight_decay_factor=0.02,
        simulated_quantization={
            "enabled": True,
            "num_buckets": 5,
            "clipping_limits": {"lower": {"value": -1}, "upper": {"value": 1}},
        },
        hot_id_replication_configuration={"status": "ENABLED"},
        low_dimensional_packing_status="ENABLED",
    )
    for text in (str(message), json_format.MessageToJson(message)):
        group, no_effect = optimizer_choice.from_file(parse(text, "r"), "r", {})
        assert (group["lr"], group["beta1"], group["bias_correction"], group["weight_decay_factor"]) == (
            0.05,
            0,
            False,
            0.02,
        )
        assert (group["clipping_limits"], group["gradient_clipping_limits"]) == ((None, 0), (-0.4, None))
        assert group["simulated_quantization"] == (-1, 1, 5)
        assert set(no_effect) == {"hot_id_replication_configuration", "low_dimensional_packing_status"}
    group = optimizer_choice.by_name("Adam", {"LR": "0.5", "clipping-limits": "-1,none", "velocities": "2"}).group
    assert (group["lr"], group["beta1"], group["bias_correction"]) == (0.5, 0.9, True)
    assert (group["clipping_limits"], group["initial_slots"]["velocities"]) == ((-1, None), 2)
    with refused("no_such_optimizer", "'ftrl'", kind=UsageError):
        optimizer_arguments.optimizer("ftlr", {})


def test_patterns_match_from_the_start_with_dots_or_slashes():
    names = ["backbone.0.weight", "head.weight", "neck.head.weight"]
    assert patterns.matching("head", names) == ["head.weight"]
    assert patterns.matching("backbone/0|.*k/h", names) == [names[0], names[2]]


def test_config_check_needs_no_torch_and_no_server():
    path = ROOT / "wlab/examples/boxes.config"
    result = command("config", "check", path, env={"PYTHONPROFILEIMPORTTIME": "1"}, fresh=True)
    assert result.returncode == 0 and "1,000" in result.stdout and " torch" not in result.stderr
    assert json.loads(command("config", "check", path, "--json").stdout)["fields"]["num_steps"] == 1000
    assert [command("config", "check", bad).returncode for bad in (ROOT / "README.md", "missing")] == [1, 2]


@pytest.mark.skipif(not SHARED.is_dir(), reason="the reference files in ../shared are absent")
def test_train_config_has_the_fields_of_the_original(tmp_path):
    folder = tmp_path / "object_detection/protos"
    folder.mkdir(parents=True)
    for name in ("optimizer.proto", "preprocessor.proto"):
        (folder / name).write_text((ROOT / "proto" / name).read_text())
    assert not protoc.main(["", f"-I{tmp_path}", f"-I{SHARED}/protocols", f"-o{tmp_path}/set", "train.proto"])
    (original,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file[0].message_type
    train_pb2.TrainConfig.DESCRIPTOR.CopyToProto(ours := descriptor_pb2.DescriptorProto())
    for field in (*original.field, *ours.field):
        field.ClearField("json_name")
    assert len(original.field) == 21 and list(original.field) == list(ours.field)[:21]


def test_check_says_that_tensorflow_2_clips_by_the_global_norm():
    for version, warned in (("", False), ("fine_tune_checkpoint_version: V2", True)):
        found = explain(f"gradient_clipping_by_norm: 10 {version}", "a.config")
        assert "TensorFlow 2" in found.effects["clipping"] and "--global-clip" in found.effects["clipping"]
        assert any("--global-clip" in warning for warning in found.warnings) == warned
