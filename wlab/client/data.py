"""The client's methods for samples."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from wlab.client import replies, results
from wlab.client.calls import Calls, Paging, Safeguards, Typed, build, checked, query_of
from wlab.client.id_lists import Ids
from wlab.client.results import Page, Reply, Sample, SampleRecord, Suspect, Suspects
from wlab.errors import UsageError
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.text import Note, count, ranges_to_end

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MOST_OF_A_CLASS = 0.75  # that suspects may take from it


class Data(Calls):
    def samples(
        self, origin: str = "train", *, step: int | None = None, **paging: Unpack[Paging]
    ) -> Page[SampleRecord]:
        """With `step`, only the samples of that recent step, with the loss and the prediction that they had in it."""
        request = build(pb.SamplesRequest, origin=origin, step=step, query=query_of(paging, neurons=False))
        return replies.read_table(SampleRecord, self._call("GetSamples", request, pb.Table))

    def sample(self, id: int, origin: str = "train") -> Sample:
        reply = self._call("GetSample", build(pb.SampleRequest, origin=origin, id=id), pb.Sample)
        text = replies.read_text(reply.text) if reply.HasField("text") else None
        return replies.read(Sample, reply, record=replies.read_table(SampleRecord, reply.record)[0], text=text)

    def texts(self, origin: str = "train", *, limit: int = 10, step: int | None = None) -> results.Texts:
        """A language model's samples whose loss stood out most, or those of a recent `step`, with each token's loss."""
        reply = self._call("GetTexts", build(pb.TextsRequest, origin=origin, limit=limit, step=step), pb.Texts)
        found = results.Texts(map(replies.read_text, reply.texts))
        found.notes = list(reply.notes)
        return found

    def suspects(self, *, top: int | None = None, origin: str = "train") -> Suspects:
        """Labels that are more likely wrong than right, most suspect first, or else the `top` ones."""
        request = build(pb.SuspectsRequest, top=top, origin=origin)
        return replies.read_suspects(self._call("GetSuspects", request, pb.Suspects))

    def deny_suspects(
        self, suspects: Suspects | None = None, *, limit: int | None = None, **safeguards: Unpack[Safeguards]
    ) -> Reply:
        """Deny the suspects, or the first `limit`. A class that would lose nearly all of its samples keeps them."""
        found = self.suspects() if suspects is None else suspects
        chosen, notes = _sparing_rare_classes(found, found[:limit])
        reply = self.deny([suspect.id for suspect in chosen], **safeguards)
        return reply._replace(notes=[*reply.notes, *notes])

    def relabel_suspects(
        self,
        suspects: Suspects | None = None,
        *,
        confidence: float = 0.9,
        limit: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """As one edit, give their likely label to the suspects for which it has at least this probability."""
        if not 0 <= confidence <= 1:
            raise UsageError(f"The confidence is from 0 to 1, such as 0.9, not {confidence:g}.", code="invalid_value")
        found = self.suspects() if suspects is None else suspects
        sure = [suspect for suspect in found[:limit] if (suspect.confidence or 0) >= confidence]
        chosen, notes = _sparing_rare_classes(found, sure)
        if unsure := len(found[:limit]) - len(sure):
            notes.append(f"It leaves {count(unsure, 'suspect')} whose likely label is less sure than {confidence:g}.")
        fixes = [pb.Fix(id=suspect.id, label=f"number:{suspect.likely_label}") for suspect in chosen]
        reply = self._edit(safeguards, fixes=pb.FixesEdit(fixes=fixes))
        return reply._replace(notes=[*reply.notes, *notes])

    def duplicates(self) -> results.Duplicates:
        """The samples whose input is exactly that of another, group by group. It reads every sample once."""
        reply = self._call("GetDuplicates", pb.DuplicatesRequest(), pb.Duplicates)
        found = results.Duplicates(replies.read(results.Duplicate, member) for member in reply.duplicates)
        found.notes = list(reply.notes)
        return found

    def fixes(self) -> list[results.Fix]:
        """The denials and the relabels that are in force."""
        return [replies.read(results.Fix, fix) for fix in self._call("GetFixes", pb.FixesRequest(), pb.Fixes).fixes]

    def export_fixes(self, path: str | os.PathLike[str]) -> list[results.Fix]:
        """Write them to a CSV file on this machine, and return them. An existing file is replaced."""
        from wlab.client import fixes_file

        fixes_file.write(Path(path).expanduser(), found := self.fixes())
        return found

    def import_fixes(self, path: str | os.PathLike[str], **safeguards: Unpack[Safeguards]) -> Reply:
        """Apply such a file by source, as one edit. The reply's notes list the rows that match nothing."""
        from wlab.client import fixes_file

        fixes = [fix._asdict() for fix in fixes_file.read(Path(path).expanduser())]
        return self._edit(safeguards, fixes=build(pb.FixesEdit, fixes=fixes))

    def relabel(self, id: int, label: int | str, **safeguards: Unpack[Safeguards]) -> Reply:
        """Give a training sample another class, for this run. An int is always a number. The dataset stays."""
        relabel = build(pb.Relabel, sample=id, label=str(label), typed=isinstance(label, str))
        return self._edit(safeguards, relabel=relabel)

    def deny(self, ids: Ids | None = None, *, where: str | None = None, **safeguards: Unpack[Safeguards]) -> Reply:
        """Stop training on these samples."""
        return self._edit_samples(True, ids, where, safeguards)

    def allow(self, ids: Ids | None = None, *, where: str | None = None, **safeguards: Unpack[Safeguards]) -> Reply:
        """Train on denied samples again."""
        return self._edit_samples(False, ids, where, safeguards)

    def _edit_samples(self, deny: bool, ids: Ids | None, where: str | None, safeguards: Safeguards) -> Reply:
        if (ids is None) == (where is None):
            raise UsageError("Choose the samples either by id or by a condition.", code="conflicting_options")
        edit = build(
            pb.SampleEdit,
            deny=deny,
            samples=self._sample_ids(ids),
            where=checked(where, neurons=False),
            typed=isinstance(where, Typed),
        )
        return self._edit(safeguards, samples=edit)


def _sparing_rare_classes(found: Suspects, chosen: Sequence[Suspect]) -> tuple[list[Suspect], list[str]]:
    """A model learns a rare class late, and until then all of its samples look wrong."""
    from wlab.client.formatting import class_name

    taken = Counter(suspect.label for suspect in chosen)
    spared = [c for c in found.classes if taken[c.label] > _MOST_OF_A_CLASS * (c.allowed or c.samples)]
    notes: list[str] = [
        Note(
            f"Class {class_name(c.label, c.name)} is left as it is: {taken[c.label]:,} of its "
            f"{count(c.allowed or c.samples, 'sample')} are suspects, and a rare class looks wrong until it is learnt. "
            f"Look at them: {ranges_to_end(s.id for s in chosen if s.label == c.label)}",
            "class_spared",
        )
        for c in spared
    ]
    labels = {c.label for c in spared}
    return [suspect for suspect in chosen if suspect.label not in labels], notes
