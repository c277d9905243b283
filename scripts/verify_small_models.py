"""Compare Bulkhead with PyTorch on trained weights that share the real models' architectures.

Downloads Qwen/Qwen3-0.6B (1.5 GB), to stand as Z-Image's text encoder, and
stabilityai/sd-vae-ft-mse (335 MB), which is a FLUX-class autoencoder with four channels.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import diffusers
import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image

from reference import autoencoders
from reference.comparison import Comparison, default_device
from reference.families import quieten
from reference.options import add_programs_option
from reference.request import Request
from reference.sources import Folder
from verify import PROMPT

ROOT = Path(__file__).resolve().parents[1]


def fetch(repository: str) -> Path:
    if Path(repository).is_dir():
        return Path(repository).resolve()
    return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def compare_text(comparison: Comparison, qwen: Path, folder: Path) -> None:
    """Makes `folder` the demo's, but for its text encoder and tokenizer."""
    for part in ("text_encoder", "tokenizer"):
        (folder / part).symlink_to(qwen)
    for part in ("model_index.json", "scheduler"):
        (folder / part).symlink_to(ROOT / "demo" / part)
    comparison.text(Folder(folder), Request(PROMPT, 16, 16, 1, 4.0, negative="blurry, " * 40))


def compare_autoencoder(comparison: Comparison, folder: Path) -> None:
    vae = diffusers.AutoencoderKL.from_pretrained(folder)
    picture = Image.open(ROOT / "tests" / "data" / "inputs" / "picture.png").resize((160, 96))
    latents = autoencoders.encode(vae, np.asarray(picture))[None]
    comparison.vae(vae, folder, {"f32": latents, "bf16": latents})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_programs_option(parser)
    parser.add_argument("--device", default=default_device(), help="cpu or cuda:N")
    parser.add_argument("--stage", nargs="+", choices=("text", "vae"), default=["text", "vae"])
    parser.add_argument("--precision", nargs="+", choices=("f32", "bf16"), default=["f32", "bf16"])
    parser.add_argument("--qwen3", default="Qwen/Qwen3-0.6B", help="a hub name or a folder")
    parser.add_argument("--vae", default="stabilityai/sd-vae-ft-mse", help="likewise")
    options = parser.parse_args()
    quieten()
    comparison = Comparison(options.programs, options.device, options.precision)
    if "text" in options.stage:
        with tempfile.TemporaryDirectory() as folder:
            compare_text(comparison, fetch(options.qwen3), Path(folder))
    if "vae" in options.stage:
        compare_autoencoder(comparison, fetch(options.vae))
    sys.exit(0 if comparison.passed else 1)


if __name__ == "__main__":
    main()
