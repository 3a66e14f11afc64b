"""Context parallelism on gloo, against one process. ring_worker.py holds the checks."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

WORKER = Path(__file__).with_name("ring_worker.py")


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_equal_one_process(device, ranks, tmp_path):
    environment = (
        os.environ | {"OMP_NUM_THREADS": "1"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    )
    with contextlib.ExitStack() as cleanup:
        workers = []
        for rank in range(ranks):
            command = [sys.executable, WORKER, rank, ranks, tmp_path / "store", device]
            workers.append(cleanup.enter_context(subprocess.Popen(list(map(str, command)), env=environment)))
            cleanup.callback(workers[-1].kill)
        assert [worker.wait(300) for worker in workers] == [0] * ranks
