"""`wlab eval` in a user's own loop: repeats an evaluation that the script was seen to do, and leaves no trace."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from wlab.engine.api import (
    BatchSpec,
    DataSource,
    Evaluated,
    Prefetcher,
    SampleResults,
    Samples,
    State,
    scores_of,
    sources_of,
)
from wlab.errors import Refused
from wlab.integrations.data.dataset_identity import is_subset_of, share_in
from wlab.integrations.data.fetched_batch import tensors_of
from wlab.integrations.data.pixel_reader import seen_pass
from wlab.integrations.data.templates import distinct_tensors
from wlab.integrations.evaluation.evaluations import Evaluations, Means
from wlab.integrations.evaluation.recorder import MAX_BYTES, EvaluationRecorder, Recording
from wlab.integrations.evaluation.recording import RecordedBatch, Source
from wlab.integrations.loop_task import LoopTask
from wlab.integrations.loss_ops import SUM
from wlab.sample_sources import Sources
from wlab.sizes import byte_size
from wlab.surgery.isolation import preserve_state
from wlab.surgery.layers import Ints
from wlab.surgery.rng import derive_seed, fork_rng, seed_rngs
from wlab.text import Note, count

_NOT_SEEN = (
    "wlab has not seen the script evaluate yet. It looks for a pass over another DataLoader, or for a torch loss of "
    "the model in eval mode without gradients."
)


class SeenEvaluation:
    def __init__(
        self,
        state: State,
        task: LoopTask,
        recorder: EvaluationRecorder,
        evaluations: Evaluations,
        is_the_scripts: Callable[[str, float | None], bool],
    ) -> None:
        """`is_the_scripts` says if the script logs something else under a name than the figure that wlab has read."""
        self._state, self._task, self._recorder, self._evaluations = state, task, recorder, evaluations
        self._is_the_scripts = is_the_scripts
        self._chosen: tuple[Recording, list[RecordedBatch]] | None = None

    def choose(self) -> None:
        if self._state.sharded:
            raise Refused("Under FSDP, one rank cannot run the model alone.", code="unsupported_by_run")
        recording = self._best()
        if recording is None:
            raise Refused(_NOT_SEEN, code="no_eval_data")
        why_not, first = recording.why_not, next(iter(recording.batches), None)
        if first is None:
            why_not = why_not or f"one batch takes more than {byte_size(MAX_BYTES)}"
        elif any(call.module() is None for call in first.calls):
            why_not = "the script has replaced a module since"
        elif not self._gives_figures(first):
            why_not = why_not or "it has neither class labels nor a torch loss of the model's own output"
        if why_not:
            raise Refused(f"wlab cannot repeat the script's evaluation: {why_not}.", code="no_eval_data")
        self._chosen = recording, list(recording.batches)

    def _gives_figures(self, batch: RecordedBatch) -> bool:
        task = self._task
        has_loss = batch.loss or batch.own_loss or (batch.has_dict_of_losses and task.sums_its_losses)
        return bool(has_loss or (batch.columns and task.classes) or task.pixels.kind)

    def _best(self) -> Recording | None:
        """The one whose figures are eval-*. Without a DataLoader, the script's own words have to tell."""
        recordings, training_data = self._recorder.recordings, self._state.train.source.dataset
        held_out = self._evaluations.held_out
        for recording in recordings:
            if held_out and recording.dataset is held_out.dataset:
                return recording
        for recording in recordings:
            data = recording.dataset
            if recording.loader and not (is_subset_of(data, training_data) and share_in(data, training_data) > 0.5):
                return recording
        ranked = [(_rank(recording.words), place) for place, recording in enumerate(recordings) if not recording.loader]
        return recordings[max(ranked)[1]] if ranked and max(ranked)[0] >= 0 else None

    def data(self) -> DataSource | None:
        loader = recording.loader if (recording := self._best()) else None
        return DataSource.of_script(loader.loader) if loader and loader.has_ids else None

    def start(self, *, records: bool = True) -> "_Pass":
        assert self._chosen
        return _Pass(self._state, self._task, self._evaluations, *self._chosen, self._is_the_scripts, records)


