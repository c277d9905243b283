"""A diffusers pipeline that hands its latents to a Bulkhead VAE worker.

    python diffusers_decode.py demo "a red circle" circle.png --size 256 --compare

The decode runs in a process of its own, so it can take another card, and its failure cannot take
the pipeline with it. This is for Z-Image and Lumina 2, whose pipelines return latents unpacked.
"""

import argparse

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image

import bulkhead


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Sample with diffusers; decode with Bulkhead.")
    parser.add_argument("model", help="a pipeline's folder")
    parser.add_argument("prompt")
    parser.add_argument("output")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--guidance", type=float, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="the pipeline's: cpu or cuda:N")
    parser.add_argument("--vae-device", default="cpu", help="the worker's")
    parser.add_argument("--worker", default="bulkhead-worker", help="the program to start")
    parser.add_argument("--compare", action="store_true", help="decode with diffusers as well")
    return parser.parse_args()


def main() -> None:
    given = parse_arguments()
    precision, dtype = ("f32", torch.float32) if given.device == "cpu" else ("bf16", torch.bfloat16)
    pipeline = DiffusionPipeline.from_pretrained(given.model, dtype=dtype).to(given.device)

    def sample(output_type: str) -> torch.Tensor:
        output = pipeline(
            given.prompt,
            width=given.size,
            height=given.size,
            num_inference_steps=given.steps,
            guidance_scale=given.guidance,
            generator=torch.Generator().manual_seed(given.seed),
            output_type=output_type,
        )
        return output.images[0].float().cpu()

    with bulkhead.Worker.start(
        "vae", given.model, given.vae_device, flags=["--precision", precision], program=given.worker
    ) as vae:
        latent = bulkhead.SharedTensor.from_array(sample("latent").numpy())
        pixels = vae.decode(latent).tensors[0].numpy()
    Image.fromarray(pixels).save(given.output)

    if given.compare:
        theirs = (sample("pt").permute(1, 2, 0).numpy() * 255).round()
        gaps = np.abs(theirs - pixels)
        print(f"{np.count_nonzero(gaps)} of {gaps.size} values differ, by at most {gaps.max():g}")


if __name__ == "__main__":
    main()
