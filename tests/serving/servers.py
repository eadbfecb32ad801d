"""Servers on loopback, in a thread of the test's process or in a process of their own."""

import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from xpuc.serving import Server

CONTEXT = 1024
NO_END = {"257": -100}
"""A `logit_bias` that bans the tiny language model's end token."""
_COMMAND = "import sys; sys.modules.update(torch=None, transformers=None); import xpuc.cli; xpuc.cli.main()"


class Remote:
    """A server as its clients see it."""

    def __init__(self, url, key=None):
        self.url, self.port = url, int(url.rpartition(":")[2])
        http = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=120, http_client=http
        )
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for(self, name, value, **labels):
        wait_until(lambda: self.metric(name, **labels) == value)

    def close(self):
        self.client.close()
        self.http.close()


def wait_until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it did not happen"
        time.sleep(0.02)
    return result


@contextmanager
def in_thread(*paths, **options):
    with Server(paths, port=0, device="cpu", **options) as server:
        (thread := threading.Thread(target=server.run)).start()
        remote = Remote(server.url, options.get("api_key"))
        remote.models = {name: model.pipeline for name, model in server.models.items()}
        try:
            yield remote
        finally:
            remote.close()
            server.stop()
            thread.join()


@contextmanager
def in_process(log, *arguments, key=None):
    """`xpuc serve`, where PyTorch cannot be imported. Its output goes to the file `log`."""
    command = [sys.executable, "-c", _COMMAND, "serve", *arguments, "--port", "0", "--device", "cpu"]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"listening at (\S+)/v1\n", log.read_text())

    try:
        remote = Remote(wait_until(address)[1], key)
        remote.process = process
        yield remote
        remote.close()
    finally:
        process.kill()
        process.wait()
