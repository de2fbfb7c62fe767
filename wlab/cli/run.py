"""Commands for the run as a whole."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from wlab.cli.session import DryRun, Session, client_command, folder_command, say
from wlab.errors import UsageError
from wlab.health import CURVES, with_unit
from wlab.text import event_line, printable

if TYPE_CHECKING:
    from wlab.client.results import Status

_LABEL_WIDTH = 11
_METRICS_WIDTH = 87  # so that a line fits in 100 columns


@folder_command
def status(session: Session) -> None:
    """Show the run's state, step, settings and latest metrics.

    \b
    Example:
      wlab status --server 127.0.0.1:50051
    """
    now = session.client.status()
    session.show(now, lambda: say(_describe(now)))


def _metric_lines(metrics: dict[str, float]) -> str:
    """wlab's own metrics come first, and a line is broken only between two metrics."""
    names = sorted(metrics.keys() - {"model-params"}, key=lambda name: (not name.startswith(("train-", "eval-")), name))
    return _lines([f"{printable(name)} {metrics[name]:.4g}" for name in names])


def _health_lines(health: dict[str, float]) -> str:
    names = [name for name in CURVES if name in health and name not in ("lr", "samples-per-second", "tokens-seen")]
    return _lines([f"{name} {with_unit(name, health[name])}" for name in names])


def _lines(items: list[str]) -> str:
    lines: list[str] = []
    for item in items:
        if lines and len(f"{lines[-1]}, {item}") <= _METRICS_WIDTH:
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    return f",\n{'':<{_LABEL_WIDTH}} ".join(lines)


def _describe(now: "Status") -> str:
    from wlab.client.formatting import shrink_progress

    def known(*parts: tuple[str, Any]) -> str:
        return ", ".join(form.format(value) for form, value in parts if value is not None)

    def every(steps: int | None) -> str | None:
        if steps is None:
            return None
        return f"every {steps:,} steps" if steps else "off"

    # A script's own evaluation data is not among the run's samples.
    is_evaluated = any(name.startswith("eval-") for name in (*now.metrics, *now.old_metrics))
    rows = {
        "run": known(("{}", printable(now.run)), ("in {}", now.run_dir)),
        "state": known(
            ("{}", now.state),
            ("by rule {}", now.paused_by_rule),
            ("{:,.0f} samples/s", now.samples_per_second or None),
            ("on {}", now.device),
        ),
        "step": known(
            ("{:,}", now.step), ("{:,} left", now.steps_left), ("epoch {:,}", now.epoch), ("branch {}", now.branch)
        ),
        "shrinking": now.shrink and shrink_progress(now.shrink),
        "metrics": _metric_lines(now.metrics),
        "old": known(("{} (from before an edit of the weights)", _metric_lines(now.old_metrics) or None)),
        "health": _health_lines(now.health),
        "tokens": known(("{:,} seen", now.tokens_seen)),
        "lr": known(
            ("{:.6g}", now.lr),
            ("held", now.lr_held or None),
            ("{:.4g} times the schedule's", None if now.lr_scale == 1 or now.lr_held else now.lr_scale),
        ),
        "batch size": known(("{:,}", now.batch_size)),
        "parameters": known(("{:,}", now.parameters)),
        "samples": known(
            ("{:,} train", now.train_samples),
            ("{:,} denied", now.denied or None),
            ("{:,} relabelled", now.relabelled or None),
            ("{:,} eval", None if is_evaluated and not now.eval_samples else now.eval_samples),
        ),
        "periodic": known(("eval {}", every(now.eval_every)), ("checkpoint {}", every(now.checkpoint_every))),
    }
    lines = [f"{label:<{_LABEL_WIDTH}} {text}" for label, text in rows.items() if text] + now.notes
    if fault := now.fault:
        lines.append("")
        if fault.frames:
            lines.append(fault.frames)
        advice = "`wlab resume --skip` goes on without the batch. Under `wlab serve`, `wlab resume` tries it again."
        if fault.samples:
            advice = f"`wlab deny {','.join(map(str, fault.samples[:20]))}` stops training on these samples. {advice}"
        lines += [fault.message, advice]
    if now.suspension:
        lines += ["", now.suspension.message]
        next_node = " `wlab step --node` runs one module," if now.suspension.node else ""
        lines.append(f"`wlab tensor NAME` shows a tensor,{next_node} and `wlab resume` continues.")
    return "\n".join(lines)


