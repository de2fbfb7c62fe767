"""What was released keeps working: its names, flags and JSON keys, its client, and its run folders."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import bits_of_file, command, wait_for

import wlab
from compatibility import inventory, session

RELEASE = "d515848"
HERE = Path(__file__).parent
# The release passes over these.
ADDED_KEYS = {
    "checkpoint header wlab.index",
    "checkpoint header wlab.crc32",
    "meta bucket_bytes",
    "journal reply.last_point",
    *(f"journal reply.values.{name}" for name in ("to_step", "lr_before", "lr_scale_before", "batch_size_before")),
    "derive_seed('seen', _)",
    "derive_seed('seen', 0)",
    "checkpoint /tokens",
    "checkpoint /rules",
    "checkpoint /shrink",
    *(f"checkpoint /neurons/importance{kind}" for kind in ("", "/N", "/N is array")),
    "derive_seed(_, 'shrink', _)",
    "checkpoint /neurons/importance_batches",
    "meta data_reading",
    *(f"meta state_dict_keys{key}" for key in ("", ".tied", ".not_persistent", ".inner_copies")),
    "derive_seed(_, 'view')",
    *(f"checkpoint /samples/train/losses{kind}" for kind in ("", " is array")),
    *(f"checkpoint /samples/{origin}/{key}" for origin in ("train", "eval") for key in ("disputes", "means")),
    *(
        f"checkpoint /samples/{origin}/means/{key}{kind}"
        for origin in ("train", "eval")
        for key in ("count", "early_class", "early_probability", "others", "overturned", "probabilities")
        for kind in ("", " is array")
    ),
    *(f"checkpoint /spikes{key}" for key in ("", "/levels", "/gradients", "/loss", "/norm", "/first_loss", "/size")),
    *(f"meta hyperparameters{key}" for key in ("", ".betas", ".eps", ".weight decay")),
    *(
        f"table layers column {i} {name}"
        for i, name in enumerate(("id", "branch", "step", "last_point", "modules", "data"))
    ),
}


def stored(name):
    return set((HERE / RELEASE / name).read_text().splitlines())


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with the source of the release."""
    archive = subprocess.run(["git", "archive", RELEASE, "wlab"], cwd=HERE.parent.parent, capture_output=True)
    if archive.returncode:
        pytest.skip(f"This copy of the project has no commit {RELEASE}.")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def test_the_public_surface_is_still_there_and_the_stored_keys_are_the_same(tmp_path):
    json_keys = inventory.run_session(tmp_path)
    assert sorted(stored("surface.txt") - inventory.public_surface(json_keys)) == []
    keys = {key.replace("old\t", "") for key in inventory.stored_keys(tmp_path / "run")}
    assert keys == stored("stored_keys.txt") | ADDED_KEYS


def train_on(folder, source):
    """Resume the session's run for some more steps. Returns the last checkpoint's tensors, if the release has them."""
    line = ["serve", *session.SERVE, "--port", "0", "--json", "--steps", "60", "--exit"]
    line.remove("--paused")
    done = command(*line, cwd=folder, source=source)
    assert done.returncode == 0, done.stderr
    last = json.loads(done.stdout.splitlines()[-1])
    assert last["step"] == 60
    tensors = bits_of_file(max(folder.glob("run/checkpoints/*.safetensors")))
    # The release went on gathering evidence about a sample's label after it had been relabelled.
    evidence = {f"samples/train/{name}" for name in ("judged", "margin_sum", "decoy_sum", "rival", "votes")}
    added = {n for n in tensors if f"checkpoint /{re.sub('/[0-9]+', '/N', n)}" in ADDED_KEYS}
    return {n: bits for n, bits in tensors.items() if n not in added | evidence}


def test_a_released_run_resumes_to_the_same_bits_and_the_released_client_drives_this_server(released, tmp_path):
    json_keys = inventory.run_session(tmp_path / "old", server=released, client=released)
    shutil.copytree(tmp_path / "old", tmp_path / "upgraded")
    assert set(json_keys) <= set(inventory.run_session(tmp_path / "new", client=released))
    shutil.copytree(tmp_path / "new", tmp_path / "downgraded")

    expected = train_on(tmp_path / "old", released)
    assert "network/tensors/0.weight" in expected
    assert train_on(tmp_path / "upgraded", None) == expected
    assert train_on(tmp_path / "new", None) == expected
    assert train_on(tmp_path / "downgraded", released) == expected  # a small run stays in format 1
    assert wlab.replay(tmp_path / "upgraded" / "run").same


def test_the_stored_run_folder_opens_and_goes_on(serve, tmp_path):
    """stored/1 is a run of format 1, which was killed after its last edit. It is never written again."""
    shutil.copytree(HERE / "stored" / "1", tmp_path / "a")
    run = serve(eval_every=None)
    wait_for(lambda: run.status().state == "paused")
    now = run.status()
    assert (now.step, now.branch, now.denied, now.relabelled, now.batch_size, now.fault) == (14, 3, 2, 1, 4, None)
    assert [layer.neurons for layer in run.layers()] == [6, 3] and run.neurons(0)[0].frozen
    assert [group.optimizer for group in run.optimizers()] == ["Adam", "adagrad"] and len(run.watchpoints()) == 1
    assert list(run.metrics()["train-loss"]) == list(range(1, 15)) and len(run.history().edits) == 11
    assert run.weights(0, [0]).weights == [[0.5, 0.25, -0.125, 1.0]]
    for checkpoint in run.checkpoints():
        assert run.restore(checkpoint.id).step == checkpoint.step
        run.step(1)
    run.undo()


def test_the_stored_run_folder_of_format_2_opens_and_goes_on(serve, tmp_path):
    """Its checkpoints share a frozen table, one of them with a patch. The file that has the table is mostly zeros."""
    shutil.unpack_archive(HERE / "stored" / "2.tar.gz", tmp_path / "a")
    run = serve(eval_every=None)
    assert run.until("paused").step == 6 and run.neurons(1)[0].frozen
    assert [(c.id, c.kind) for c in run.checkpoints()] == [(1, "start"), (2, "manual"), (3, "manual")]
    for checkpoint, first in ((2, 0.0), (3, 0.5), (1, 0.0)):
        run.restore(checkpoint)
        assert run.weights(0, [1]).weights[0][0] == first
        run.step(1)
