"""Kills, streaming and adapters in 8 bits. Nothing may go to the CPU."""

import numpy as np
import pytest

from containers import read_safetensors, write_safetensors
from reference.metrics import psnr_db
from references import DATA
from sampling import check_a_kill_changes_no_byte
from serving import Server

ON_THE_CARD = ("--device", "cuda:0", "--no-cpu-fallback")
JOB = {"width": 512, "height": 512, "seed": 7, "steps": 2}


# Each ceiling is less than the DiT in 8 bits and the three workers' contexts.
@pytest.mark.parametrize(
    ("model", "precision", "ceiling"),
    [
        ("random:qwen-image-2.1", "fp8", "6G"),
        ("random:flux2-klein", "int8", "4608M"),
        ("random:flux2-klein-9b", "fp8", "7G"),
        ("random:flux3-klein", "fp8", "5G"),
        ("random:krea2", "int8", "8G"),
        ("random:moss-image", "fp8", "5G"),
    ],
)
def test_neither_a_kill_nor_streaming_changes_a_byte(build, model, precision, ceiling):
    flags = ["--model", model, "--precision", precision, *ON_THE_CARD]
    with Server(build, *flags) as server:
        resident = server.connect().generate(**JOB)
        assert resident.route("dit") == ["cuda:0 done"], resident.message
        assert "streamed" not in resident.attempts("dit")[0].message
        assert server.workers("dit", precision=precision)
        assert resident.picture.std() > 0
        check_a_kill_changes_no_byte(server, JOB | {"steps": 24}, after_step=2)
    with Server(build, *flags, "--vram", ceiling) as server:
        streamed = server.connect().generate(**JOB)
        assert streamed.pixels == resident.pixels
        assert "streamed" in streamed.attempts("dit")[-1].message


def test_a_lora_in_int8_does_what_it_does_in_bf16(build, tmp_path):
    weights = read_safetensors(DATA / "../../demo/transformer/diffusion_pytorch_model.safetensors")
    draw, lora = np.random.default_rng(1).standard_normal, {}
    for name, weight in weights.items():
        if name.startswith("layers.") and weight.ndim == 2:
            layer = "transformer." + name.removesuffix(".weight")
            lora[f"{layer}.lora_A.weight"] = draw((4, weight.shape[1]), np.float32) / 10
            lora[f"{layer}.lora_B.weight"] = draw((len(weight), 4), np.float32) / 10
    write_safetensors(tmp_path / "noise.safetensors", lora)
    plain = {"prompt": "a red circle on a blue background", "seed": 1}
    adapted = plain | {"adapters": [{"name": "noise", "scale": 1}]}
    flags = ["--model", "demo", "--lora-dir", tmp_path, *ON_THE_CARD, "--precision"]
    with Server(build, *flags, "bf16") as server:
        expected = server.connect().generate(**adapted).picture
    with Server(build, *flags, "int8") as server:
        base, ours, again = (server.connect().generate(**job) for job in (plain, adapted, plain))
        assert server.workers("dit", precision="int8")
        assert base.pixels == again.pixels != ours.pixels
        assert psnr_db(ours.picture, expected) > psnr_db(base.picture, expected) + 6


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("random:flux2-klein", "bf16"),
        ("random:flux2-klein", "int8"),
        ("random:qwen-image:q4tp", "bf16"),
    ],
)
def test_two_streams_take_a_lora_as_on_portable_kernels(build, tmp_path, model, precision):
    """Hopper launches the image's and the text's products as one, but not packed or patched ones.
    Each block here has another pair that is patched on one side, on the other, or on both."""
    layers = ["to_v", "add_v_proj", "to_out.0", "to_add_out"]
    draw, lora = np.random.default_rng(1).standard_normal, {}
    for block, chosen in enumerate([layers[::2], layers[1::2], layers]):
        for layer in chosen:
            stem = f"transformer.transformer_blocks.{block}.attn.{layer}"
            lora[f"{stem}.lora_A.weight"] = draw((16, 3072), np.float32) / 10
            lora[f"{stem}.lora_B.weight"] = draw((3072, 16), np.float32) / 10
    write_safetensors(tmp_path / "noise.safetensors", lora)
    plain = JOB | {"width": 1024, "height": 1024}
    adapted = plain | {"adapters": [{"name": "noise", "scale": 1}]}
    flags = ["--model", model, "--precision", precision, "--lora-dir", tmp_path, *ON_THE_CARD]

    def pictures(*kernels):
        with Server(build, *flags, *kernels) as server:
            return [server.connect().generate(**job).picture for job in (plain, adapted)]

    ours, portable = pictures(), pictures("--portable-kernels", "--no-cudnn")
    unlike = psnr_db(*portable)
    assert min(map(psnr_db, ours, portable)) > unlike + 6
