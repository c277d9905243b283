"""A worker process of our own."""

import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from bulkhead.errors import Invalid, Lost

_BAD_FLAGS_OR_FILES = 2


def _end(process: subprocess.Popen[bytes], folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # a forked child
        return
    process.kill()  # a worker owns nothing that needs tidying
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)


class WorkerProcess:
    """Bound in a private folder. Ended by end(), with the last reference, or at exit."""

    def __init__(self, command: Sequence[str]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="bulkhead-"))
        self.endpoint = f"ipc://{folder}/worker"
        self._log = folder / "log"
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [*command, "--bind", self.endpoint], stdin=subprocess.DEVNULL, stderr=log
                )
        except OSError:
            shutil.rmtree(folder)
            raise
        self.end = weakref.finalize(self, _end, self._process, folder, os.getpid())

    def check_alive(self) -> None:
        status = self._process.poll()
        if status is None:
            return
        said = self._log.read_text(errors="replace").strip()[-4000:]
        if status == _BAD_FLAGS_OR_FILES:
            raise Invalid(said)
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
        raise Lost(f"the worker {ending}" + (f": {said}" if said else ""))
