"""One of two gloo ranks: `python -m ranks.rank FOLDER RANK MODULE.JOB...` runs the jobs in turn."""

import datetime
import importlib
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch.distributed as dist
from ranks.jobs import bind_before_the_process_group_exists


def main(folder, rank, *jobs):
    warnings.simplefilter("ignore")
    bind_before_the_process_group_exists()
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
    )
    store = dist.FileStore(f"{folder}/store-{jobs[0]}", 2)
    dist.init_process_group(
        "gloo", store=store, rank=int(rank), world_size=2, timeout=datetime.timedelta(seconds=90)
    )
    for job in jobs:
        try:
            module, _, name = job.partition(".")
            getattr(importlib.import_module(f"ranks.{module}"), name)(Path(folder))
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        Path(folder, f"{job}-{rank}").write_text(outcome)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
