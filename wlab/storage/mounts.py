"""Whether a folder is on a local disk. SQLite's WAL mode needs shared memory, which no other kind is sure to give."""

import os
import re
import sys
from pathlib import Path

_LOCAL = frozenset(
    "ext2 ext3 ext4 xfs btrfs zfs f2fs bcachefs jfs reiserfs nilfs2 tmpfs ramfs rootfs overlay ntfs3 "
    "apfs hfs ufs".split()
)


def is_local(path: Path) -> bool:
    return file_system(path.resolve(), _mounts()) in _LOCAL


def file_system(path: Path, mounts: list[tuple[str, str]]) -> str | None:
    """`mounts` has places and kinds, in the order of mounting. A later mount hides those at and below its place."""
    inside = [(Path(place), kind) for place, kind in mounts if path.is_relative_to(place)]
    found: tuple[Path, str] | None = None
    for place, kind in inside:
        # A container's table may list its root after the mounts that are on it.
        if found is None or place != Path("/") or found[0] == place:
            found = place, kind
    return found[1] if found else None


def parse(table: str) -> list[tuple[str, str]]:
    """The places and kinds in the text of /proc/mounts, which has octal escapes for spaces and the like."""
    rows = [fields for line in table.split("\n") if len(fields := line.split(" ")) > 2]
    return [(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), row[1]), row[2]) for row in rows]


def _mounts() -> list[tuple[str, str]]:
    try:
        if sys.platform == "darwin":
            with os.popen("/sbin/mount") as listing:
                return re.findall(r" on (/.*) \((\w+)", listing.read())
        return parse(Path("/proc/mounts").read_text(errors="surrogateescape"))
    except OSError:
        return []
