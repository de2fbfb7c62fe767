"""`wlab clean` on the folder of a run that is not live."""

from contextlib import closing
from pathlib import Path

from wlab.errors import Refused
from wlab.storage import checkpoint_index, headers, queries, shared_tensors
from wlab.storage.database import DatabaseReader, WriteFailed
from wlab.storage.retention import Cleaned, Retention
from wlab.storage.run_folder import Folder, has_run
from wlab.storage.shards import folders
from wlab.storage.writer import Database


def take_folder(path: Path, if_live: str) -> Folder:
    """Lock the folder of an existing run."""
    if not has_run(path.expanduser()):
        DatabaseReader.of(path).close()  # its refusal says where the run may be
    try:
        return Folder(path)
    except Refused as error:
        if error.code != "run_folder_in_use":
            raise
        raise Refused(f"A wlab server is using {path}. {if_live}", code="run_folder_in_use") from None


def newest_whole(folder: Path, checkpoints: list[queries.Checkpoint]) -> queries.Checkpoint | None:
    """The newest one that would load. This reads all of its bytes."""
    for checkpoint in reversed(checkpoints):
        path = headers.path_of(folder, checkpoint.id)
        header = headers.read(path) if headers.matches(path, checkpoint.size, checkpoint.crc32) else None
        if header and folders.first_bad_file(path, header, read=True):
            continue
        if header and all(shared_tensors.load(path, header, name) is not None for name in header.shared):
            return checkpoint
    return None


def clean(retention: Retention, database: Database, budget: int | None, *, dry_run: bool) -> Cleaned:
    try:
        return retention.clean(budget, dry_run=dry_run)
    except OSError as error:
        raise WriteFailed(f"Cannot remove checkpoints from {database.path}: {error.strerror}.") from None


def spared(database: Database) -> list[int]:
    """The checkpoint that the run would resume from, which is not the newest if that one is damaged."""
    path = database.path_to(database.last_id("branches"))
    whole = newest_whole(database.path, queries.checkpoints_on(database, path))
    return [whole.id] if whole else [c.id for c in queries.checkpoints(database)]


def clean_folder(path: Path, budget: int | None, *, dry_run: bool) -> Cleaned:
    with closing(take_folder(path, "Ask that server: give `wlab clean` its --server, and no folder.")) as folder:
        if not checkpoint_index.examine(folder.path):
            raise Refused(f"There is no run in {folder.path}.", code="no_such_run")
        with closing(Database(folder)) as database:
            checkpoint_index.catch_up(database)
            found = (headers.read(headers.path_of(folder.path, n)) for n in reversed(headers.numbers(folder.path)))
            every = next((header.record.get("keep_seconds", 0) for header in found if header), 0)
            current = database.path_to(database.last_id("branches"))
            cleaned = clean(Retention(database, current, every, spared(database)), database, budget, dry_run=dry_run)
            if not dry_run:
                checkpoint_index.remove_partial_files(folder.path)
                database.flush()
            return cleaned
