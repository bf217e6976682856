"""Programs that fork, exit or take signals. Each runs as a process of its own: `python programs.py NAME`."""

import sys

if sys.argv[1] == "with_greenlets":
    import gevent.monkey

    gevent.monkey.patch_all()

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
import time

import popq
import popq.aio

client = popq.connect()


def keep_sending(topic):
    while True:
        client.send(topic, "x")


def in_background(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()


def send_one(number):
    return client.send("jobs", str(number))


def fork_while_busy():
    """As gunicorn does after it has loaded the application. Each child forks again."""
    for _ in range(4):
        in_background(keep_sending, "noise")
    for number in range(10):
        if not (child := os.fork()):
            send_one(number)
            if not (grandchild := os.fork()):
                send_one(number + 10)
                client.close()
                sys.exit()
            sys.exit(os.waitpid(grandchild, 0)[1] != 0)
        assert os.waitpid(child, 0)[1] == 0
    send_one(20)


def fork_a_pool():
    send_one(20)
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(send_one, range(20))


def fork_workers():
    """The parent has run a worker, and a child's handler forks too."""

    def handle(job):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(send_one, [int(job.text())])

    client.send_batch("inputs", map(str, range(21)))
    client.work("inputs", handle, max_jobs=1)
    work = lambda: client.work("inputs", handle, max_jobs=10)  # noqa: E731
    children = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
    for step in ("start", "join"):
        for child in children:
            getattr(child, step)()


def fork_in_a_handler():
    def handle(_):
        if not (child := os.fork()):
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    client.send("jobs", "x")
    client.work("jobs", handle, max_jobs=1)


def fork_in_an_outage():
    impatient = popq.connect(call_timeout=3)
    print("connected", flush=True)
    sys.stdin.readline()
    if os.fork():
        sys.exit(os.wait()[1] != 0)
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    assert impatient.work("jobs", lambda _: None, max_jobs=1).acked == 1


def with_greenlets():
    waiting = gevent.spawn(client.work, "jobs", lambda job: print(job.text()), max_jobs=1)
    gevent.sleep(0.1)
    client.send("jobs", "ran")
    waiting.get()


def exit_while_busy():
    started = threading.Semaphore(0)

    async def wait_async():
        await (await popq.aio.connect()).pop("empty", wait="5m")

    def never_return(_):
        started.release()
        time.sleep(600)

    client.send("stuck", "x")
    in_background(client.work, "stuck", never_return)
    in_background(client.work, "noise", lambda _: started.release())
    in_background(client.pop, "empty", 1, "5m")
    in_background(asyncio.run, wait_async())
    for _ in range(4):
        in_background(keep_sending, "noise")
    for _ in range(20):
        started.acquire()
    sys.exit(7)


def interrupted_pop():
    try:
        client.pop("jobs", wait="1m")
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    print(client.pop("jobs", wait="5m")[0].attempt)


def interrupted_stream():
    for _ in client.consume("jobs"):
        pass


def interrupted_task():
    async def wait():
        await (await popq.aio.connect()).pop("jobs", wait="5m")

    asyncio.run(wait())


def workers_in_threads():
    """One signal drains all workers, and the program's own handler hears of it and is put back."""

    def own(*_):
        print("own handler")

    signal.signal(signal.SIGTERM, own)
    other = threading.Thread(target=client.work, args=("other", print))
    other.start()
    client.work("jobs", print)
    other.join()
    assert signal.getsignal(signal.SIGTERM) is own
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def signal_in_another_thread():
    """The kernel may give a signal to any thread, and then interrupts no call of the main one."""

    def take_signal():
        sys.stdin.readline()
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

    async def work():
        async with await popq.aio.connect() as connection:
            await connection.work("jobs", print)

    in_background(take_signal)
    asyncio.run(work())


def signal_within_a_signal():
    """Python runs the handler of a second signal in the middle of that of the first."""
    orders = []

    class Worker:
        def call(self, order, _):
            orders.append(order)
            if len(orders) == 1:
                signal.raise_signal(signal.SIGINT)

    with popq._signals.draining(Worker()):
        signal.raise_signal(signal.SIGTERM)
    print(*orders)


globals()[sys.argv[1]]()
