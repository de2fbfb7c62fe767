"""Commands that find faults in the data, and carry their fixes to other runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wlab.cli import tables
from wlab.cli.data import Origin
from wlab.cli.session import DryRun, Session, Yes, client_command, describe, folder_command, say
from wlab.cli.tables import Csv, Limit
from wlab.errors import UsageError

if TYPE_CHECKING:
    from wlab.client.results import Suspect, Suspects

fixes = typer.Typer(
    help="Carry denials and relabels to another run, in a CSV file.\n\n\b\nExample:\n  wlab fixes export fixes.csv",
    no_args_is_help=True,
)
File = Annotated[Path, typer.Argument(metavar="FILE.csv")]


@folder_command
def suspects(
    session: Session,
    origin: Origin = "train",
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="List N samples instead of the estimated number.")
    ] = None,
    limit: Limit = None,
    deny: Annotated[bool, typer.Option("--deny", help="Deny them all, or with --limit those shown.")] = False,
    relabel: Annotated[
        bool,
        typer.Option("--relabel", help="Accept the likely labels that are sure enough, or with --limit those shown."),
    ] = False,
    confidence: Annotated[
        float | None, typer.Option(metavar="P", help="How sure, from 0 to 1, for --relabel. Default: 0.9.")
    ] = None,
    csv: Csv = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """List the labels that are likely wrong, most suspect first.

    They are found from what the run has seen so far. No further training is needed.

    \b
    Example:
      wlab suspects --relabel --confidence 0.8
    """
    from wlab.client.results import Suspect

    if deny and relabel:
        raise UsageError("Give --relabel first, and then --deny for the rest.", code="conflicting_options")
    if (deny or relabel) and origin != "train":
        raise UsageError("Only training samples can be denied or relabelled.", code="conflicting_options")
    if confidence is not None and not relabel:
        raise UsageError("--confidence goes with --relabel.", code="conflicting_options")
    client, reply = session.client, None
    found = client.suspects(top=top, origin=origin)
    chosen = found[: limit or None]
    tables.save_csv(csv, Suspect._fields, chosen)
    if deny:
        reply = client.deny_suspects(found, limit=len(chosen), dry_run=dry_run)
    if relabel:
        sure = 0.9 if confidence is None else confidence
        reply = client.relabel_suspects(found, confidence=sure, limit=len(chosen), dry_run=dry_run)
    session.show(chosen, lambda: _draw_suspects(found, found[:20] if limit is None else chosen))
    if found and not reply and not session.json:
        shows = f"`wlab sample {found[0].id}{'' if origin == 'train' else ' --origin eval'}` shows one."
        corrects = " --relabel corrects the clear ones, --deny leaves them out, and `wlab tui` reviews them one by one."
        session.tell(shows + corrects * (origin == "train"))
    for note in found.notes:
        session.tell(note)
    if reply:
        session.tell(describe(reply))


def _draw_suspects(found: "Suspects", shown: "list[Suspect]") -> None:
    from wlab.client.formatting import class_name, percent, suspects_summary

    if found:
        labels = ((class_name(s.label, s.label_name), class_name(s.likely_label, s.likely_name)) for s in shown)
        rows = [(s.id, *names, percent(s.probability), s.score, s.source) for s, names in zip(shown, labels)]
        tables.with_sources(("id", "label", "likely", "wrong", "score", "source"), rows, left=("label", "likely"))
        say("")
        classes = sorted(found.classes, key=lambda c: -c.suspects)[:20] if len(found.classes) > 20 else found.classes
        counts = [(class_name(c.label, c.name), c.samples, c.suspects, c.likely) for c in classes]
        tables.table(("class", "samples", "suspects", "likely of others"), counts, left=("class",))
    summary = suspects_summary(found)
    if len(shown) < len(found):
        summary += f" The first {'is' if len(shown) == 1 else f'{len(shown)} are'} shown; --limit 0 shows all."
    say(summary, err=True)


@client_command
def duplicates(
    session: Session,
    conflicting: Annotated[bool, typer.Option("--conflicting", help="Only those whose labels differ.")] = False,
    shared: Annotated[bool, typer.Option("--shared", help="Only those shared with the evaluation data.")] = False,
    limit: Limit = None,
    csv: Csv = None,
) -> None:
    """List the samples whose input is exactly that of another. It reads every sample once, while training goes on.

    \b
    Example:
      wlab duplicates --shared
    """
    from wlab.client.formatting import duplicates_summary
    from wlab.client.results import Duplicate

    found = session.client.duplicates()
    chosen = [d for d in found if (d.conflicting or not conflicting) and (d.shared or not shared)][: limit or None]
    tables.save_csv(csv, Duplicate._fields, chosen)

    def draw() -> None:
        shown = chosen[:40] if limit is None else chosen
        if shown:
            rows = [(d.group, d.origin, d.id, d.label, d.conflicting, d.shared, d.source) for d in shown]
            headers = ("group", "origin", "id", "label", "conflicting", "shared", "source")
            tables.with_sources(headers, rows, left=("origin",))
        more = f" The first {len(shown)} samples are shown; --limit 0 shows all." if len(shown) < len(chosen) else ""
        say(duplicates_summary(found) + more, err=True)

    session.show(chosen, draw)
    for note in found.notes:
        session.tell(note)


@fixes.command("export", short_help="Write the denials and the relabels that are in force.")
@folder_command
def export(session: Session, file: File) -> None:
    """Write the denials and the relabels that are in force, each with its sample's source.

    \b
    Example:
      wlab fixes export fixes.csv --run-dir wlab-runs/train
    """
    from wlab.client.formatting import exported_fixes

    found = session.client.export_fixes(file)
    session.show(found, lambda: say(exported_fixes(found, str(file))))


@fixes.command("import", short_help="Apply such a file, as one edit.")
@client_command
def import_(session: Session, file: File, dry_run: DryRun = False, yes: Yes = False) -> None:
    """Apply such a file by source, as one edit, and list the rows that match nothing.

    \b
    Example:
      wlab fixes import fixes.csv
    """
    session.reply(session.client.import_fixes(file, dry_run=dry_run))
