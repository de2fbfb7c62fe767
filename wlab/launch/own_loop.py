"""Builds a run's state from the objects of a user's own loop, and serves it."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from wlab.engine.control.run import Run
from wlab.engine.data.class_names import class_names_in_config
from wlab.engine.data.dataset import DataSource
from wlab.engine.data.sample_records import Samples, reordered_note
from wlab.engine.distributed.control_group import ControlGroup, launched_ranks
from wlab.engine.distributed.sharded_checkpoints import ShardedNetworkPart
from wlab.engine.distributed.sharded_stats import ShardedNeuronStats
from wlab.engine.distributed.sharded_sync import ShardedRankSync, ShardedWorkerRun
from wlab.engine.distributed.worker_run import WorkerRun
from wlab.engine.training.lr_schedule import Schedule
from wlab.engine.training.neuron_stats import NeuronStats
from wlab.engine.training.parts import NetworkPart
from wlab.engine.training.state import Part, Settings, State
from wlab.engine.training.task import Task
from wlab.errors import Refused
from wlab.launch import fingerprints, start_fixes, start_rules, summary
from wlab.launch.initial_state import DEFAULT_CHECKPOINT_EVERY, check_optimizer
from wlab.launch.options import AttachOptions
from wlab.launch.run_host import Origin, RunHost, name_from
from wlab.server.port import Access
from wlab.surgery.network import Network
from wlab.surgery.sharding.network import ShardedNetwork
from wlab.text import Note


class LoopObjects(NamedTuple):
    """What wlab has found in a user's loop."""

    task: Task
    main_optimizer: Callable[[], Optimizer]  # gives the current one whose updates are the steps
    network: Network | None
    why_no_network: str  # if it is None
    loader: DataLoader[Any] | None
    has_ids: bool  # wlab can tell which samples each of the loader's batches holds
    has_labels: bool
    parts: dict[str, Part]  # more of the run's state
    batch_size: int  # on this rank
    steps_taken: int  # before wlab could attach


class OwnLoopLauncher:
    """Rank 0 takes the port and the run folder at once. The run is opened when the loop starts to train."""

    def __init__(self, options: AttachOptions, json_out: IO[str] | None, *, serves: bool) -> None:
        """Under `wlab check` there is no server."""
        self._options, self._json_out, self._serves = options, json_out, serves
        self._rules, self._fixes = start_rules.read(options.rules), start_fixes.read(options.fixes)
        self._script = Path(sys.argv[0] if sys.argv and sys.argv[0].endswith(".py") else "run")
        rank, self._ranks = launched_ranks()
        self._control_group: ControlGroup | None = None
        self._host = self._new_host(options.access if serves else None) if rank == 0 else None

    def _new_host(self, access: Access | None, *, port_changed: bool = False) -> RunHost:
        options = self._options
        return RunHost(
            Path(options.run_dir or Path("wlab-runs") / self._script.stem),
            access,
            fresh=not options.resume,
            resume=bool(options.resume),
            may_start=options.resume == "auto",
            tensorboard=options.tensorboard,
            script=self._script,
            may_change_port=options.port is None,
            may_change_folder=not options.run_dir,
            port_changed=port_changed,
            disk_budget=options.budget_bytes,
        )

    def start_another(self, *, paused: bool) -> None:
        """The script goes on to a new model. Its run is served at the same address, and the last one is moved aside."""
        assert self._host
        address = self.address
        access = replace(self._options.access, port=int(address.rpartition(":")[2])) if address else None
        run_dir, port_changed = self._host.folder.path, self._host.port_changed
        self.close()
        self._options = replace(self._options, run_dir=run_dir, paused=paused, resume=False)
        self._host = self._new_host(access, port_changed=port_changed)

    @property
    def resumes(self) -> bool:
        return bool(self._host.earlier if self._host else self._options.resume)

    @property
    def decode(self) -> Callable[[list[int]], object] | None:
        return self._options.decode

    @property
    def has_other_ranks(self) -> bool:
        return launched_ranks()[1] > 1

    @property
    def acts_before_first_step(self) -> bool:
        """Whether the weights may change as soon as the run opens, so that it should not open under a live graph."""
        return self._options.paused or self.resumes or self.has_other_ranks

    @property
    def earlier_parameters(self) -> set[str]:
        """The names of the tensors of the run that will be resumed."""
        return set(self._host.earlier["fingerprint"]["shapes"]) if self._host and self._host.earlier else set()

    @property
    def earlier_had_samples(self) -> bool:
        """Whether the run that will be resumed had a DataLoader with a length."""
        return bool(self._host and self._host.earlier and self._host.earlier["fingerprint"]["train_samples"])

    @property
    def address(self) -> str | None:
        return self._host.address if self._host and self._serves else None

    def open(self, found: LoopObjects) -> Run | WorkerRun:
        """Call `join_ranks` first."""
        host, control_group = self._host, self._control_group
        name = name_from(host.folder.path.name if host else "")
        ranks = control_group.size if control_group else 1
        state = _build_state(found, name, ranks)
        if not self._serves:
            state.settings = replace(state.settings, checkpoint_every=0)
        if control_group and control_group.rank:
            return (ShardedWorkerRun if state.sharded else WorkerRun)(control_group, state)
        if host is None:
            raise Refused(
                "RANK is set, but there is no process group. Call init_process_group before training.",
                code="unsupported_on_ranks",
            )
        source = self._script.read_bytes() if self._script.is_file() else b""
        loop = fingerprints.BATCH_LOOP if state.can_repeat_steps else fingerprints.OWN_LOOP
        why_inexact = _why_inexact(state, ranks) if state.can_repeat_steps else []
        if state.can_repeat_steps and host.knows_origin:
            host.remarks += fingerprints.environment_changes(host.earlier["environment"], state.device, ranks)
        origin = Origin(
            file=self._script,
            fingerprint=fingerprints.fingerprint(hashlib.sha256(source).hexdigest(), state, loop),
            first_event=f"Attached to {self._script.name}{', after its first update' if found.steps_taken else ''}.",
            exact=state.can_repeat_steps and state.has("network") and not why_inexact,
            notes=why_inexact + _notes(state),
        )
        run = host.open(
            state,
            origin,
            control_group,
            paused=self._options.paused,
            unattended=not self._serves,
            rules=self._rules,
            fixes=self._fixes,
        )
        if isinstance(run.rank_sync, ShardedRankSync):
            run.rank_sync.send_on()
        for note in state.network.load_notes if state.has("network") else ():
            run.history.log("warning", note)
        if self._serves:
            host.serve(summary.of_own_loop(state), self._json_out, owns_terminal=False)
        return run

    def join_ranks(self, network: Network | None, *, is_sharded: bool) -> Network | None:
        """Returns the network that the run can use. The ranks of a sharded model must all have the same, or none."""
        self._control_group = control_group = self._new_control_group(even_alone=isinstance(network, ShardedNetwork))
        if control_group and is_sharded:
            shapes = network.shapes() if isinstance(network, ShardedNetwork) else None
            return network if control_group.all_equal(shapes) else None
        return network

    def _new_control_group(self, *, even_alone: bool) -> ControlGroup | None:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        ranks = launched_ranks()[1]
        if ranks > self._ranks:
            raise Refused(
                "The script has started other ranks by itself, and they have no wlab. Start it with `torchrun -m wlab "
                "run`, use the Lightning callback, or call wlab.attach on each rank after init_process_group.",
                code="unsupported_on_ranks",
            )
        return ControlGroup() if ranks > 1 or even_alone else None

    def leave_ranks(self) -> None:
        """After an error in wlab on this rank, make the others detach too."""
        control_group, self._control_group = self._control_group, None
        if control_group:
            control_group.leave()

    def close(self) -> None:
        host, self._host = self._host, None
        if host:
            host.close()


