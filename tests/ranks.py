"""Running a function on several real ranks over loopback."""

import multiprocessing
import os
import pickle
import socket
import time
import traceback

FORK = multiprocessing.get_context("fork")  # A rank then needn't load torch again.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def outcomes(size, function, timeout=120):
    """What `function(rank)` returned or raised on each rank; None for a rank that died."""
    import torch.distributed as dist

    # The store is ours, as it is torchrun's in a real job. It listens on loopback only.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]

    def main(rank, pipe):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), TORCHELASTIC_USE_AGENT_STORE="True")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        try:
            outcome = function(rank)
        except BaseException as error:
            traceback.print_exc()
            outcome = error
        pipe.send_bytes(pickle.dumps(outcome))

    processes, pipes = [], []
    for rank in range(size):
        ours, theirs = FORK.Pipe(duplex=False)
        processes.append(FORK.Process(target=main, args=(rank, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    deadline, found = time.monotonic() + timeout, []
    try:
        for pipe in pipes:
            assert pipe.poll(max(0, deadline - time.monotonic())), "a rank hangs"
            try:
                found.append(pickle.loads(pipe.recv_bytes()))
            except EOFError:
                found.append(None)
    finally:
        for process in processes:
            process.kill()
            process.join()
        del store
    return found


def results(size, function):
    found = outcomes(size, function)
    for outcome in found:
        if isinstance(outcome, BaseException):
            raise outcome
    return found
