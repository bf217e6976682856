"""The Python client through forks, exits and signals."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from agents import PATIENCE_S, eventually


@contextlib.contextmanager
def running(name):
    command = [
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        Path(__file__).with_name("programs.py"),
        name,
    ]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def end_of(process):
    output, errors = process.communicate(timeout=PATIENCE_S)
    return process.returncode, output, errors


@pytest.fixture(autouse=True)
def group(popq_client):
    popq_client.create_group("jobs")


@pytest.mark.parametrize("name", ["fork_while_busy", "fork_a_pool", "fork_workers"])
def test_a_client_works_on_both_sides_of_a_fork(popq_client, name):
    with running(name) as process:
        assert end_of(process) == (0, "", "")
    assert sorted(int(each.text()) for each in popq_client.find("jobs")) == list(range(21))


def test_a_child_of_a_handler_exits_with_its_own_status():
    with running("fork_in_a_handler") as process:
        assert end_of(process) == (0, "3\n", "")


def test_a_worker_that_is_forked_during_an_outage_waits_for_the_broker(popq_broker, popq_client):
    popq_client.send("jobs", "x")
    with running("fork_in_an_outage") as process:
        assert process.stdout.readline() == "connected\n"
        popq_broker.kill()
        print(file=process.stdin, flush=True)
        assert "waiting for the broker" in process.stdout.readline()
        popq_broker.restart()
        assert end_of(process)[0] == 0


def test_a_worker_runs_among_greenlets():
    with running("with_greenlets") as process:
        assert end_of(process) == (0, "ran\n", "")


def test_an_exit_with_calls_under_way_neither_hangs_nor_aborts():
    for _ in range(10):
        with running("exit_while_busy") as process:
            assert end_of(process) == (7, "", "")


@pytest.mark.parametrize("name", ["interrupted_stream", "interrupted_task"])
def test_ctrl_c_ends_a_long_wait(counts, name):
    with running(name) as process:
        eventually(lambda: counts().waiting)
        process.send_signal(signal.SIGINT)
        status, _, errors = end_of(process)
    assert (status, errors.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")


def test_an_interrupted_pop_takes_no_message_from_the_next(popq_client, counts):
    with running("interrupted_pop") as process:
        eventually(lambda: counts().waiting)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        popq_client.send("jobs", "x")
        assert end_of(process) == (0, "1\n", "")


def test_one_signal_drains_the_workers_of_all_threads(popq_client, counts):
    popq_client.create_group("other")
    with running("workers_in_threads") as process:
        eventually(lambda: counts().waiting and counts("other").waiting)
        process.terminate()
        assert end_of(process) == (0, "own handler\n", "")


def test_a_signal_to_another_thread_drains_a_worker_on_asyncio(counts):
    with running("signal_in_another_thread") as process:
        eventually(lambda: counts().waiting)
        assert end_of(process) == (0, "", "")


def test_a_second_signal_counts_while_the_first_is_being_handled():
    with running("signal_within_a_signal") as process:
        assert end_of(process) == (0, "drain hurry\n", "")
