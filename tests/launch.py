"""Runs a function on several gloo ranks, forked from this process so that nothing is imported twice."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch.distributed as dist

GIVE_UP_AFTER = 300


class Failure(str):
    """The traceback of a rank that raised."""

    @property
    def message(self):
        return self.strip().splitlines()[-1]


def on_ranks(count, work, *, timeout=120, failing=False):
    """Each rank's `work(rank)`. With `failing`, a rank that raises gives a Failure and one that dies gives None."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=_run, args=(rank, count, work, timeout, folder)) for rank in range(count)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + GIVE_UP_AFTER
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, "ranks hang"
        paths = [folder / f"result{rank}" for rank in range(count)]
        results = [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
    failures = [result for result in results if isinstance(result, Failure)]
    assert failing or not (failures or any(process.exitcode for process in processes)), "\n".join(set(failures))
    return results


def _run(rank, count, work, timeout, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    try:
        # As without torchrun, rank 0 hosts the store, which therefore ends with it.
        limit = datetime.timedelta(seconds=timeout)
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, count, is_master=True, timeout=limit, wait_for_workers=False)
            (folder / "new").write_text(str(store.port))
            (folder / "new").rename(folder / "port")
        else:
            while not (folder / "port").exists():
                time.sleep(0.01)
            store = dist.TCPStore("127.0.0.1", int((folder / "port").read_text()), count, timeout=limit)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=limit)
        dist.barrier()
        result = work(rank)
    except BaseException:
        result = Failure(traceback.format_exc())
    (folder / f"result{rank}").write_bytes(pickle.dumps(result))
