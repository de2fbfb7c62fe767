"""Has each rank write its shards of a checkpoint, and read them back."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from wlab.engine.training.parts import NetworkPart
from wlab.engine.training.state import State
from wlab.storage import checkpoint_files, codec
from wlab.storage.database import WriteFailed
from wlab.storage.queries import Checkpoint
from wlab.storage.shards import tensors
from wlab.storage.shards.folders import Manifest
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.sharding.network import ShardedNetwork


def write_shards(network: ShardedNetwork, reset: Collection[str], folder: Path) -> Manifest:
    """`reset` names the parameters whose ages the checkpoint has. The folder exists, and is empty."""
    return tensors.finish(folder, network.ranks.collect(_write_own, list(reset), folder))


def _write_own(network: ShardedNetwork, reset: list[str], folder: Path) -> tensors.Written:
    if not folder.is_dir():
        raise WriteFailed(f"It cannot see {folder}. Under FSDP, all ranks must share the run folder's file system.")
    shards = codec.sharded_tensors({"network": network.own_state_dict(reset)})
    try:
        return tensors.write(folder, network.ranks.rank, shards)
    except (OSError, RuntimeError) as error:  # torch.save turns a full disk into a RuntimeError
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise WriteFailed(f"Cannot write the shards in {folder}: {reason}. Older checkpoints are intact.") from None


def with_source(saved: dict[str, Any], folder: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    """A checkpoint's state dict, which also tells the other ranks where to read it."""
    return saved | {"network": saved["network"] | {"source": (folder, checkpoint)}}


class ShardedNetworkPart(NetworkPart):
    network: ShardedNetwork

    def load_state_dict(self, saved: dict[str, Any], tx: Transaction) -> None:
        self.network.ranks.change(tx, _load_own, *saved["source"])


def _load_own(state: State, tx: Transaction, folder: Path, checkpoint: Checkpoint) -> None:
    saved = checkpoint_files.read(folder, checkpoint, state.device, to_load=True, shards_are_checked=True)
    NetworkPart(state.network).load_state_dict(saved["network"], tx)
