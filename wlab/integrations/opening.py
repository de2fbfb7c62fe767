"""Makes a run of a user's own objects, and serves it."""

import hashlib
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from wlab.engine.control import capabilities
from wlab.engine.control.run import Run
from wlab.engine.data.batches import Batch, BatchIterator
from wlab.engine.data.dataset import DataSource
from wlab.engine.data.preprocessing import Preprocessing
from wlab.engine.data.sample_records import Samples, reordered_note
from wlab.engine.distributed.control_group import ControlGroup, launched_ranks
from wlab.engine.distributed.worker_run import WorkerRun
from wlab.engine.edits.run_edits import MAX_NAME
from wlab.engine.history.editor import Editor
from wlab.engine.training.active_recipe import ActiveRecipe
from wlab.engine.training.lr_schedule import Schedule
from wlab.engine.training.neuron_stats import NeuronStats
from wlab.engine.training.optimizers import Optimizers
from wlab.engine.training.state import Settings, State
from wlab.errors import Refused
from wlab.integrations.loop_task import LoopTask
from wlab.integrations.options import Place
from wlab.integrations.parallel_wrappers import is_sharded
from wlab.integrations.sample_ids import TrackedLoader
from wlab.launch import fingerprints
from wlab.launch.console import Display
from wlab.launch.initial_state import DEFAULT_CHECKPOINT_EVERY, check_optimizer
from wlab.launch.model_file import ModelFile
from wlab.launch.model_run import Launched
from wlab.server.grpc_server import GrpcServer
from wlab.server.tensorboard import TensorBoardWriter, require_tensorboard
from wlab.storage.database import Database
from wlab.storage.run_folder import Folder
from wlab.surgery.layers import Mask, unwrap
from wlab.surgery.network import Network


class _Passing(BatchIterator):
    """The position of a loop that fetches its own batches."""

    def next(self, batch_size: int, denied: Mask) -> Batch:
        raise Refused(
            "Your own loop has not fetched its next batch yet. `wlab step` records the tensors of a step.",
            code="tensor_unavailable",
        )

    def consume(self, batch: Batch) -> None:
        pass

    def has_batches(self, batch_size: int, denied: Mask) -> bool:
        return not denied.size or not denied.all()


