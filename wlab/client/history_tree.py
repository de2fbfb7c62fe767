"""A run's history as the lines of a tree. The current branch is the trunk, and what was abandoned hangs off it."""

from collections import defaultdict
from typing import NamedTuple

from wlab.client.results import History, JournalEntry

KINDS = {"snapshot": "before an edit", "head": "the head that was left"}
_DEEPEST = 12


class Node(NamedTuple):
    kind: str  # checkpoint, edit or now
    id: int
    branch: int
    step: int
    text: str
    metrics: dict[str, float]


class Line(NamedTuple):
    node: Node
    depth: int  # 0 on the trunk
    drawing: str


def _describe(entry: JournalEntry, history: History) -> str:
    if entry.kind != "undo":
        return f"edit {entry.id}: {entry.message}"
    # An undo starts a branch that shares its parent's entries up to the one before the undone edit.
    branch = next(branch for branch in history.branches if branch.id == entry.branch)
    return f"undid edit {branch.entry + 1}"


def lines(history: History) -> list[Line]:
    placed = [
        ((c.step, c.entry, c.id), Node("checkpoint", c.id, c.branch, c.step, text, c.metrics))
        for c in history.checkpoints
        for text in [f"checkpoint {c.id} ({KINDS.get(c.kind, c.kind)})"]
    ]
    placed += [
        ((e.step, e.id, 0), Node("edit", e.id, e.branch, e.step, _describe(e, history), e.metrics))
        for e in history.edits
    ]
    head = history.branches[-1]
    step = max([head.step, *(node.step for _, node in placed if node.branch == head.id)])
    placed.append(((step + 1, 0, 0), Node("now", 0, head.id, step, "now", head.metrics)))
    placed.sort(key=lambda item: (item[1].branch, item[0]))
    nodes, chains = [node for _, node in placed], defaultdict(list)
    for i, node in enumerate(nodes):
        chains[node.branch].append(i)

    parents: dict[int, int] = {}  # by index; -1 is the root
    for branch in history.branches:
        shared = (branch.start, branch.entry)
        earlier = [i for i in chains[branch.parent or 0] if placed[i][0][:2] <= shared]
        parents |= zip(chains[branch.id], [earlier[-1] if earlier else -1, *chains[branch.id]])
    newest, children = [node.branch for node in nodes], defaultdict(list)  # the newest branch below each node
    for i in sorted(parents, reverse=True):
        children[parents[i]].append(i)
        if parents[i] >= 0:
            newest[parents[i]] = max(newest[parents[i]], newest[i])

    drawn, stack = [], [(-1, 0, False)]
    while stack:
        i, depth, forks = stack.pop()
        if i >= 0:
            sign = {"checkpoint": "▲", "edit": "◆", "now": "●"}[nodes[i].kind]
            rails = "│ " * (min(depth, _DEEPEST) - forks) + "├─" * forks
            drawn.append(Line(nodes[i], depth, rails + sign))
        for place, child in enumerate(sorted(children[i], key=newest.__getitem__, reverse=True)):
            stack.append((child, depth + bool(place), bool(place)))
    return drawn
