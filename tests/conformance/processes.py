"""A process for each case, so that a crash counts. Each is forked from one that has imported everything."""

import gc
import multiprocessing
import signal
from multiprocessing.connection import wait

import torch

import xpuc
from tests.conformance.results import Outcome, Result
from xpuc.runtime.drivers.opencl.driver import load_cpu_runtime

_CPU_SECONDS = 120


def warm_up(targets):
    """Much of PyTorch loads on first use. No driver may start here: it would not survive a fork."""
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Softmax(1))
    xpuc.compile(model, (torch.ones(2, 3),), targets=targets)
    load_cpu_runtime()
    gc.freeze()
    gc.disable()


def in_processes(function, cases, jobs, share):
    """Yields each case with the `Result` of `function(*case)`. A process takes `share` cases, one by one."""
    context, waiting, running = multiprocessing.get_context("fork"), list(cases), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            reader, writer = context.Pipe(duplex=False)
            own, waiting = waiting[:share], waiting[share:]
            process = context.Process(target=_serve, args=(writer, function, own))
            process.start()
            writer.close()
            running[reader] = own, process
        for reader in wait(list(running)):
            own, process = running[reader]
            try:
                result = reader.recv()
            except EOFError:
                running.pop(reader)
                reader.close()
                process.join()
                if not own:
                    continue
                result, waiting = Result(Outcome.CRASH, f"exit code {process.exitcode}"), own[1:] + waiting
            yield own.pop(0), result


def _serve(writer, function, cases):
    for case in cases:
        # With no handler, the signal ends the process even in the midst of native code.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        writer.send(function(*case))
