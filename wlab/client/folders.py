"""`wlab.clean`, for the folder of a run that is not live."""

import os
from pathlib import Path

from wlab.client.results import Reply
from wlab.sizes import parse_size
from wlab.storage.cleaning import clean_folder


def clean(run_dir: str | os.PathLike[str], *, budget: int | str | None = None, dry_run: bool = False) -> Reply:
    """Like `Client.clean`, on the folder of a run that has ended.

    print(wlab.clean("wlab-runs/model", budget="2G").values["freed_bytes"])
    """
    cleaned = clean_folder(Path(run_dir), parse_size(budget, "The budget"), dry_run=dry_run)
    return Reply(
        run=Path(run_dir).expanduser().resolve().name,
        step=None,
        message=cleaned.message(dry_run=dry_run),
        changed=bool(cleaned.removed or cleaned.freed),
        dry_run=dry_run,
        notes=[],
        layers=[],
        samples=[],
        checkpoint=None,
        layout_version=None,
        values=cleaned.values(),
        tensors=[],
    )