def _build_state(found: LoopObjects, name: str, ranks: int) -> State:
    task, network = found.task, found.network
    check_optimizer(network.optimizer if network else found.main_optimizer(), task.model)
    source = DataSource.of_script(found.loader, has_ids=found.has_ids)
    checkpoint_every = DEFAULT_CHECKPOINT_EVERY if network else 0
    state = State(
        task,
        Schedule(found.main_optimizer, None, "step", external=True),
        {"train": Samples("train", source, task, found.has_labels)},
        Settings(name, found.batch_size * ranks, eval_every=0, checkpoint_every=checkpoint_every, limit=None),
        seed=0,
        class_names=source.class_names() or class_names_in_config(task.model),
    )
    state.step = found.steps_taken
    state.parts |= found.parts
    state.why_no_network = found.why_no_network
    if isinstance(network, ShardedNetwork):
        state.parts |= {"network": ShardedNetworkPart(network), "neurons": ShardedNeuronStats(network)}
    elif network:
        state.parts |= {"network": NetworkPart(network), "neurons": NeuronStats(network)}
    if network:
        state.metrics["model-params"] = network.count_parameters()
    return state


def _why_inexact(state: State, ranks: int) -> list[str]:
    if state.sharded or ranks > 2:
        why = "the ranks may add their gradients in another order after a restart"
    elif state.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
        why = f"kernels on {state.device.type} may round differently each time. See torch.use_deterministic_algorithms"
    else:
        return []
    return [Note(f"Retraining may not give the same bits: {why}.", "not_exact")]


def _notes(state: State) -> list[str]:
    notes: list[str] = []
    if stream := state.train.source.stream:
        notes.append(Note(f"The samples have no ids: the training data is {stream}.", "no_sample_ids"))
    if not state.train.in_order:
        notes.append(reordered_note("collate_fn"))
    if state.sharded:
        text = "Under FSDP, edits and checkpoints leave out the script's own copies of the weights, such as an EMA."
        notes.append(Note(text, "copies_not_followed"))
        if state.sharded.compiled:
            notes.append(Note("Under FSDP, the trigger rates of a compiled model are unknown.", "no_trigger_rates"))
    return notes
