"""Commands for samples."""

from typing import Annotated

import typer

from wlab.cli import tables
from wlab.cli.session import DryRun, Session, Where, Yes, client_command, folder_command, say
from wlab.cli.tables import Ascending, Csv, Limit, Offset, Sort
from wlab.text import count

Origin = Annotated[str, typer.Option(metavar="train|eval", help="The training or the evaluation data.")]
SampleIds = Annotated[list[str] | None, typer.Argument(metavar="[IDS]...", help="Training samples, as in 1,2,8-15.")]


def _typed(where: str | None) -> str | None:
    from wlab.client.calls import Typed

    return None if where is None else Typed(where)


@folder_command
def samples(
    session: Session,
    origin: Origin = "train",
    step: Annotated[
        int | None, typer.Option(metavar="N", help="Only those of this recent step, with their loss in it.")
    ] = None,
    where: Where = None,
    sort: Sort = "",
    ascending: Ascending = False,
    offset: Offset = 0,
    limit: Limit = None,
    csv: Csv = None,
) -> None:
    """List samples, each with its last loss and prediction.

    \b
    Columns: id, label, prediction, loss, margin, encounters, denied, source.
    --where also takes relabelled, class names, and patterns of sources.

    \b
    Example:
      wlab samples --where "label != prediction" --sort loss
      wlab samples --where "label == cat and source == 'batch2/*'"
      wlab samples --step 1200 --sort loss
    """
    from wlab.client.results import SampleRecord

    paging = tables.paging(sort, ascending, offset, limit, 0 if session.json or csv else 20)
    page = session.client.samples(origin, step=step, where=_typed(where), **paging)
    tables.save_csv(csv, SampleRecord._fields, page)

    def draw() -> None:
        if csv:
            return say(f"Wrote {count(len(page), 'sample')} to {csv}.")
        tables.with_sources(SampleRecord._fields, page)
        tables.footer(page, "samples")

    session.show(page, draw)


@client_command
def deny(
    session: Session, ids: SampleIds = None, where: Where = None, dry_run: DryRun = False, yes: Yes = False
) -> None:
    """Stop training on samples. Those denied earlier stay denied.

    \b
    Example:
      wlab deny --where "loss > 2 and label != prediction"
    """
    session.reply(session.client.deny(" ".join(ids) if ids else None, where=_typed(where), dry_run=dry_run))


@client_command
def allow(
    session: Session, ids: SampleIds = None, where: Where = None, dry_run: DryRun = False, yes: Yes = False
) -> None:
    """Train on denied samples again.

    \b
    Example:
      wlab allow 17,250-260
    """
    session.reply(session.client.allow(" ".join(ids) if ids else None, where=_typed(where), dry_run=dry_run))


@client_command
def relabel(
    session: Session,
    id: Annotated[int, typer.Argument(metavar="ID", help="A training sample.")],
    label: Annotated[
        str, typer.Argument(metavar="LABEL", help="A class's number or name, or name:NAME or number:NUMBER.")
    ],
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Correct a sample's label for this run. Your files are not touched.

    \b
    Example:
      wlab relabel 42 7
    """
    session.reply(session.client.relabel(id, label, dry_run=dry_run))
