"""Client for the Bulkhead text-to-image server and its stage workers."""

from bulkhead.errors import Cancelled, Declined, Error, Invalid, Lost
from bulkhead.stage_pb2 import Adapter, Sampling
from bulkhead.tensors import SharedTensor
from bulkhead.worker import StageResult, Worker

__all__ = [
    "Adapter",
    "Cancelled",
    "Declined",
    "Error",
    "Invalid",
    "Lost",
    "Sampling",
    "SharedTensor",
    "StageResult",
    "Worker",
]
