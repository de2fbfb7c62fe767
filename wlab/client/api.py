"""`wlab.connect()` and the client that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from wlab.client import replies, results
from wlab.client.calls import Paging, Safeguards, build, query_of
from wlab.client.channel import Channel
from wlab.client.data import Data
from wlab.client.debugging import Debugging
from wlab.client.id_lists import Ids
from wlab.client.recipes import Recipes
from wlab.client.results import Checkpoint, Event, Layer, Neuron, Page, Reply, Status, Weights
from wlab.client.rules import Rules
from wlab.client.weight_operations import WeightOperations
from wlab.errors import NoServer, Refused, UsageError
from wlab.protocol import wlab_v1_pb2 as pb
from wlab.sizes import parse_size

if TYPE_CHECKING:
    from typing_extensions import Unpack


_STATUS_SECONDS = 30.0


def connect(
    server: str | None = None, *, token: str | None = None, tls_ca: str | os.PathLike[str] | None = None
) -> Client:
    """Return a client for the run at `server`, which is HOST:PORT and defaults to WLAB_SERVER, then 127.0.0.1:50051.

    The token defaults to WLAB_TOKEN. Nothing is sent until the first call. While a run lives that had to move off
    the default port, there is no default address: `Refused` lists the live runs.

        with wlab.connect() as run:
            run.reinit(3, where="dead")
            print(run.step(100).values["train-loss"])
    """
    return Client(Channel(server, token, tls_ca))


class Client(Data, WeightOperations, Debugging, Recipes, Rules):
    """Reads and steers one run. Calls raise `Refused`, `UsageError` or `NoServer`, and may come from any thread.

    A `layer` is an id or a dotted module name, and for an edit also a block, a pattern or a range of ids.
    An edit with no `neurons`, `where` or `heads` covers the whole layer,
    and one whose selection is empty changes nothing.
    """

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    @property
    def address(self) -> str:
        return self._channel.address

    def status(self) -> Status:
        """Answers at once, even in the middle of a step."""
        return replies.read(Status, self._call("GetStatus", pb.StatusRequest(), pb.Status, _STATUS_SECONDS))

    def layers(self, only: int | str | None = None, *, all: bool = False) -> list[Layer]:
        """`only` is a block, a pattern or a range. `all` adds the norms and the other parameters, with the id -1."""
        request = build(pb.LayersRequest, all=all, only=None if only is None else str(only))
        return list(map(replies.read_layer, self._call("GetLayers", request, pb.Layers).layers))

    def layer_history(
        self, statistic: str = "grad_norm", *, start: int | None = None, end: int | None = None, columns: int = 200
    ) -> results.LayerHistory:
        """One statistic of every layer over time. A column that stands for several steps has their largest value."""
        request = build(pb.LayerHistoryRequest, statistic=statistic, start=start, end=end, columns=columns)
        return replies.read_layer_history(self._call("GetLayerHistory", request, pb.LayerHistory))

    def neurons(self, layer: int | str, **paging: Unpack[Paging]) -> Page[Neuron]:
        request = build(pb.NeuronsRequest, layer=str(layer), query=query_of(paging, neurons=True))
        return replies.read_table(Neuron, self._call("GetNeurons", request, pb.Table))

    def weights(self, layer: int | str, neurons: Ids | None = None, *, gradients: bool = False) -> Weights:
        """A flattened row for each neuron; with `gradients`, the last step's gradients in their place."""
        request = build(
            pb.WeightsRequest, layer=str(layer), neurons=self._neuron_ids(layer, neurons), gradients=gradients
        )
        reply = self._call("GetWeights", request, pb.Weights)
        values = list(reply.values)
        width = len(reply.values) // max(1, len(reply.neurons))
        return replies.read(
            Weights, reply, weights=[values[i * width : (i + 1) * width] for i in range(len(reply.neurons))]
        )

    def checkpoints(self) -> list[Checkpoint]:
        reply = self._call("GetCheckpoints", pb.CheckpointsRequest(), pb.Checkpoints)
        return [replies.read(Checkpoint, checkpoint) for checkpoint in reply.checkpoints]

    def events(self, *, last: int = 0, after: int = 0, follow: bool = False) -> Iterator[Event]:
        """The event log: its `last` entries (0 is all) with an id above `after`, and with `follow` those to come."""
        request = build(pb.EventsRequest, last=last, after=after, follow=follow)
        for batch in self._stream("StreamEvents", request, pb.EventBatch):
            yield from (replies.read(Event, event) for event in batch.events)

    def wait(
        self, events: str | Iterable[str] = "fault,rule,end", *, timeout: float | None = None, after: int | None = None
    ) -> results.Waited:
        """Block until one of these happens: fault, rule, finding, hit, pause, eval, checkpoint or end.

        It returns at once if the run is standing still for one of them. With `after`, an event's id, it also looks
        at what has happened since then. After `timeout` seconds it raises `Refused`.
        """
        from wlab.client import waiting

        return waiting.wait(self, waiting.kinds_in(events), timeout, after)

    def history(self) -> results.History:
        """The branches, checkpoints and journal entries, each oldest first."""
        return replies.read(results.History, self._call("GetHistory", pb.HistoryRequest(), pb.History))

    def doctor(self) -> results.Findings:
        """What is wrong with the run, causes first. `notes` says what could not be checked."""
        reply = self._call("GetFindings", pb.FindingsRequest(), pb.Findings)
        findings = results.Findings(replies.read(results.Finding, finding) for finding in reply.findings)
        findings.notes = list(reply.notes)
        return findings

    def metrics(self, *, branch: int | None = None) -> dict[str, dict[int, float]]:
        """Each metric's values by step, along the current branch. With `branch`, only that branch's own steps."""
        curves: dict[str, dict[int, float]] = {}
        for batch in self._stream("StreamMetrics", build(pb.MetricsRequest, branch=branch), pb.MetricBatch):
            if batch.reset:
                curves.clear()
            for series in batch.series:
                curves.setdefault(series.name, {}).update(zip(series.steps, series.values))
        return curves

    def export(
        self, path: str | os.PathLike[str], *, checkpoint: int | None = None, ema: bool | str = False
    ) -> results.Export:
        """Write the model to a `.onnx`, `.pt2`, `.pt` or `.safetensors` file on this machine, replacing any old one.

        `checkpoint` takes the model as it was then. `ema` takes the average of the weights, and may be its name.
        """
        from pathlib import Path

        from wlab.client import files

        target = Path(path).expanduser()
        request = files.export_request(target, checkpoint, ema)
        return files.write(target, self._stream("Export", request, pb.ExportChunk))

    def pause(self) -> Reply:
        return self._control("PAUSE")

    def resume(self, *, skip: bool = False, skip_batches: int | None = None) -> Reply:
        """After a fault this tries the same batch again, or with `skip` drops it.

        With `skip_batches`, it leaves out so many of the next batches, whether or not there is a fault.
        """
        if skip_batches is None:
            return self._control("SKIP" if skip else "RESUME")
        if skip:
            raise UsageError("Give --skip or --skip-batches, not both.", code="conflicting_options")
        return self._control("SKIP_BATCHES", skip_batches)

    def step(self, steps: int = 1) -> Reply:
        """Returns when the steps are done, and leaves the run paused. `values` has the latest metrics."""
        return self._control("STEP", steps)

    def evaluate(self, origin: str = "eval") -> Reply:
        """Run a pass over the evaluation data, or with "train" score every training sample. `values` has the means."""
        return self._control("EVALUATE", origin=origin)

    def checkpoint(self) -> Reply:
        """Save a checkpoint that is never removed automatically. The reply's `checkpoint` is its id."""
        return self._control("CHECKPOINT")

    def clean(self, *, budget: int | str | None = None, dry_run: bool = False) -> Reply:
        """Remove automatic checkpoints: all that the run can do without, or until they fit a `budget` such as "2G"."""
        request = build(pb.CleanRequest, budget=parse_size(budget, "The budget"), dry_run=dry_run)
        return replies.read(Reply, self._call("Clean", request, pb.Reply))

    def stop(self, *, force: bool = False) -> Reply:
        """Save the run and end the server. If the run cannot be saved, this is refused, unless `force` is set."""
        return self._control("STOP", force=force)

    def set(
        self,
        *,
        lr: float | None = None,
        hold: bool = False,
        lr_scale: float | None = None,
        batch_size: int | None = None,
        eval_every: int | None = None,
        checkpoint_every: int | None = None,
        steps_left: int | None = None,
        name: str | None = None,
        tags: Mapping[int, float] | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Change settings. If one is refused, none is changed.

        `lr` sets a multiplier on the schedule, or with `hold` a value that stays whatever the schedule says.
        `steps_left=-1` lifts the step limit. `tags` maps the tag of a dynamic learning rate to its new value.
        """
        settings = build(
            pb.SettingsEdit,
            lr=lr,
            hold=hold or None,
            lr_scale=lr_scale,
            batch_size=batch_size,
            eval_every=eval_every,
            checkpoint_every=checkpoint_every,
            steps_left=steps_left,
            name=name,
            tags=tags,
        )
        return self._edit(safeguards, settings=settings)

    def restore(
        self,
        checkpoint: int | None = None,
        *,
        step: int | None = None,
        back: int | None = None,
        exact: bool = False,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Save the current state, and go on a new branch to a checkpoint, to a `step`, or `back` so many steps.

        A run that cannot retrain goes to its nearest saved state at or before that step. The reply's `step` says
        where it is. With `exact`, the denials, relabels and step limit of that time are restored too.
        """
        if (given := sum(goal is not None for goal in (checkpoint, step, back))) != 1:
            raise UsageError(
                "Say where to go with exactly one of a checkpoint's id, --step N and --back N.",
                code="conflicting_options" if given else "missing_argument",
            )
        restore = build(pb.Restore, checkpoint=checkpoint, step=step, back=back, exact=exact)
        return self._edit(safeguards, restore=restore)

    def undo(self, *, yes: bool = False, entry: int | None = None, **safeguards: Unpack[Safeguards]) -> Reply:
        """Go back to the moment before the last edit.

        Rewinding more than 100 steps needs `yes`. With `entry`, the undo is refused unless the last edit has that id.
        """
        return self._edit(safeguards, undo=build(pb.Undo, confirmed=yes, entry=entry))

    def try_edit(
        self,
        edit: Callable[[Client], object],
        steps: int = 100,
        *,
        keep: bool = False,
        progress: Callable[[int, int], object] | None = None,
        warn: Callable[[str], object] | None = None,
        memory: int | str | None = None,
        dry_run: bool = False,
    ) -> results.Trial:
        """Take the same steps without and with the one edit that `edit` makes, and go back unless `keep`.

        `progress` gets the steps done and their total. If it raises, or on Ctrl-C, the run goes back.

        A trial in a script that wlab cannot rewind uses up the script's steps. `warn` is told so at the start, and
        with `dry_run` the result's `script_steps` says how many it would be. `memory` limits the recorded batches.

            trial = run.try_edit(lambda run: run.prune(3, where="dead"), 200)
            print(trial.baseline.metrics["eval-acc"], trial.edited.metrics["eval-acc"])
        """
        recorder = _EditRecorder(self._channel)
        edit(recorder)
        if len(recorder.edits) != 1:
            raise UsageError(
                f"A trial takes exactly one edit, and this makes {len(recorder.edits)}.", code="cannot_try"
            )
        if recorder.edits[0].dry_run:
            raise UsageError("A dry run cannot be tried. Leave out the dry-run option.", code="cannot_try")
        limit = parse_size(memory, "The memory limit")
        request = build(pb.TryRequest, edit=recorder.edits[0], steps=steps, keep=keep, memory=limit, dry_run=dry_run)
        with closing(self._stream("Try", request, pb.TryUpdate)) as updates:
            for update in updates:
                if update.refusal:
                    raise Refused(update.refusal, code=update.code)
                if update.warning and warn:
                    warn(update.warning)
                if update.HasField("trial"):
                    return replies.read(results.Trial, update.trial)
                if progress:
                    progress(update.done, update.total)
        raise NoServer("The server went away during the trial.", code="server_gone")


class _EditRecorder(Client):
    """A client that records its edits instead of sending them. Reads go to the server as usual."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.edits: list[pb.EditRequest] = []

    def _send(self, request: pb.EditRequest) -> Reply:
        self.edits.append(request)
        return replies.read(Reply, pb.Reply())

    def _control(self, action: str, steps: int = 0, **options: Any) -> Reply:
        raise UsageError(f"Only an edit can be tried, and {action.lower()} is not an edit.", code="cannot_try")

    def _call(self, method: str, request: Any, answer: Any, timeout: float | None = None) -> Any:
        if not method.startswith("Get"):
            raise UsageError("Only an edit can be tried, not a step or a watchpoint.", code="cannot_try")
        return super()._call(method, request, answer, timeout)
