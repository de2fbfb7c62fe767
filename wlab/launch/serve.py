"""`wlab serve` as a process: start, train on the main thread, and save on the way out."""

import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import replace
from types import FrameType

import torch.distributed as dist

from wlab.engine.control import training_loop
from wlab.engine.control.run import Run
from wlab.engine.distributed.control_group import RankLost, Wires, launched_ranks
from wlab.errors import Refused, UsageError
from wlab.launch.console import Display
from wlab.launch.model_file import Target
from wlab.launch.model_run import Options, join, launch, pick_device
from wlab.server.event_listener.client import Dial, Dialler
from wlab.server.grpc_server import Access, Host
from wlab.server.tensorboard import Mirror, require_tensorboard


def serve(
    options: Options,
    access: Access,
    dial: Dial | None = None,
    *,
    as_json: bool = False,
    tensorboard: bool = False,
    remarks: Sequence[str] = (),
) -> None:
    Target.parse(options.file)
    if tensorboard:
        require_tensorboard()
    json_out, wires = sys.stdout if as_json else None, None
    with ExitStack() as stack:
        if as_json:
            stack.enter_context(redirect_stdout(sys.stderr))  # the model file's own prints
        if launched_ranks()[1] > 1:
            if dial:
                raise UsageError(
                    "--debugger needs a run of one process. Start it without torchrun.", code="unsupported_on_ranks"
                )
            wires = Wires.launched(pick_device(options.device))
            stack.callback(dist.destroy_process_group)
            if wires.rank:
                return _follow(options, wires)
        if dialler := dial and Dialler(dial):
            stack.callback(dialler.stop)
            options = replace(options, paused=True)
            remarks = [*remarks, f"The run waits for the commands of the debugger at {dialler.address}."]
        with ExitStack() as failing:
            failing.callback(_dismiss, wires)
            failing.callback((host := Host(access)).stop)
            launched = launch(options, wires)
            failing.pop_all()
        run = launched.run
        stack.callback(launched.release)
        stack.callback(host.stop)
        _stop_on_signals(run)
        host.start(run)
        if dialler:
            dialler.start(run)
        if tensorboard:
            stack.callback((mirror := Mirror(run)).stop)
            remarks = [*remarks, f"`tensorboard --logdir {mirror.folder}` shows this run."]
        display = Display(launched, host, json_out, remarks)
        display.start()
        stack.callback(display.stop)
        try:
            training_loop.train(run)
        except BaseException:  # perhaps in the middle of an update, so the last checkpoint and the journal must do
            run.close(save=False)
            raise
        run.close()
    if run.team and run.team.lost:
        raise Refused(
            f"{run.team.lost} The run stopped at step {run.state.step:,}, and the same command resumes it.",
            code="rank_lost",
        )
    if run.status.fault and options.exit:
        raise Refused(
            f"The run stopped at a fault, and was saved at step {run.state.step:,}. "
            "Serve it again without --exit to look into it.",
            code="fault",
        )
    return None


def _follow(options: Options, wires: Wires) -> None:
    """A signal reaches every rank. Rank 0 saves, and then ends the others."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if follower := join(options, wires):
        try:
            training_loop.train(follower)
        finally:
            follower.state.feed.close()


def _dismiss(wires: Wires | None) -> None:
    with suppress(RankLost):  # the error that is on its way says more
        wires.send(None) if wires else None


def _stop_on_signals(run: Run) -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        run.request_stop()
        if number == signal.SIGINT:  # a second Ctrl-C gets out of a step that hangs
            signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # a dropped SSH connection, unless under nohup
        signal.signal(signal.SIGHUP, stop)
