"""A server driven through the command line, with nothing but the standard library."""

import contextlib
import json
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

TIMEOUT_S = 300


@dataclass
class Work:
    programs: Path
    model: str = "random:z-image"
    device: str = "cuda:0"
    size: str = "1024x1024"
    steps: int = 8


@contextlib.contextmanager
def running(*command: object) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen([str(word) for word in command]) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)


class Server:
    def __init__(self, work: Work, folder: Path, process: "subprocess.Popen[bytes]") -> None:
        self.work = work
        self.folder = folder
        self.process = process

    def start_command(self, *words: object) -> "subprocess.Popen[bytes]":
        command = [self.work.programs / "bulkhead", *words, "--json"]
        command += ["--connect", f"ipc://{self.folder}/jobs"]
        return subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE)

    def await_status(self, condition: Callable[[Json], object]) -> Json:
        until = time.monotonic() + TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < until:
            if (self.folder / "jobs").exists():
                text = self.start_command("status").communicate()[0]
                if text and condition(status := json.loads(text)):
                    return status
            time.sleep(0.01)
        raise RuntimeError("the server did not reach the awaited state")

    def settle(self) -> Json:
        calm = {"idle", "spare", "standby", "unavailable"}
        return self.await_status(
            lambda status: status["ready"] and all(w["state"] in calm for w in status["workers"])
        )

    def render(
        self, *more: object, meanwhile: Callable[[], None] = lambda: None
    ) -> tuple[Json, bytes]:
        path = self.folder / "picture.png"
        settings = ["--size", self.work.size, "--steps", self.work.steps, "--seed", 7]
        with self.start_command("generate", "a pear", *settings, *more, "-o", path) as command:
            meanwhile()
            text = command.communicate(timeout=TIMEOUT_S)[0]
        if command.returncode:
            raise RuntimeError("the job failed")
        return json.loads(text), path.read_bytes()


@contextlib.contextmanager
def serving(work: Work, *flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        command = [work.programs / "bulkhead", "serve", "--bind", f"ipc://{folder}/jobs"]
        with running(*command, "--model", work.model, "--device", work.device, *flags) as process:
            server = Server(work, Path(folder), process)
            server.settle()
            yield server


def attempts(result: Json, stage: str) -> list[Json]:
    return [attempt for attempt in result["attempts"] if attempt["stage"] == stage]
