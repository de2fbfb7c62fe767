"""`wlab serve` as a process: start, train on the main thread, and save on the way out."""

import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from types import FrameType

from wlab.engine import loop
from wlab.engine.launch import Options, launch
from wlab.engine.model_file import Target
from wlab.engine.run import Run
from wlab.errors import Refused
from wlab.server.console import Display
from wlab.server.dialler import Dial, Dialler
from wlab.server.host import Access, Host


def serve(
    options: Options, access: Access, dial: Dial | None = None, *, as_json: bool = False, remarks: Sequence[str] = ()
) -> None:
    Target.parse(options.file)
    json_out = sys.stdout if as_json else None
    with ExitStack() as stack:
        if as_json:
            stack.enter_context(redirect_stdout(sys.stderr))  # the model file's own prints
        if dialler := dial and Dialler(dial):
            stack.callback(dialler.stop)
            options = replace(options, paused=True)
            remarks = [*remarks, f"The run waits for the commands of the debugger at {dialler.address}."]
        host = Host(access)
        try:
            launched = launch(options)
        except BaseException:
            host.stop()
            raise
        run = launched.run
        stack.callback(launched.release)
        stack.callback(host.stop)
        _stop_on_signals(run)
        host.start(run)
        if dialler:
            dialler.start(run)
        display = Display(launched, host, json_out, remarks)
        display.start()
        stack.callback(display.stop)
        try:
            loop.train(run)
        except BaseException:  # perhaps in the middle of an update, so the last checkpoint and the journal must do
            run.close(save=False)
            raise
        run.close()
    if run.status.fault and options.exit:
        raise Refused(
            f"The run stopped at a fault, and was saved at step {run.state.step:,}. "
            "Serve it again without --exit to look into it."
        )


def _stop_on_signals(run: Run) -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        run.request_stop()
        if number == signal.SIGINT:  # a second Ctrl-C gets out of a step that hangs
            signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # a dropped SSH connection, unless under nohup
        signal.signal(signal.SIGHUP, stop)
