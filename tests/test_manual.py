"""The manual: its examples print what it shows, its links lead somewhere, and its public names are the package's."""

import csv
import inspect
import json
import math
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import wlab

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

sys.path.append(str(ROOT / "scripts"))  # the servers that it forks import it by name
import update_guides  # noqa: E402


def answer(command):
    status, _ = update_guides.call([*shlex.split(command), "--json"], file := Path("answer.json"))
    assert status == 0
    return json.loads(file.read_text())


def attach(page):
    page.run_until("wlab stop")
    with wlab.connect() as run:
        assert (run.status().step, run.layers()[0].neurons) == (200, 24)
        assert run.status().lr == pytest.approx(3e-4)
    page.finish()
    assert answer("wlab checkpoints --run-dir wlab-runs/train")[-1]["step"] == 200


def dead_neurons(page):
    page.run_until("wlab reinit")
    with wlab.connect() as run:
        dead = {neuron.id for neuron in run.neurons(3, where="dead")}
        page.finish()
        assert len(dead) == 6
        assert dead <= {neuron.id for neuron in run.neurons(3, where="not dead and trigger_rate > 0")}


def find_a_mistake(page):
    page.finish()
    assert [finding["kind"] for finding in answer("wlab doctor")] == ["gradients_not_cleared", "softmax_twice"]


def rescue(page):
    page.run_until("wlab restore")
    with wlab.connect() as run:
        assert run.status().metrics["train-loss"] > 100
        page.finish()
        assert [firing.samples for firing in run.firings()] == [[2000], [4000]]
        assert run.status().metrics["train-loss"] < 1


def fsdp(page):
    page.run_until("torchrun")
    page.run_until("wlab prune")
    with wlab.connect() as run:
        whole = run.weights(0).weights
        page.run_until("wlab grow")
        assert run.weights(0).weights == whole[5:]
    page.run_until("wlab neurons")
    with wlab.connect() as run:
        assert [layer.neurons for layer in run.layers()] == [20, 19, 3] and run.weights(0).weights == whole[5:]
        page.run_until("wlab stop")
        kept = [new == old for new, old in zip(run.weights(0).weights, whole[5:])]
    assert [neuron for neuron, same in enumerate(kept) if same] == [7, 8]
    assert load_file("model.safetensors")["0.weight"].tolist() == whole


def nan(page):
    page.run_until("wlab deny")
    with wlab.connect() as run:
        fault = run.status().fault
        assert (fault.module, fault.samples) == ("0", [77])
        page.finish()
        status = run.status()
    assert (status.fault, status.step) == (None, fault.step - 1 + 20)
    assert math.isfinite(status.metrics["train-loss"])


def shrink(page):
    page.finish()
    import onnxruntime

    scores = onnxruntime.InferenceSession("small.onnx").run(None, {"x": np.zeros((7, 1, 8, 8), np.float32)})[0]
    assert scores.shape == (7, 10) and sum(layer["flops"] for layer in answer("wlab layers")) < 0.33 * 636_864
    assert answer("wlab eval")["values"]["eval-acc"] > 93


def ssh(page):
    page.run_until("wlab status")
    with pytest.raises(wlab.WlabError), wlab.connect(token="another-word") as stranger:
        stranger.status()
    page.finish()
    assert "conv1.weight" in load_file("model.safetensors")
    assert [saved["kind"] for saved in answer("wlab history --run-dir wlab-runs/demo")["checkpoints"]] == ["start"]


def wrong_labels(page):
    page.finish()
    first, second = (run["metrics"]["eval-acc"] for run in answer("wlab compare first second"))
    assert second > first + 2
    relabelled = [row for row in csv.DictReader(Path("fixes.csv").read_text().splitlines()) if row["label"]]
    assert len(relabelled) > 150 and sum(int(Path(row["source"]).stem) % 4 > 0 for row in relabelled) < 30


# Each runs its guide, and checks by values that the guide does what its title says.
CHECKS = (attach, dead_neurons, find_a_mistake, fsdp, nan, rescue, shrink, ssh, wrong_labels)
PROMISES = {check.__name__.replace("_", "-"): check for check in CHECKS}


@pytest.mark.parametrize("path", update_guides.pages(), ids=lambda path: path.stem)
def test_a_page_shows_what_its_examples_print(path):
    with update_guides.opened(path) as page:
        if path.parent.name == "guides":
            PROMISES[path.stem](page)
        page.finish()
    stale = [f"$ {line}\nThe page has:\n{old}It now prints:\n{new}" for line, old, new in page.differences()]
    assert not stale, "\n".join(["Run `python scripts/update_guides.py`.", *stale])


def test_outputs_are_compared_by_their_words_alone():
    masked = update_guides.masked
    shown = "10:04:55 Denied 34 samples (11,25-27), -1.2e-08\nid  loss\n────\n 5  0.25\n 9  7\n"
    assert masked(shown) == masked("9:00:01 Denied 1,200 samples (3),\n    +0\nid   loss\n─────\n17  0.125\n")
    assert masked(shown) != masked(shown.replace("Denied", "Allowed"))


def test_the_commands_that_are_not_run_exist_with_their_options():
    blocks = [block for page in PAGES for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S)]
    for line in re.findall(r"^wlab .*", "".join(blocks), re.M):
        words = shlex.split(re.sub(r"[][]", "", line), comments=True)
        name = 3 if words[1] in ("config", "fixes", "optimizer", "rule", "watch") else 2
        status, output = update_guides.call([*words[:name], "--help", *words[name:]])
        assert status == 0, (line, output)


def test_the_command_reference_is_current():
    script = runpy.run_path(ROOT / "scripts" / "generate_reference.py")
    assert script["PAGE"].read_text() == script["page"](), "Run `make reference`."


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], anchor


def test_every_public_name_is_in_the_manual():
    from wlab import optim
    from wlab.integrations.attachment import Attachment

    manual = "".join(page.read_text() for page in PAGES if page.name != "commands.md")
    methods = [name for kind in (wlab.Client, Attachment) for name, _ in inspect.getmembers(kind) if name[0] != "_"]
    names = [*wlab.__all__, *optim.__all__, *methods]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []
