"""The flag of every script that runs Bulkhead."""

import argparse
from pathlib import Path


def _programs(text: str) -> Path:
    if not (Path(text) / "bulkhead-worker").is_file():
        raise argparse.ArgumentTypeError(f"{text} holds no bulkhead-worker; run make first")
    return Path(text)


def add_programs_option(parser: argparse.ArgumentParser) -> None:
    built = Path(__file__).resolve().parents[2] / "build" / "bin"
    parser.add_argument(
        "--programs", type=_programs, default=str(built), help="the folder of Bulkhead's programs"
    )
