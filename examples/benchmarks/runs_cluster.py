"""The calling process's share of a stored run's processor time, on a cluster of two local processes.

The run without trades stores every surface: once in a folder that the workers reach, and once in the caller's
memory, which they do not.
"""

import tempfile
import time

import numpy as np
from distributed import Client, SubprocessCluster
from portfolio_bank import KEEP, arguments
from portfolio_book import parser
from printing import print_table

import simcal as sc

MANY = 64


def measure(client, title, store, **given):
    def seconds():
        workers = sum(client.run(time.process_time).values())
        return np.array([time.process_time(), client.run_on_scheduler(time.process_time), workers])

    start = seconds()
    sc.simulate(**given, store=store, overwrite=True)
    caller, scheduler, workers = spent = seconds() - start
    times = (f"{each:.1f} s" for each in (caller, scheduler, workers))
    share = caller / spent.sum()
    return title, *times, f"{share:.1%}", f"{1 / (share + (1 - share) / MANY):.0f}"


def rows(scale, is_small):
    workers = 1 if is_small else 2
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    bank = arguments(*(max(round(scale * count), 3) for count in (20, 9500, 400, 100, 200)))
    surfaces = {name: bank[name] for name in ("times", "calibrator")} | {"model": bank["model"]["U0"]}
    with (
        tempfile.TemporaryDirectory() as folder,
        SubprocessCluster(n_workers=workers, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(workers)
        small = arguments(1, 2, 0, 0, 1, years=1) if is_small else arguments(3, 10, 4, 1, 2, years=1)
        paths = 64 if is_small else 512
        first = measure(
            client, "A first run, which loads the kernels", f"{folder}/first", **small, paths=paths
        )
        if is_small:
            yield first
            return
        yield measure(
            client, f"The bank's book, times {scale:g}", f"{folder}/bank", **bank, paths=5000, keep=KEEP
        )
        paths = min(round(300_000 * scale), 60_000)  # about 1 GB
        yield measure(
            client, "Surfaces, written by the workers", f"{folder}/surfaces", **surfaces, paths=paths
        )
        yield measure(client, "Surfaces, written by the caller", "memory://surfaces", **surfaces, paths=paths)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("scale", nargs="?", type=float, default=0.1, help="of the book in portfolio_bank.py")
    given = options.parse_args()
    titles = ["Run", "Caller", "Scheduler", "Workers", "The caller's share", f"Most speed-up on {MANY}"]
    print_table(titles, rows(given.scale, given.small))
