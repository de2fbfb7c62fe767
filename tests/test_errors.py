"""Every error has a documented code, which reaches the exception and the JSON."""

import ast
import json
import pickle
import re
from pathlib import Path

from harness import MLP, ROOT, command, refused

import wlab

NODES = [
    (path, node) for path in Path(wlab.__file__).parent.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
]


def strings_in(node):
    return {inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant) and isinstance(inner.value, str)}


def test_every_error_in_the_source_is_given_a_code():
    kinds = ("WlabError", "Refused", "UsageError", "NoServer")
    made = [
        (path, node) for path, node in NODES if isinstance(node, ast.Call) and getattr(node.func, "id", "") in kinds
    ]
    assert len(made) > 300
    assert [f"{path}:{node.lineno}" for path, node in made if "code" not in [k.arg for k in node.keywords]] == []


def test_the_codes_in_the_source_are_those_in_the_manual():
    used = set()
    for _, node in NODES:
        if isinstance(node, ast.keyword) and node.arg == "code":
            used |= strings_in(node.value) - {"code"}
        elif isinstance(node, ast.Assign) and "code" in re.findall(r"\w+", ast.unparse(node.targets[0])):
            literal = isinstance(node.value, ast.Constant | ast.Tuple | ast.IfExp)
            used |= {text for text in strings_in(node.value) if literal and re.fullmatch("[a-z][a-z_]+", text)}
    rows = re.findall(r"^\| (`[a-z_`, ]+`) \|", (ROOT / "docs" / "errors.md").read_text(), re.M)
    assert used == set(re.findall(r"\w+", " ".join(rows)))


def test_a_code_reaches_the_exception_and_the_json(serve):
    run = serve(MLP)
    for call, code in (
        (lambda: run.freeze(9), "no_such_layer"),
        (lambda: run.freeze(0, layout_version=7), "layout_changed"),
        (lambda: run.tensor("nothing"), "no_such_module"),
        (lambda: run.try_edit(lambda run: run.freeze(0, [99])), "no_such_neuron"),
    ):
        with refused(code) as caught:
            call()
        assert pickle.loads(pickle.dumps(caught.value)).code == code
    for words, code, status in (
        (("freeze", "--layer", 9, "--server", run.address), "no_such_layer", 1),
        (("deny", "5-2", "--server", run.address), "invalid_value", 2),
    ):
        document = json.loads(command(*words, "--json").stdout)
        assert (document["code"], document["exit_status"], bool(document["error"])) == (code, status, True)
    run.close()
    assert json.loads(command("status", "--server", run.address, "--json").stdout)["code"] == "no_server"
    assert wlab.Refused("made by a program of the last release").code == "refused"
