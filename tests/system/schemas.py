"""The two schemas as Python modules: `from schemas import job_pb2, stage_pb2`."""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

with tempfile.TemporaryDirectory() as folder:
    subprocess.run(
        ["protoc", "-I.", f"--python_out={folder}", "proto/stage.proto", "proto/job.proto"],
        cwd=ROOT,
        check=True,
    )
    sys.path.insert(0, folder)
    stage_pb2 = importlib.import_module("proto.stage_pb2")
    job_pb2 = importlib.import_module("proto.job_pb2")
    sys.path.remove(folder)
