"""Builds a run's state from the objects of a user's own loop, and serves it."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from wlab.engine.control.capabilities import Unsupported
from wlab.engine.control.run import Run
from wlab.engine.data.dataset import DataSource
from wlab.engine.data.sample_records import Samples, reordered_note
from wlab.engine.distributed.control_group import ControlGroup, launched_ranks
from wlab.engine.distributed.worker_run import WorkerRun
from wlab.engine.training.lr_schedule import Schedule
from wlab.engine.training.neuron_stats import NeuronStats
from wlab.engine.training.parts import NetworkPart
from wlab.engine.training.state import Settings, State
from wlab.engine.training.task import Task
from wlab.errors import Refused
from wlab.launch import fingerprints, summary
from wlab.launch.initial_state import DEFAULT_CHECKPOINT_EVERY, check_optimizer
from wlab.launch.options import AttachOptions
from wlab.launch.run_host import Origin, RunHost, name_from
from wlab.surgery.copies.walk import Variables
from wlab.surgery.network import Network
from wlab.text import Note


class LoopObjects(NamedTuple):
    """What wlab has found in a user's loop."""

    task: Task
    optimizer: Optimizer
    example_size: int | None  # of the batch that `task.example` runs; None if the model is sharded
    loader: DataLoader[Any] | None
    has_ids: bool  # wlab can tell which samples each of the loader's batches holds
    first_batch: Any
    batch_size: int  # on this rank
    unsupported: Unsupported  # because of the script's other objects
    variables: Callable[[], Variables]  # lists the script's, among which copies of the weights are looked for


class OwnLoopLauncher:
    """Rank 0 takes the port and the run folder at once. The run is opened when the loop starts to train."""

    def __init__(self, options: AttachOptions, json_out: IO[str] | None) -> None:
        self._options, self._json_out = options, json_out
        self._script = Path(sys.argv[0] if sys.argv and sys.argv[0].endswith(".py") else "run")
        rank, self._ranks = launched_ranks()
        self._host: RunHost | None = None
        if rank == 0:
            self._host = RunHost(
                Path(options.run_dir or Path("wlab-runs") / self._script.stem),
                options.access,
                fresh=not options.resume,
                resume=options.resume,
                tensorboard=options.tensorboard,
                script=self._script,
                may_change_port=options.port is None,
                may_change_folder=not options.run_dir,
            )

    @property
    def address(self) -> str | None:
        return self._host.address if self._host else None

    def open(self, found: LoopObjects) -> Run | WorkerRun:
        control_group, host = self._join_ranks(), self._host
        name = name_from(host.folder.path.name if host else "")
        state = _build_state(found, name, control_group.size if control_group else 1)
        if control_group and control_group.rank:
            return WorkerRun(control_group, state)
        if host is None:
            raise Refused(
                "RANK is set, but there is no process group. Call init_process_group before training.",
                code="unsupported_on_ranks",
            )
        source = self._script.read_bytes() if self._script.is_file() else b""
        origin = Origin(
            file=self._script,
            fingerprint=fingerprints.fingerprint(hashlib.sha256(source).hexdigest(), state, fingerprints.OWN_LOOP),
            first_event=f"Attached to {self._script.name}.",
            notes=_notes(state),
            unsupported=found.unsupported,
        )
        run = host.open(state, origin, control_group, paused=self._options.paused)
        for note in state.network.load_notes if state.has("network") else ():
            run.history.log("warning", note)
        host.serve(summary.of_own_loop(state), self._json_out, owns_terminal=False)
        return run

    def _join_ranks(self) -> ControlGroup | None:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        ranks = launched_ranks()[1]
        if ranks > self._ranks:
            raise Refused(
                "The script has started other ranks by itself, and they have no wlab. Start it with `torchrun -m wlab "
                "run`, use the Lightning callback, or call wlab.attach on each rank after init_process_group.",
                code="unsupported_on_ranks",
            )
        return ControlGroup() if ranks > 1 else None

    def close(self) -> None:
        if self._host:
            self._host.close()


def _build_state(found: LoopObjects, name: str, ranks: int) -> State:
    task, optimizer, network = found.task, found.optimizer, None
    check_optimizer(optimizer, task.model)
    if found.example_size is not None:
        network = Network(
            task.model, optimizer, lambda: task.example(None), task.device, found.example_size, found.variables
        )
    source = DataSource(found.loader, "loader", shuffle=False, borrowed=True, has_ids=found.has_ids)
    labelled = task.labels(task.split(found.first_batch)[1]) is not None
    checkpoint_every = DEFAULT_CHECKPOINT_EVERY if network else 0
    state = State(
        task,
        Schedule(lambda: network.optimizer if network else optimizer, None, "step", external=True),
        {"train": Samples("train", source, task, labelled)},
        Settings(name, found.batch_size * ranks, eval_every=0, checkpoint_every=checkpoint_every, limit=None),
        seed=0,
        class_names=source.class_names(),
    )
    if network:
        state.parts |= {"network": NetworkPart(network), "neurons": NeuronStats(network)}
        state.metrics["model-params"] = network.count_parameters()
    return state


def _notes(state: State) -> list[str]:
    notes: list[str] = []
    if stream := state.train.source.stream:
        notes.append(Note(f"The samples have no ids: the training data is {stream}.", "no_sample_ids"))
    if not state.train.in_order:
        notes.append(reordered_note("collate_fn"))
    return notes
