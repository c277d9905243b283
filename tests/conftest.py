"""What the system tests and the GPU tests share: the programs under test."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def pytest_addoption(parser):
    parser.addoption("--build", default=ROOT / "build", help="the build folder under test")
    parser.addoption("--device", default="cpu", help="for the tests that suit either executor")


@pytest.fixture(scope="session")
def build(request):
    return Path(request.config.getoption("--build")).resolve()


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")
