"""What a run was started from, and whether a later start is the same run."""

import platform
from typing import Any

import torch

import wlab
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.storage.run_folder import Folder
from wlab.surgery.layers import unwrap

_SOFT = {"file": "the model file has changed", "seed": "the seed was {old}, and is now {new}"}
_HARD = {
    "shapes": "the model's shapes differ ({detail})",
    "train_samples": "the training data had {old} samples, and now has {new}",
    "eval_samples": "the evaluation data had {old} samples, and now has {new}",
    "optimizer": "the optimizer was {old}, and is now {new}",
    "scheduler": "the scheduler was {old}, and is now {new}",
    "loop": "the training loop was {old}, and is now {new}",
}
SERVED, OWN_LOOP = "wlab's", "a script's own"  # stored in fingerprints, so they cannot be reworded


def fingerprint(digest: str, state: State, loop: str) -> dict[str, Any]:
    model, optimizer, scheduler = unwrap(state.task.model), state.optimizer, state.schedule.scheduler
    groups = "+".join(str(len(group["params"])) for group in optimizer.param_groups)
    return {
        "file": digest,
        "seed": state.seed,
        "shapes": {name: list(t.shape) for name, t in (*model.named_parameters(), *model.named_buffers())},
        "train_samples": state.train.source.size,
        "eval_samples": state.samples["eval"].source.size if "eval" in state.samples else "no",
        "optimizer": f"{type(optimizer).__name__} over {groups} tensors",
        "scheduler": "none" if scheduler is None else type(scheduler).__name__,
        "loop": loop,
    }


def require_match(old: dict[str, Any], new: dict[str, Any], folder: Folder, state: State, *, resume: bool) -> None:
    old = {"loop": SERVED} | old
    name = next((n for n in old["shapes"] | new["shapes"] if old["shapes"].get(n) != new["shapes"].get(n)), "")
    detail = f"{name} was {old['shapes'].get(name, 'absent')}, and is now {new['shapes'].get(name, 'absent')}"
    hard, soft = (
        [text.format(old=old[key], new=new[key], detail=detail) for key, text in kind.items() if old[key] != new[key]]
        for kind in (_HARD, _SOFT)
    )
    if stream := state.train.source.stream:
        soft.append(f"the training data is {stream}, which cannot be resumed exactly")
    if hard and new["loop"] == OWN_LOOP:
        raise Refused(
            f"The run in {folder.path} cannot be resumed: {'; '.join(hard)}. Start without resuming.",
            code="run_incompatible",
        )
    if hard or (soft and not resume):
        ways = "--fresh to move it aside and start again" + ", or --resume to go on with it regardless" * (not hard)
        code = "run_incompatible" if hard else "run_changed"
        raise Refused(f"{folder.path} holds an earlier run, but {'; '.join(hard + soft)}. Use {ways}.", code=code)


def environment(device: torch.device, ranks: int) -> dict[str, Any]:
    return {
        "wlab": wlab.__version__,
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "device": device.type,
        "machine": platform.node(),
        "ranks": ranks,
    }


def environment_changes(old: dict[str, Any], device: torch.device, ranks: int = 1) -> list[str]:
    if torch.get_num_threads() != old["threads"]:
        torch.set_num_threads(old["threads"])  # sums are split by thread, so the count decides the bits
    old, new = {"ranks": 1} | old, environment(device, ranks)
    return [
        f"The run began with {key} {old[key]} and now has {new[key]}, so its bits may differ from an unbroken run's."
        for key in ("torch", "device", "machine", "ranks")
        if old[key] != new[key]
    ]
