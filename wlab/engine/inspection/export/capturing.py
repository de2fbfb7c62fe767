"""Puts the model in a state in which an exporter can capture it, and puts everything back afterwards."""

import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from inspect import isfunction, unwrap
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from wlab.errors import Refused
from wlab.frames import headline, out_of_memory, user_line
from wlab.surgery.exported_weights.saved_model import SavedModel
from wlab.surgery.isolation import is_users, preserve_state
from wlab.surgery.network import Network
from wlab.surgery.rollback.transaction import Transaction


@contextmanager
def capturing(network: Network, saved: SavedModel | None) -> Iterator[None]:
    """The model is in eval mode in the block, and has the weights and sizes of `saved` if that is given."""
    model = network.model
    with ExitStack() as stack:
        for context in (preserve_state(model, network.device), torch.no_grad(), _quiet()):
            stack.enter_context(context)
        stack.enter_context(torch.autocast(network.device.type, enabled=False))  # the script may be inside its own
        if saved:
            stack.enter_context(saved.swapped_in(network))
        tx = stack.enter_context(Transaction())
        stack.callback(tx.rollback)
        model.eval()
        _leave_out_compilation(tx, model)
        _keep_len_symbolic(tx, model)
        # nn.Transformer compares a mask's values with a causal one's, only to choose a faster kernel.
        tx.set_attribute(nn.modules.transformer, "_detect_is_causal_mask", _is_causal_as_given)
        yield


def branches_on_values(error: BaseException | None) -> bool:
    while error is not None and "DataDependent" not in type(error).__name__:
        error = error.__cause__
    return error is not None


def refuse_to_capture(exporter: str, error: Exception) -> NoReturn:
    """For an error in the user's forward pass, as an exporter sees it."""
    if isinstance(error, Refused) or out_of_memory(error):
        raise error
    cause = f"with {headline(error).splitlines()[0][:300].rstrip('.')}"
    if branches_on_values(error):
        cause = "where it branches on a tensor's values"
    raise Refused(
        f"{exporter} cannot capture this model. It fails{user_line(error)} {cause}. "
        "Export a .pt or .safetensors file instead.",
        code="export_failed",
    ) from error


def switch_off_autocast(tx: Transaction) -> None:
    """On this thread, an autocast block within the forward pass does nothing until `tx` is rolled back."""
    thread = threading.get_ident()

    def skipped(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: None if threading.get_ident() == thread else method(*args)

    for name in ("__enter__", "__exit__"):
        tx.set_attribute(torch.autocast, name, skipped(getattr(torch.autocast, name)))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporters, which report each failed attempt at length on the server's terminal."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _leave_out_compilation(tx: Transaction, model: nn.Module) -> None:
    """Compiled code raises when it is traced, even if it is told to run eagerly."""
    for module in list(model.modules()):
        tx.set_item(vars(module), "_compiled_call_impl", None)
        for name, child in list(module._modules.items()):
            if child is not None and "_orig_mod" in child._modules:
                tx.set_item(module._modules, name, child._modules["_orig_mod"])
    for option in ("error_on_nested_fx_trace", "error_on_nested_jit_trace"):  # for compiled functions
        if hasattr(torch._dynamo.config, option):
            tx.set_attribute(torch._dynamo.config, option, False)


def _keep_len_symbolic(tx: Transaction, model: nn.Module) -> None:
    """Python's `len` must give an int, which fixes the batch size. So the model's files get another `len`."""
    for kind in {base for module in model.modules() if is_users(module) for base in type(module).__mro__}:
        forward = vars(kind).get("forward")
        if isfunction(forward) and not kind.__module__.startswith(("torch.", "transformers.")):
            names = getattr(unwrap(forward), "__globals__", {"len": None})
            if "len" not in names:
                tx.set_item(names, "len", _symbolic_len)


def _symbolic_len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)


def _is_causal_as_given(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    return is_causal is True
