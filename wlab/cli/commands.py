"""Every command, in the groups and the order of `wlab --help` and of docs/commands.md."""

from typing import NamedTuple

from wlab.operations import WEIGHT_COMMANDS


class Command(NamedTuple):
    module: str  # in wlab.cli
    summary: str  # at most 63 characters, so that its line of the help fits 80 columns


def _first_sentence(text: str) -> str:
    return text[: text.index(".") + 1]


COMMANDS = {
    "Start here": {
        "run": Command("start", "Run an unchanged training script, and serve it."),
        "serve": Command("start", "Train the model in a plain PyTorch file, and serve it."),
        "demo": Command("start", "Train on bundled digits, with faults for you to find."),
        "tui": Command("dashboard", "Open the dashboard, on a live run or on run folders."),
        "status": Command("run", "Show the run's state, step, settings and latest metrics."),
        "doctor": Command("doctor", "Say what is wrong with the run, and what would help."),
        "check": Command("doctor", "Run a script for a few steps, and name its mistakes."),
    },
    "Control the run": {
        "pause": Command("run", "Pause after the current step."),
        "resume": Command("run", "Continue training after a pause or a fault."),
        "step": Command("run", "Take N steps or run one module, and stay paused."),
        "eval": Command("run", "Evaluate now."),
        "set": Command("run", "Change the learning rate, the batch size or another setting."),
        "optimizer": Command("recipes", "Show or change the optimizer."),
        "config": Command("recipes", "Check a recipe's file, or show or change the run's recipe."),
        "rule": Command("rules", "Have the run act by itself when a condition holds."),
        "wait": Command("rules", "Wait until something happens in the run, and say what it was."),
        "stop": Command("run", "Save the run and end the server."),
    },
    "Inspect the run and its model": {
        "metrics": Command("curves", "List the run's curves, or plot one."),
        "logs": Command("run", "Show the event log: edits, evaluations, saves, faults."),
        "layers": Command("model", "List the layers, with their size and latest statistics."),
        "neurons": Command("model", "List a layer's neurons and their statistics."),
        "weights": Command("model", "Show neurons' weights."),
    },
    "Edit the model": {
        **{name: Command("edits", _first_sentence(rows[0].help)) for name, rows in WEIGHT_COMMANDS.items()},
        "shrink": Command("shrink", "Remove the least important neurons across the whole model."),
    },
    "Inspect and fix the data": {
        "samples": Command("data", "List samples, each with its last loss and prediction."),
        "sample": Command("sample", "Show one sample, with its label and its prediction."),
        "texts": Command("sample", "Show a language model's worst texts, with each token's loss."),
        "suspects": Command("labels", "List the labels that are likely wrong, most suspect first."),
        "duplicates": Command("labels", "List the samples whose input is exactly that of another."),
        "deny": Command("data", "Stop training on samples."),
        "allow": Command("data", "Train on denied samples again."),
        "relabel": Command("data", "Correct a sample's label for this run."),
        "fixes": Command("labels", "Carry denials and relabels to another run, in a CSV file."),
    },
    "Try an edit, or go back": {
        "try": Command("trial", "Take the same steps with and without an edit, and compare."),
        "undo": Command("history", "Go back to the moment before the last edit."),
        "history": Command("history", "Show the tree of branches, checkpoints and edits."),
        "checkpoint": Command("checkpoints", "Save a checkpoint that is never removed automatically."),
        "checkpoints": Command("checkpoints", "List the checkpoints that can be restored."),
        "restore": Command("checkpoints", "Go back to a checkpoint, or to an earlier step."),
    },
    "Debug a step": {
        "watch": Command("debugging", "Suspend the run when a tensor meets a condition."),
        "tensor": Command("debugging", "Show an activation, a parameter or a gradient."),
        "graph": Command("debugging", "List the modules in the order in which they run."),
        "debug": Command("debugging", "Steer any trainer that speaks debugger.EventListener."),
    },
    "Manage runs": {
        "runs": Command("runs", "List your live and ended runs."),
        "compare": Command("runs", "Compare runs: their figures, their settings and their curves."),
        "export": Command("checkpoints", "Write the model to a file, for use without wlab."),
        "replay": Command("history", "Train a run again, and check that it is bit-identical."),
        "clean": Command("folder", "Free disk space by removing automatic checkpoints."),
        "repair": Command("folder", "Rebuild a run's database from its checkpoint files."),
    },
}
