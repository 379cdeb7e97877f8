"""The options that move a command's work to a dask cluster."""

import contextlib
import logging
import signal
from collections.abc import Iterator
from typing import Annotated

import typer

Workers = Annotated[
    int | None,
    typer.Option(
        min=1, max=1024, metavar="N", help="Start a local cluster of N processes, in place of threads."
    ),
]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use your dask.distributed cluster.")]
_NO_TLS_SETTINGS = (
    "a tls:// address needs certificates. In dask's configuration, set distributed.comm.tls.ca-file, "
    "distributed.comm.tls.client.cert and distributed.comm.tls.client.key"
)


@contextlib.contextmanager
def cluster(workers: int | None, scheduler: str | None) -> Iterator[None]:
    if workers is None and scheduler is None:
        yield
        return
    from distributed import Client, KilledWorker, Security

    from simcal.cli.terminal import note
    from simcal.errors import InputError
    from simcal.simulation.workers import check_workers

    if workers and scheduler:
        raise InputError("give --workers or --scheduler, not both")
    if scheduler:
        try:
            if scheduler.startswith("tls://") and not Security().get_connection_args("client")["ssl_context"]:
                raise ValueError(_NO_TLS_SETTINGS)
            client = Client(scheduler)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot use the dask scheduler at {scheduler}: {error}") from None
    else:
        # Workers inherit this, so Ctrl-C reaches only the command, which stops them in good order.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            client = Client(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                silence_logs=logging.CRITICAL,
            )
        finally:
            signal.signal(signal.SIGINT, handler)
    with client:
        if not client.nthreads():
            note("Waiting for the cluster's first worker.")
            client.wait_for_workers(1)
        check_workers(client)
        try:
            yield
        except KilledWorker:
            raise InputError(
                "one chunk of paths killed every worker that tried it, most likely for lack of memory: "
                "use fewer workers or a smaller chunk_size"
            ) from None