@folder_command
def logs(
    session: Session,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    last: Annotated[int, typer.Option(min=0, metavar="N", help="Begin with the last N events; 0 is all.")] = 0,
) -> None:
    """Show the event log: edits, evaluations, saves, faults.

    \b
    Example:
      wlab logs --last 20 --follow
    """
    events = session.client.events(last=last, follow=follow)
    if session.json and not follow:
        return session.show(list(events), print)
    for event in events:
        session.show(event, lambda: say(event_line(event.time, event.step, event.kind, event.message)))  # noqa: B023


@client_command
def pause(session: Session) -> None:
    """Pause after the current step.

    \b
    Example:
      wlab pause
    """
    session.reply(session.client.pause())


@client_command
def resume(
    session: Session,
    skip: Annotated[bool, typer.Option("--skip", help="Drop the batch that caused the fault.")] = False,
    skip_batches: Annotated[int | None, typer.Option(metavar="N", help="Leave out the next N batches.")] = None,
) -> None:
    """Continue training after a pause or a fault.

    \b
    Example:
      wlab resume --skip
      wlab resume --skip-batches 200
    """
    session.reply(session.client.resume(skip=skip, skip_batches=skip_batches))


@client_command
def step(
    session: Session,
    goal: Annotated[str, typer.Argument(metavar="[N | NAME]", help="How many steps; with --node, a module.")] = "",
    node: Annotated[
        bool,
        typer.Option("--node", help="Suspend after the next module, or the named one; `update` is after backward."),
    ] = False,
) -> None:
    """Take N steps, wait for them, and stay paused. With --node, run one module at a time.

    \b
    Example:
      wlab step 100
      wlab step --node conv2
    """
    if node:
        return session.reply(session.client.step_node(goal))
    if goal and not (goal.isascii() and goal.isdigit() and len(goal) < 17 and int(goal)):
        raise UsageError(
            f"{goal[:40]!r} is not a number of steps. Give 1 or more, or --node to run to a module.",
            code="invalid_value",
        )
    reply = session.client.step(int(goal or 1))
    latest = ", ".join(f"{name} {value:.4g}" for name, value in reply.values.items() if name.startswith("train-"))
    if latest and not session.json:
        reply = reply._replace(notes=[*reply.notes, printable(latest)])
    session.reply(reply)


@client_command
def eval_(
    session: Session,
    origin: Annotated[
        str, typer.Option(metavar="eval|train", help="With train, it scores every training sample.")
    ] = "eval",
) -> None:
    """Evaluate now. This does not affect training.

    In your own loop, it runs on the batches that wlab has seen the script evaluate.

    \b
    Example:
      wlab eval --json
    """
    session.reply(session.client.evaluate(origin))


def _setting_names(incomplete: str) -> list[str]:
    from wlab.parsing import SETTINGS

    return [f"{name}=" for name in SETTINGS if name.startswith(incomplete)]


@client_command
def set_(
    session: Session,
    settings: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="The settings to change.", autocompletion=_setting_names)
    ],
    hold: Annotated[bool, typer.Option("--hold", help="Keep lr at this value, whatever the schedule says.")] = False,
    dry_run: DryRun = False,
) -> None:
    """Change settings of the live run. If one is refused, none is changed.

    \b
    lr                 the current learning rate; a schedule continues from it, unless you add --hold
    lr-scale           the multiplier on the scheduled learning rate; 1 clears it, and a hold
    lr.0, lr.1, ...    the dynamic learning rate with that tag; see `wlab optimizer show`
    batch-size         samples in each step
    eval-every         steps between evaluations; 0 is off
    checkpoint-every   steps between checkpoints; 0 is off
    steps-left         pause after this many more steps; none lifts the limit
    name               the run's name

    \b
    Example:
      wlab set lr=3e-4 batch-size=128
      wlab set lr=1e-3 --hold
    """
    from wlab.parsing import parse_settings

    session.reply(session.client.set(**parse_settings(settings), hold=hold, dry_run=dry_run))


@client_command
def stop(
    session: Session,
    force: Annotated[bool, typer.Option("--force", help="End the server even if the run cannot be saved.")] = False,
) -> None:
    """Save the run and end the server.

    If the run cannot be saved, as on a full disk, it is paused and the server stays up.

    \b
    Example:
      wlab stop
    """
    session.reply(session.client.stop(force=force), undo_hint=False)
