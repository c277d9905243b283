"""A worker for the text stage, which serves embeddings that were computed or edited elsewhere.

    python text_worker.py embeddings.npz ipc:///tmp/text.sock &
    bulkhead serve --worker text@ipc:///tmp/text.sock

The file holds a float32 array [tokens, width] for each prompt, under the prompt's text. Any other
prompt is declined.
"""

import argparse
import os
from collections.abc import Mapping

import numpy as np
import zmq
from google.protobuf.message import DecodeError

from bulkhead import stage_pb2 as pb

Embeddings = Mapping[bytes, np.ndarray]


def decline(reason: pb.DeclineReason, message: str) -> pb.StageReply:
    return pb.StageReply(declined=pb.Declined(reason=reason, message=message))


def publish(segment: str, arrays: list[np.ndarray]) -> pb.StageReply:
    """Creates the segment. From Done on, it is the orchestrator's to unlink."""
    path, done = "/dev/shm/" + os.path.basename(segment), pb.Done()
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        return pb.StageReply(invalid=pb.Invalid(message=str(error)))
    try:
        with open(descriptor, "wb") as file:
            for array in arrays:
                done.outputs.add(
                    segment=segment, offset=file.tell(), dtype=pb.DATA_TYPE_F32, shape=array.shape
                )
                file.write(array.astype("<f4").tobytes())
    except OSError as error:
        os.unlink(path)  # a decline leaves nothing
        return decline(pb.DECLINE_REASON_NO_SHARED_MEMORY, str(error))
    return pb.StageReply(done=done)


def answer(request: pb.StageRequest, embeddings: Embeddings) -> pb.StageReply:
    if request.HasField("describe"):
        width = next(iter(embeddings.values())).shape[1]
        description = pb.Description(
            stage=pb.STAGE_TEXT, pid=os.getpid(), device="cpu", embedding_width=width
        )
        return pb.StageReply(description=description)
    if request.HasField("trim") or request.call.rehearse:
        return pb.StageReply(done=pb.Done())
    if not request.call.HasField("encode_text"):
        return pb.StageReply(invalid=pb.Invalid(message="this worker only encodes text"))
    work = request.call.encode_text
    prompts = [work.prompt, work.negative] if work.guided else [work.prompt]
    if any(prompt not in embeddings for prompt in prompts):
        return decline(pb.DECLINE_REASON_UNSUPPORTED, "no embedding is stored for this prompt")
    return publish(request.call.output_segment, [embeddings[prompt] for prompt in prompts])


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve stored embeddings as a text worker.")
    parser.add_argument("embeddings", help="an .npz file")
    parser.add_argument("endpoint", help="ipc://PATH")
    arguments = parser.parse_args()
    embeddings = {text.encode(): array for text, array in np.load(arguments.embeddings).items()}
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.bind(arguments.endpoint)
    while True:
        sender, *frames = socket.recv_multipart()
        try:
            request = pb.StageRequest.FromString(frames[0])
        except DecodeError:
            request = pb.StageRequest()
        if request.HasField("cancel"):  # calls end at once, so there is none to cancel
            continue
        reply = answer(request, embeddings)
        reply.version, reply.job, reply.attempt = 1, request.job, request.attempt
        socket.send_multipart([sender, reply.SerializeToString()])


if __name__ == "__main__":
    main()
