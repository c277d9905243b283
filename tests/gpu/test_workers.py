"""Several workers and models on one real card. Nothing may go to the CPU."""

import signal
from pathlib import Path

import pytest

from chaos import Storm
from serving import Server, wait_for

MODELS = Path(__file__).resolve().parents[1] / "data/models"
ONE = ("--device", "cuda:0", "--no-cpu-fallback")
TWO = ("--device", "cuda:0,cuda:0", "--no-cpu-fallback")


def test_two_dit_workers_share_the_jobs_and_stand_in_for_each_other(build):
    job = {"width": 512, "height": 512, "seed": 7, "steps": 30}
    with Server(build, "--model", "random:lumina2", *TWO) as server:
        client = server.connect()
        wait_for(lambda: len(server.workers("dit", state="idle")) == 2)
        results = [client.wait(id) for id in [client.submit(**job) for _ in range(4)]]
        assert len({each.attempts("dit")[0].pid for each in results}) == 2
        assert len({each.pixels for each in results}) == 1

        for number, end in [(signal.SIGKILL, "died"), (signal.SIGSTOP, "hung")]:
            wait_for(lambda: len(server.workers("dit", state="idle")) == 2)
            id = client.submit(**job)
            client.wait_for_step(id, 2)
            server.signal_worker("dit", number, state="busy")
            result = client.wait(id)
            assert result.route("dit") == [f"cuda:0 {end}", "cuda:0 done"]
            assert result.attempts("dit")[-1].first_step >= 2
            assert result.pixels == results[0].pixels


@pytest.mark.parametrize(
    ("model", "side"),
    [
        ("demo", 256),
        (MODELS / "qwen-image", 64),
        ("random:lumina2", 256),
        ("random:lumina2", 1024),
        ("random:z-image", 1024),
    ],
)
def test_split_guidance_gives_the_same_picture(build, model, side):
    job = {"width": side, "height": side, "seed": 7, "steps": 3, "guidance": 3}
    with Server(build, "--model", model, *ONE) as server:
        expected = server.connect().generate(**job).picture
    with Server(build, "--model", model, *TWO, "--split-guidance") as server:
        wait_for(lambda: len(server.workers("dit", state="idle")) == 2)
        result = server.connect().generate(**job)
        assert result.route("dit") == ["cuda:0 done"] * 2
        assert abs(result.picture.astype(int) - expected).max() == 0


def test_models_that_do_not_fit_together_take_turns(build):
    job = {"width": 512, "height": 512, "seed": 7, "steps": 2}
    models = ["--model", "z=random:z-image", "--model", "l=random:lumina2"]
    with Server(build, *models, *ONE, "--vram", "18G", "--prompt-cache", 0) as server:
        client = server.connect()
        z, lumina, z_again, lumina_again = (client.generate(model=name, **job) for name in "zlzl")
        assert z.pixels == z_again.pixels != lumina.pixels == lumina_again.pixels
        [card] = server.status().cards
        assert card.held_bytes <= card.ceiling_bytes == 18 << 30


def test_jobs_survive_random_kills_stops_and_cancels(build):
    with Server(build, "--model", MODELS / "z-image", *TWO, "--prompt-cache", 4) as server:
        storm = Storm(server, seed=1)
        storm.run(100)
        assert storm.tally["pictures"] + storm.tally["cancelled"] == 100
        assert storm.tally["died"]
        server.wait_until_clean()
