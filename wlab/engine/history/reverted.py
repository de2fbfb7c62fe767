"""What a restore or an undo has changed beside the weights, and what it has left as it was."""

import json
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from wlab.engine.edits.reply import Reply
from wlab.engine.edits.settings import tagged
from wlab.engine.training.state import State
from wlab.surgery.copies.best import ReplacedCopies
from wlab.text import Note, ranges

# By the name that the reply uses. Of a text it shows only the first line, and the rest is there to be compared.
Settings = dict[str, float | str]


def settings_of(state: State) -> Settings:
    schedule, rates = state.schedule, [state.network.rates[layer.id] for layer in state.layers]
    settings: Settings = {
        "lr": schedule.rate,
        "lr-scale": "held" if schedule.held else schedule.scale,
        **{f"lr.{tag}": schedule.effective(groups[0]) for tag, groups in tagged(state).items()},
        "batch-size": state.settings.batch_size,
        "step limit": "none" if state.settings.limit is None else state.settings.limit,
        "denials": int(state.train.denied.sum()),
        "relabels": len(state.train.relabels),
        "parameters": state.count_parameters(),
        "a shrink that is under way": "yes" if state.shrink else "no",
    }
    for layer, own in zip(state.layers, rates):
        frozen, scaled = own.frozen | own.frozen_weights | own.frozen_bias, own.factor != 1
        if own.frozen_links is not None:
            frozen = frozen | own.frozen_links.any(1)
        if own.link_factor is not None:
            scaled = scaled | (own.link_factor != 1).any(1)
        if frozen.any():
            kinds = [np.flatnonzero(mask).tolist() for mask in (own.frozen, own.frozen_weights, own.frozen_bias)]
            settings[f"frozen neurons of layer {layer.id}"] = f"{ranges(np.flatnonzero(frozen).tolist())}\n{kinds}"
        if scaled.any():
            ids, factors = ranges(np.flatnonzero(scaled).tolist()), own.factor[scaled].tolist()
            settings[f"neurons of layer {layer.id} with a learning rate factor"] = f"{ids}\n{factors}"
    if state.has("optimizers"):
        groups = state.optimizers.groups
        names = [type(state.optimizers.own).__name__] * schedule.own_trains + [group["rule"] for group in groups]
        own_settings = [{k: v for k, v in group.items() if k not in ("params", "lr", "step")} for group in groups]
        settings["optimizer"] = f"{' and '.join(names)}\n{json.dumps(own_settings, default=str, sort_keys=True)}"
    if state.has("recipe") and (recipe := state.recipe.state_dict()):
        settings["recipe"] = f"a recipe\n{recipe}"
    return settings


def describe_changes(reply: Reply, before: Settings, after: Settings) -> None:
    """Add a note that lists what differs, and the numbers among that to the reply's values."""
    changes = []
    for name in before | after:
        old, new = before.get(name, "none"), after.get(name, "none")
        if old == new:
            continue
        changes.append(name if _words(old) == _words(new) else f"{name} {_words(old)} -> {_words(new)}")
        if name in ("lr", "lr-scale", "batch-size") and not isinstance(old, str) and not isinstance(new, str):
            key = name.replace("-", "_")
            reply.values |= {f"{key}_before": old, key: new}
    if changes:
        reply.notes.insert(0, Note(f"That changes: {'; '.join(changes)}.", "settings_changed"))


def from_an_earlier_loop(state: State, saved_step: int) -> list[str]:
    """`saved_step` is that of the state which is loaded, ahead of any retraining."""
    if saved_step > state.loop_began_at:
        return []
    text = (
        f"The result is not exact. It starts from step {saved_step:,}, and the script entered its present loop over "
        f"`run.batches` after step {state.loop_began_at:,}. The code between its loops does not run again. "
        "Use one loop, with `after_epoch`."
    )
    return [Note(text, "not_exact")]


def not_rewound(state: State) -> list[str]:
    if state.can_rewind_data:
        return []
    if state.has("position"):
        return [Note(f"The training data is {state.train.source.stream}, which is not rewound.", "not_rewound")]
    schedule = "" if state.schedule.is_saved else ", learning rate schedule"
    text = f"The script goes on with its next batch. Its counters, data order{schedule} and RNG state are not rewound."
    return [Note(text, "not_rewound")]


def sparing_best_copies(state: State, replaced: ReplacedCopies) -> AbstractContextManager[None]:
    """Wraps a load that goes back. In a script whose variables stay as they are, so do its best weights."""
    if state.can_repeat_steps or not state.has("network"):
        return nullcontext()
    return state.network.best_copies.going_back(replaced)


def _words(value: float | str) -> str:
    if isinstance(value, str):
        return value.partition("\n")[0]
    return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