def _rank(words: str) -> int:
    found = set(re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", words).lower()))
    if found & {"val", "valid", "validation", "dev", "xv", "xval"}:
        return 2
    return 1 if "test" in found else -1 if found & {"train", "training"} else 0


class _Pass:
    def __init__(
        self,
        state: State,
        task: LoopTask,
        evaluations: Evaluations,
        recording: Recording,
        batches: list[RecordedBatch],
        is_the_scripts: Callable[[str, float | None], bool],
        records: bool,
    ) -> None:
        self._records = records
        self._state, self._task, self._evaluations, self._recording = state, task, evaluations, recording
        self._batches, self._is_the_scripts = batches, is_the_scripts
        held_out = evaluations.held_out
        self._read = held_out if held_out and held_out.dataset is recording.dataset else None  # by wlab, off the script
        self._means, self._loaded = Means(), self._load()
        self._results: list[tuple[Ints, SampleResults]] = []

    def _load(self) -> Iterator[tuple[RecordedBatch, Any]]:
        loader = self._recording.loader
        if loader is None or not loader.has_ids:
            yield from ((batch, None) for batch in self._batches)
            return
        prefetcher = Prefetcher(DataSource.of_script(loader.loader))
        ids = (batch.ids for batch in self._batches if batch.ids is not None)
        prefetcher.follow(BatchSpec(each, derive_seed("seen", place)) for place, each in enumerate(ids))
        try:
            for batch in self._batches:
                loaded = None if batch.ids is None else prefetcher.next()
                yield batch, loaded[1] if loaded else None
        finally:
            prefetcher.close()

    def advance(self) -> Evaluated | None:
        with fork_rng(device=self._task.device):
            batch, data = next(self._loaded, (None, None))
        if batch is None:
            return self._result()
        with torch.inference_mode(False), preserve_state(self._task.model, self._task.device), torch.no_grad():
            seed_rngs(derive_seed("seen", 0))
            self._evaluate(batch, data)
        return None

    def _evaluate(self, batch: RecordedBatch, data: Any) -> None:
        known = [] if data is None else tensors_of(data)
        inputs: Any = None
        output: Any = None
        self._task.model.eval()
        for place, call in enumerate(batch.calls):
            module = call.module()
            assert module is not None
            for inner, mode in zip(module.modules(), self._recording.modes if place == 0 else ()):
                inner.training = mode
            args, kwargs = call.arguments.fill(partial(Source.make, known=known))
            inputs = inputs or (args, kwargs)
            with self._autocast(call.autocast):
                output = module(*args, **kwargs)
            known += distinct_tensors(output)
        loss, name = None, "loss"
        if batch.loss:
            settings, scores, target = batch.loss.loss, batch.loss.scores.make(known), batch.loss.target.make(known)
            with self._autocast(batch.loss.autocast):
                loss = settings._replace(args=(scores, target, *settings.args[2:]), result=settings.on(scores, target))
            if self._read and self._read.has_more_terms:  # which the script's eval-loss has, and this one lacks
                name = loss.title.replace("_", "-")
        if batch.own_loss:
            source, divisor = batch.own_loss
            self._means.add("loss", float(source.make(known).mean()) / divisor * batch.size, batch.size)
        elif loss:
            self._means.add(name, float(loss.result.mean()) * (1 if loss.reduction == SUM else batch.size), batch.size)
        elif batch.has_dict_of_losses and (total := self._task.own_loss(output)) is not None:
            self._means.add("loss", float(total) * batch.size, batch.size)
        if self._task.pixels.kind:
            self._means.add_pixels(self._task.pixels.count(seen_pass(data, inputs, output, [loss] if loss else [])))
        has_loss = bool(loss or batch.own_loss)
        results = self._evaluations.add_accuracy(
            self._means, scores_of(output), loss, batch.columns, batch.size, has_loss=has_loss
        )
        if batch.ids is not None:
            losses = loss.by_sample(batch.size) if loss else None
            results = results or SampleResults(None, None, None, None)
            self._results.append(
                (batch.ids, results._replace(losses=None if losses is None else losses.float().cpu().numpy()))
            )

    def _record_samples(self) -> None:
        state, loader = self._state, self._recording.loader
        if loader is None or not self._results or not self._records:
            return
        samples = state.evaluated_samples
        if samples is None or samples.source.dataset is not self._recording.dataset:
            source = DataSource.of_script(loader.loader)
            samples = Samples("eval", source, self._task, self._task.classes is not None)
            samples.sources = Sources(sources_of(source.dataset))
        for ids, results in self._results:
            samples.record(ids, results)
        state.evaluated_samples = samples

    def _autocast(self, dtype: torch.dtype | None) -> torch.autocast:
        """Casts that are cached without gradients would be reused by the script's next step."""
        return torch.autocast(self._task.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def _result(self) -> Evaluated:
        recording, read = self._recording, self._read
        if not (metrics := {f"eval-{name}": value for name, value in self._means.values().items()}):
            raise Refused("The script's evaluation gives neither a loss nor class scores.", code="no_eval_data")
        self._record_samples()
        where = f" at {recording.place}" if recording.place else ""
        samples = count(sum(batch.size for batch in self._batches), "sample")
        text = f"That is on the {samples} that wlab has seen the script evaluate{where}."
        if recording.is_cut_short:
            text += f" It has not kept the rest, since its copies are limited to {byte_size(MAX_BYTES)}."
        not_charted = [name for name in metrics if self._is_the_scripts(name, read.figures.get(name) if read else None)]
        if not_charted:
            text += f" The script logs its own {' and '.join(not_charted)}, so the chart keeps to that."
        if copy_name := recording.copy_name if read is None or not read.model_was_evaluated else None:
            text += f" It is of the model itself, and not of `{copy_name}`, so it is not charted."
        if recording.had_other_weights:
            text += (
                " It is of the weights that are being trained. The script evaluates with others in the model, as when "
                "it swaps an EMA in, so it is not charted."
            )
        if any(batch.has_second_look for batch in self._batches):
            text += " The script runs the model more than once on a batch, and wlab repeats only the first call."
        if other_scores := any(b.has_other_loss and not (b.loss or b.own_loss) for b in self._batches):
            text += (
                " The script takes its loss of something that it computes from the model's output. So there is no "
                "eval-loss, and the other figures are of the output itself and are not charted."
            )
        is_another_figure = (
            copy_name
            or recording.is_cut_short
            or recording.had_other_weights
            or other_scores
            or (self._evaluations.held_out and not read)
        )
        return Evaluated(metrics, [Note(text, "seen_evaluation")], list(metrics) if is_another_figure else not_charted)
