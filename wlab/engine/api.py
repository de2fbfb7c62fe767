"""Everything of the engine that the server and the integrations may import.

Another thread talks to a run through `Run.submit`, `Run.status` and the reading side of `Run.metrics_log`. It looks at
the state by submitting a `Read` of one of the functions below, which then runs on the training thread.
"""

from wlab.engine.control import commands
from wlab.engine.control.debugger import Interrupted
from wlab.engine.control.run import Run
from wlab.engine.control.status import format_metrics
from wlab.engine.data import sample_keys
from wlab.engine.data.batch_slicing import rows_of
from wlab.engine.data.batches import Batch, BatchIterator, size_of
from wlab.engine.data.dataset import DataSource, LoadFailure
from wlab.engine.data.dataset_sources import sources_of
from wlab.engine.data.label_evidence import LabelEvidence
from wlab.engine.data.prefetch import BatchSpec, Prefetcher
from wlab.engine.data.sample_records import SampleResults, Samples, reordered_note
from wlab.engine.distributed.control_group import RankLost, launched_ranks
from wlab.engine.distributed.sharded_sync import ShardedRankSync
from wlab.engine.distributed.worker_run import WorkerRun
from wlab.engine.edits import fixes, requests
from wlab.engine.edits.reply import Reply
from wlab.engine.edits.samples import names_of
from wlab.engine.history.renumbering import Renumbering
from wlab.engine.inspection import duplicates, layer_table, module_graph, reads, sample_view, suspects, texts
from wlab.engine.inspection.doctor import findings, symptoms
from wlab.engine.inspection.doctor.checkup import DOCTOR, Checkup, is_checked
from wlab.engine.inspection.doctor.data import HELD_OUT
from wlab.engine.inspection.doctor.progress import why_loss_is_not_progress
from wlab.engine.inspection.doctor.ranks import input_checksums
from wlab.engine.inspection.export.formats import Exported, StoredNetwork, export, export_stored
from wlab.engine.inspection.recipe_report import describe_recipe
from wlab.engine.inspection.watchpoints import Watchpoint
from wlab.engine.training.evaluation import Evaluated
from wlab.engine.training.host_copies import wait_for
from wlab.engine.training.losses import MANY_CLASSES, sample_losses_in, terms_of
from wlab.engine.training.micro_batches import join_results
from wlab.engine.training.nan_guard import Fault, Faulted, NonFinite
from wlab.engine.training.parts import RNGPart
from wlab.engine.training.scoring import RunBatch
from wlab.engine.training.script_trials import Finding, TrialOrder, UnevenEpoch
from wlab.engine.training.state import Part, State
from wlab.engine.training.step_metrics import accuracy
from wlab.engine.training.task import Call, Forward, Task, scores_of
from wlab.engine.training.tokens.decoding import Decode
from wlab.engine.training.tokens.sequences import Pass as TokenPass
from wlab.engine.training.tokens.texts import Text

__all__ = [  # noqa: RUF022
    # A run, and what can be asked of it
    "Run",
    "State",
    "commands",
    "requests",
    "Reply",
    # Reading a run
    "reads",
    "SampleResults",
    "Samples",
    "sample_losses_in",
    "MANY_CLASSES",
    "duplicates",
    "fixes",
    "names_of",
    "sources_of",
    "LabelEvidence",
    "Renumbering",
    "RunBatch",
    "sample_view",
    "layer_table",
    "texts",
    "symptoms",
    "findings",
    "suspects",
    "module_graph",
    "describe_recipe",
    "export",
    "export_stored",
    "Exported",
    "StoredNetwork",
    "Watchpoint",
    "format_metrics",
    # Calling the step boundary from a user's own loop
    "WorkerRun",
    "ShardedRankSync",
    "Task",
    "Batch",
    "BatchIterator",
    "BatchSpec",
    "Prefetcher",
    "Evaluated",
    "Finding",
    "Part",
    "RNGPart",
    "TrialOrder",
    "UnevenEpoch",
    "Forward",
    "Fault",
    "Faulted",
    "Interrupted",
    "RankLost",
    "launched_ranks",
    "NonFinite",
    "DataSource",
    "LoadFailure",
    "accuracy",
    "join_results",
    "reordered_note",
    "rows_of",
    "scores_of",
    "terms_of",
    "wait_for",
    "TokenPass",
    "Decode",
    "Text",
    "size_of",
    "Call",
    "sample_keys",
    # The doctor's checks of a user's own loop
    "Checkup",
    "DOCTOR",
    "is_checked",
    "input_checksums",
    "why_loss_is_not_progress",
    "HELD_OUT",
]
