"""The dashboard in a real terminal. Linux only."""

import fcntl
import os
import signal
import struct
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numpy as np

# The command itself, but ignoring SIGCONT: Textual takes that for a return from Ctrl-Z, and sets itself up again.
ENTRY = """
from textual.drivers.linux_driver import LinuxDriver
LinuxDriver._sigcont_application = lambda *_: None
from wlab.cli.main import main
main()
"""


class Terminal:
    """`wlab tui` on a pseudo-terminal of 160x48."""

    def __init__(self, address: str) -> None:
        self.fd, other = os.openpty()
        fcntl.ioctl(other, termios.TIOCSWINSZ, struct.pack("4H", 48, 160, 0, 0))
        line = [sys.executable, "-c", ENTRY, "tui", "--server", address]
        self.process = subprocess.Popen(
            line, stdin=other, stdout=other, stderr=other, env=os.environ | {"TERM": "xterm-256color"}
        )
        os.close(other)
        self.writes: list[float] = []
        self._shown = b""
        threading.Thread(target=self._drain, daemon=True).start()
        while not self.writes:
            time.sleep(0.05)

    def _drain(self) -> None:
        with suppress(OSError):
            while chunk := os.read(self.fd, 2**16):
                self._shown = (self._shown + chunk)[-8000:]
                self.writes.append(time.perf_counter())

    def press(self, key: str, quiet: float = 0.4) -> tuple[float, float]:
        """The seconds to the first output, and to the last before the screen is quiet."""
        self.writes = []
        start = time.perf_counter()
        os.write(self.fd, key.encode())
        while time.perf_counter() - (self.writes or [start])[-1] < (quiet if self.writes else 2):
            time.sleep(0.01)
        return (self.writes[0] - start, self.writes[-1] - start) if self.writes else (np.nan, np.nan)

    def usage(self) -> tuple[float, float]:
        """Seconds of CPU, and MiB resident."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().split()
        seconds = (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
        resident = int(fields[23]) * os.sysconf("SC_PAGE_SIZE") / 2**20
        return seconds, resident

    def wait_until_idle(self) -> None:
        """Wait until the dashboard has processed all that the server has to send."""
        before = -1.0
        while (now := self.usage()[0]) - before > 0.04:
            before = now
            time.sleep(2)

    def close(self) -> None:
        os.write(self.fd, b"q")
        assert self.process.wait(30) == 0, (self.process.returncode, self._shown.decode(errors="replace"))


@contextmanager
def dashboard(address: str) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Gives a context in which its process is suspended, for the baseline."""
    terminal = Terminal(address)

    @contextmanager
    def suspended() -> Iterator[None]:
        terminal.process.send_signal(signal.SIGSTOP)
        yield
        terminal.process.send_signal(signal.SIGCONT)

    time.sleep(2)
    yield suspended
    terminal.close()
