"""No-op jobs through other durable queues, with every commit synced to disk.

As for vmplan, the clock runs from the first submit until the last result is committed; starting up
and making tables are left out. Each peer is imported by its own trial alone.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.durable import IN_FLIGHT
from benchmarks.trial import Figures, require

_TIMEOUT = 600


def huey(count: int, workers: int) -> Figures:
    """huey has no batch submit, and records that a job is done only by storing its result."""
    from huey import SqliteHuey

    queue = SqliteHuey(filename="huey.db", journal_mode="wal", fsync=True, store_none=True)
    applied = []

    @queue.task()
    def apply(vm: str) -> None:
        applied.append(vm)

    consumer = queue.create_consumer(workers=workers, periodic=False, check_worker_health=False)
    began = time.perf_counter()
    for i in range(count):
        apply(f"vm{i:07}")
    consumer.start()
    try:
        _until(lambda: len(applied) == count and queue.result_count() == count)
        return {"rate": count / (time.perf_counter() - began)}
    finally:
        consumer.stop(graceful=True)


def dbos(count: int, queued: bool) -> Figures:
    """A workflow without steps for each job: enqueued in one transaction, or called from threads.

    A called workflow spares the queue's polling and one commit, but is not durable while it waits.
    """
    import sqlalchemy
    from dbos import DBOS, DBOSClient

    url = _postgres()
    engine = sqlalchemy.create_engine(
        url.replace("postgresql:", "postgresql+psycopg:"), pool_size=IN_FLIGHT + 5
    )
    # Without a Conductor key or an OTLP endpoint it connects to nothing but its database.
    config = {"system_database_engine": engine, "enable_otlp": False, "log_level": "ERROR"}
    DBOS(config={"name": "bench", **config})
    applied, vms = [], [f"vm{i:07}" for i in range(count)]

    @DBOS.workflow(name="apply")
    def apply(vm: str) -> None:
        applied.append(vm)

    def succeeded() -> int:
        with engine.connect() as connection:
            query = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'"
            return connection.exec_driver_sql(query).scalar()

    DBOS.launch()
    try:
        if queued:
            DBOS.register_queue("jobs", worker_concurrency=IN_FLIGHT, polling_interval_sec=0.01)
            client = DBOSClient(system_database_engine=engine, application_name="bench")
            options = {"queue_name": "jobs", "workflow_name": "apply"}
            # DBOS takes a moment to notice a new queue, which is no part of the work.
            DBOS.enqueue_workflow("jobs", apply, "first").get_result(polling_interval_sec=0.01)
            began = time.perf_counter()
            with engine.begin() as connection:
                for vm in vms:
                    client.enqueue_in_transaction(connection, options, vm)
        else:
            apply("first")
            began = time.perf_counter()
            with ThreadPoolExecutor(IN_FLIGHT) as threads:
                list(threads.map(apply, vms))
        _until(lambda: len(applied) > count and succeeded() > count)
        return {"rate": count / (time.perf_counter() - began)}
    finally:
        DBOS.destroy()


async def procrastinate(count: int, pool: int) -> Figures:
    """One batch submit, and one worker that stops when the queue is empty."""
    from procrastinate import App, PsycopgConnector

    app = App(connector=PsycopgConnector(conninfo=_postgres(), min_size=pool, max_size=pool))

    @app.task(name="apply")
    async def apply(vm: str) -> None:
        pass

    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        began = time.perf_counter()
        await apply.batch_defer_async(*({"vm": f"vm{i:07}"} for i in range(count)))
        await app.run_worker_async(concurrency=IN_FLIGHT, wait=False, listen_notify=False)
        seconds = time.perf_counter() - began
        done = len(list(await app.job_manager.list_jobs_async(status="succeeded")))
    require(done == count, f"{done} of {count} jobs were done")
    return {"rate": count / seconds}


def _postgres() -> str:
    import psycopg

    with psycopg.connect(url := os.environ["VMPLAN_DB"]) as connection:
        for setting in "fsync", "synchronous_commit":
            found = connection.execute("SELECT current_setting(%s)", [setting]).fetchone()
            require(found == ("on",), f"PostgreSQL's {setting} is not on")
    return url


def _until(finished: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _TIMEOUT
    while not finished():
        require(time.monotonic() < deadline, f"the jobs were not done within {_TIMEOUT} s")
        time.sleep(0.005)
