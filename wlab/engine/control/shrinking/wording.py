"""What a shrink says about its rounds, its outcome, and the layers that it has left alone."""

import math

from wlab.engine.edits.reply import Reply
from wlab.engine.training.shrink_goal import ShrinkGoal
from wlab.engine.training.state import State
from wlab.surgery.reshaping.plan import why_fixed
from wlab.surgery.tracing.tracer import OUTPUT
from wlab.text import Note, count, plural, ranges

_MAX_REASONS = 3
_NOTICEABLE_DROP = 1.0  # in points of accuracy
_NOTICEABLE_WAITING = 0.2  # of the time of the passes that were timed


def share_of(goal: ShrinkGoal, size: float) -> str:
    return f"{100 * size / goal.start_size:.3g}% of its {'FLOPs' if goal.measure == 'flops' else 'parameters'}"


def round_done(goal: ShrinkGoal, size: float, *, is_first: bool) -> str:
    if not is_first:
        return f"Shrank the model further, to {share_of(goal, size)}."
    over = count(goal.steps, "step")
    first = f"{100 * size / goal.start_size:.3g}%"
    return f"Began to shrink the model to {share_of(goal, goal.final_size)} over {over}, with a first round to {first}."


def outcome(state: State, goal: ShrinkGoal, size: float, after: dict[str, float], *, too_costly: bool) -> Reply:
    """`after` has the figures that were measured on the smaller model."""
    waiting = max(goal.before.get("inference_waiting", 0), after.get("inference_waiting", 0))
    after = {name: value for name, value in after.items() if name != "inference_waiting"}
    before = {name: value for name, value in goal.before.items() if name in after or name in ("flops", "parameters")}
    reply = Reply(values={f"{name}_before": value for name, value in before.items()} | after)
    steps = min(goal.steps, state.step - goal.start_step) if too_costly else goal.steps  # the run has gone back
    over = f", over {count(steps, 'step')}" if steps else ""
    reply.describe("Shrank", "shrink", f"the model to {share_of(goal, size)}{over}.")
    if too_costly:
        limit = f"more than {goal.max_drop:g} {plural(1 if goal.max_drop == 1 else 2, 'point')} of accuracy"
        more = "More --steps" if goal.steps else "Training with --steps N"
        reply.notes.append(Note(f"A smaller size cost {limit}. {more} may allow one.", "stopped_at_max_drop"))
        if size >= goal.start_size:
            reply.message = reply.dry_run_message = "The model stays as it was."
    elif size > goal.final_size and goal.rounds_done:
        why = "neurons were added or frozen meanwhile, or could not be removed"
        reply.notes.append(Note(f"The goal was {share_of(goal, goal.final_size)}, but {why}.", "size_not_reached"))
    elif size > goal.final_size:
        reply.notes.append(Note("That is as small as it can be made.", "size_not_reached"))
    elif not goal.steps and before.get("accuracy", 0) - after.get("accuracy", 0) > _NOTICEABLE_DROP:
        reply.notes.append("The model has not been trained at this size. Shrinking with --steps N loses less.")
    if waiting > _NOTICEABLE_WAITING and "inference_seconds" in before:
        text = "Other work was competing for the CPU, so the two inference times may not be comparable."
        reply.notes.append(Note(text, "timing_disturbed"))
    reply.notes += [Note(text, "layers_left_alone") for text in _refusals(goal)]
    if goal.steps and not state.schedule.rate:
        reply.notes.append("The learning rate is 0, so steps do not help. Set one with `wlab set lr=X --hold`.")
    return reply


def out_of_reach(state: State, goal: ShrinkGoal, size: float) -> str:
    network, reasons = state.network, _refusals(goal)
    fixed: dict[str, list[int]] = {}
    for layer in network.layers:
        rates, why = network.rates[layer.id], why_fixed(network.graph, layer)
        if layer.id in goal.kept:
            why = "--keep names them"
        elif not why and (rates.frozen.any() or not layer.weight.requires_grad):
            why = "they are frozen"
        if why and (why != OUTPUT or layer is not network.layers[-1]):  # of the last layer, that goes without saying
            fixed.setdefault(why, []).append(layer.id)
    reasons += [f"Neurons of {_layers(ids)} must stay: {why}." for why, ids in list(fixed.items())[:_MAX_REASONS]]
    if goal.multiple and goal.multiple > 1:
        reasons.append(f"No layer can be narrower than --round {goal.multiple}.")
    if size >= goal.start_size:
        return " ".join(["No neuron of this model can be removed.", *reasons])
    smallest = math.ceil(1000 * size / goal.start_size) / 10
    first = f"The model cannot be shrunk to {share_of(goal, goal.final_size)}, so nothing was changed."
    return " ".join([first, f"The smallest size is {smallest:g}%.", *reasons])


def _refusals(goal: ShrinkGoal) -> list[str]:
    by_reason: dict[str, list[int]] = {}
    for name, why in goal.refused.items():
        by_reason.setdefault(why, []).extend(map(int, name.partition("/")[0].split()[0].split(",")))
    return [
        f"Removing neurons from {_layers(ids)} failed: {why}" for why, ids in list(by_reason.items())[:_MAX_REASONS]
    ]


def _layers(ids: list[int]) -> str:
    return f"{plural(len(set(ids)), 'layer')} {ranges(ids)}"