class Venue:
    """The port and the run folder. They are taken at once, so that a clash shows before the script does any work."""

    def __init__(self, place: Place, json_out: IO[str] | None) -> None:
        self._place, self._script = place, Path(sys.argv[0] if sys.argv and sys.argv[0].endswith(".py") else "run")
        self.address: str | None = None
        self._json, self._ranks = json_out, launched_ranks()[1]
        with ExitStack() as stack:
            if launched_ranks()[0] == 0:
                require_tensorboard() if place.tensorboard else None
                self._folder = Folder(Path(place.run_dir or Path("wlab-runs") / self._script.stem))
                stack.callback(self._folder.close, tidy=True)
                if place.resume and not self._folder.has_run:
                    raise Refused(
                        f"There is no run to resume in {self._folder.path}. Start without resuming.", code="no_such_run"
                    )
                self._stores = stack.enter_context(ExitStack())
                self._host = GrpcServer(place.access)
                stack.callback(self._host.stop)
                self.address = self._host.address
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def open(
        self,
        task: LoopTask,
        optimizer: Optimizer,
        tracked: TrackedLoader | None,
        size: int,
        unsupported: capabilities.Unsupported,
    ) -> Run | WorkerRun:
        grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        if grouped and launched_ranks()[1] > self._ranks:
            raise Refused(
                "The script has started other ranks by itself, and they have no wlab. Start it with `torchrun -m wlab "
                "run`, use the Lightning callback, or call wlab.attach on each rank after init_process_group.",
                code="unsupported_on_ranks",
            )
        control_group = ControlGroup() if grouped and launched_ranks()[1] > 1 else None
        name = self._folder.path.name.encode(errors="replace").decode()[:MAX_NAME] if self.address else "run"
        state = _state(task, optimizer, tracked, name, size * (control_group.size if control_group else 1))
        state.unsupported |= {
            key: why for key, why in capabilities.RANKS.items() if control_group and key not in state.unsupported
        }
        state.unsupported |= unsupported
        if control_group and control_group.rank:
            return WorkerRun(control_group, state)
        if self.address is None:
            raise Refused(
                "RANK is set, but there is no process group. Call init_process_group ahead of training.",
                code="unsupported_on_ranks",
            )
        launched = self._launch(state, optimizer, control_group)
        self._host.start(launched.run)
        if self._place.tensorboard:
            self._stack.callback((tensorboard_writer := TensorBoardWriter(launched.run)).stop)
            launched.remarks.append(f"`tensorboard --logdir {tensorboard_writer.folder}` shows this run.")
        display = Display(launched, self._host, self._json)
        display.start()
        self._stack.callback(display.stop)
        return launched.run

    def _launch(self, state: State, optimizer: Optimizer, control_group: ControlGroup | None) -> Launched:
        folder, place, remarks = self._folder, self._place, []
        source = self._script.read_bytes() if self._script.is_file() else b""
        fingerprint = fingerprints.fingerprint(hashlib.sha256(source).hexdigest(), state)
        if folder.has_run and not place.resume:
            remarks.append(f"The earlier run is now in {folder.move_aside()}.")
        self._stores.callback((database := Database(folder)).close)
        if place.resume:
            capabilities.require(state.unsupported, "restore")
            if not database.last_id("checkpoints"):
                raise Refused(
                    f"There is no run to resume in {folder.path}. Start without resuming.", code="no_such_run"
                )
            database.verify()
            fingerprints.require_match(database.meta()["fingerprint"], fingerprint, folder, state, resume=True)
        editor = Editor(state, database, exact=False)
        editor.checkpoints.remove_leftovers()
        first_event = editor.history.last_event + 1
        stream = state.train.source.stream
        notes = [f"The samples have no ids: the training data is {stream}."] * bool(stream)
        notes += [reordered_note("collate_fn")] * (not state.train.in_order)
        run = Run(editor, notes, paused=place.paused, control_group=control_group)
        if place.resume:
            plan, saved = editor.recover(), state.step
            for entry in plan.stops:
                editor.replay(entry)
            state.step = plan.step
            editor.log("run", f"Resuming with the weights of step {saved:,}, and every edit.")
            run.step_hooks.refresh()
        else:
            ranks, script = control_group.size if control_group else 1, str(self._script.resolve())
            environment = fingerprints.environment(state.network.device, ranks)
            database.set_meta(
                {"id": uuid.uuid4().hex, "fingerprint": fingerprint, "flags": {}, "environment": environment}
            )
            database.set_meta({"file": script, "no_replay": state.unsupported["replay"]})
            editor.history.record(0, 0, state.metrics)
            editor.log("run", f"Attached to {self._script.name}.")
        editor.checkpoint_manager.save("periodic" if place.resume else "start")
        file = ModelFile(state.task.model, optimizer=optimizer)
        return Launched(run, file, place.resume, first_event, remarks)


def _state(task: LoopTask, optimizer: Optimizer, tracked: TrackedLoader | None, name: str, batch_size: int) -> State:
    check_optimizer(optimizer, task.model)
    loader: DataLoader[Any] | None = tracked.loader if tracked else None
    source = DataSource(loader, "loader", shuffle=False, borrowed=True)
    if tracked and not tracked.has_ids and not source.stream:
        source.stream, source.size = "a DataLoader whose batches come out of order, or without whole-number ids", 0
    unsupported = dict(capabilities.OWN_LOOP)
    if is_sharded(task.model):  # an empty model stands in for it
        unsupported |= capabilities.SHARDED
        network = Network(nn.Module(), torch.optim.SGD([nn.Parameter(torch.zeros(0))]), tuple, task.device)
    else:
        network = Network(task.model, optimizer, task.example, task.device, task.example_size)
    first = tracked.last if tracked else None
    labelled = task.labels(task.split(first)[1]) is not None
    return State(
        task,
        network,
        Schedule(SimpleNamespace(optimizer=optimizer), None, "step", external=True),  # type: ignore[arg-type]
        _Passing(source, 0),
        NeuronStats(network),
        {"train": Samples("train", source, task, labelled)},
        Settings(name, batch_size, 0, DEFAULT_CHECKPOINT_EVERY * ("checkpoint" not in unsupported), None),
        0,
        source.class_names(),
        {"model-params": sum(p.numel() for p in unwrap(task.model).parameters())},
        Optimizers(network),
        ActiveRecipe(task, network, Preprocessing({}, "", None)),
        rewinds=False,
        unsupported=unsupported,
    )
