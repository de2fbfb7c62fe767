"""Adding and removing rules. All that can be checked of a rule is checked when it is added."""

from wlab import rules
from wlab.engine.control import capabilities
from wlab.engine.control.capabilities import Unsupported
from wlab.engine.control.commands import AddRule, RemoveRules
from wlab.engine.control.rules import metrics
from wlab.engine.control.shrinking import rounds
from wlab.engine.edits import changes, skip
from wlab.engine.edits.from_command import request_of
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.requests import Edit, Restore, Shrink, SkipBatch, Undo, signed_by
from wlab.engine.history.restore_target import find_target
from wlab.engine.history.run_history import RunHistory
from wlab.engine.training.state import State
from wlab.errors import Refused
from wlab.surgery.isolation import keeping_graphs_valid
from wlab.surgery.rollback.transaction import Transaction
from wlab.text import count

_MAY_WORK_LATER = ("not_enough_data",)
_COMMANDS = {"rewind": "restore", "checkpoint": "checkpoint"}


def check(
    state: State, unsupported: Unsupported, command: AddRule, recorded: set[str], model_file: str | None
) -> list[str]:
    """Refuse a rule that this run could not carry out. `recorded` has the metrics' names. Returns notes."""
    rule = rules.parse(command.text)
    metrics.require_known(state, rule, recorded, model_file)
    capabilities.require(unsupported, _COMMANDS.get(rule.action, ""))
    if rule.edit is None:
        return []
    request = request_of(rule.edit, command.file_text)
    capabilities.check(unsupported, Edit(request))
    if isinstance(request, SkipBatch):
        skip.check_count(request.batches or 0)
    if isinstance(request, Restore) and min(request.step or 0, request.back or 0) < 0:
        raise Refused("A restore takes a number of steps that is 0 or more.", code="invalid_value")
    if isinstance(request, Shrink):
        rounds.check(state, request)
    if isinstance(request, Restore | Undo | SkipBatch | Shrink):
        return []
    try:
        change = changes.resolve(state, request)
        if state.sharded:  # only an order to all ranks could apply it
            return []
        with keeping_graphs_valid(state.task.model), Transaction() as tx:
            reply = changes.apply(state, tx, change).as_dry_run()
            tx.rollback()
    except Refused as error:
        if error.code not in _MAY_WORK_LATER:
            raise
        return [f"Its edit could not be rehearsed yet. {error}"]
    return [f"If it fired now: {reply.message}"]


def add(history: RunHistory, unsupported: Unsupported, command: AddRule) -> Reply:
    state, rule = history.state, rules.parse(command.text)
    earlier = history.rules.find(rule.text)
    if earlier and earlier.gave_up is None and earlier.file_text == command.file_text:
        reply = Reply(f"That is rule {earlier.id} already. Nothing changed.", changed=False, values={"id": earlier.id})
        return history.stamp(reply)
    model_file = None if state.task.observed else history.database.meta().get("file")
    notes = check(state, unsupported, command, history.metrics_log.names, model_file)
    if rule.edit and (checkpoint := rule.edit.arguments.get("checkpoint")) is not None:
        find_target(history, checkpoint, None)
    added = history.rules.add(rule.text, command.file_text, state.step, from_start=command.from_start)
    state.rules_that_hold -= {added.id}
    message = f"{'Renewed' if earlier else 'Added'} rule {added.id}: {rule.text}"
    history.log("run", signed_by(command.user, message))
    return history.stamp(Reply(message, notes=notes, values={"id": added.id}))


def remove(history: RunHistory, command: RemoveRules) -> Reply:
    known = {stored.id for stored in history.rules.all}
    if unknown := next((f"{i}" for i in command.ids or () if i not in known), None):
        raise Refused(f"There is no rule {unknown}. See `wlab rule list`.", code="no_such_rule")
    ids = known if command.ids is None else set(command.ids)
    if not ids:
        return history.stamp(Reply("There is no rule to remove.", changed=False))
    texts = "; ".join(stored.text for stored in history.rules.all if stored.id in ids)
    history.rules.remove(ids)
    message = f"Removed {count(len(ids), 'rule')}: {texts}"
    history.log("run", signed_by(command.user, message))
    return history.stamp(Reply(message))
