"""Many clients: on one server for a long time, and on two behind nginx while one is killed."""

import itertools
import random
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import openai
import pytest

import xpuc
from tests.helpers.manual import PAGES, blocks
from tests.helpers.tools import require_program
from tests.serving.servers import NO_END, Remote, in_process, wait_until
from tests.serving.test_server import CHAT, LONG, post_and_hold
from tests.serving.test_text import chat

pytestmark = pytest.mark.slow

TOKENS = 16


@pytest.fixture(scope="module")
def chats(chat_file):
    """Conversations that begin alike, each with its answer when it is alone."""
    asked = [[{"role": "user", "content": "Tell me " * (n % 7) + f"about {n}"}] for n in range(200)]
    with xpuc.load_language_model(chat_file, "cpu") as model:
        answers = [model.generate(each, max_new_tokens=TOKENS, logit_bias={257: -100}) for each in asked]
        return list(zip(asked, map("".join, answers), strict=True))


def ask(server, messages, stream=False):
    answer = chat(server, messages, max_tokens=TOKENS, logit_bias=NO_END, stream=stream)
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
    return answer.choices[0].message.content


def test_memory_stays_flat_and_no_answer_is_mixed(chat_file, embedder_file, chats, tmp_path):
    with xpuc.load_embedder(embedder_file, "cpu") as model:
        vectors = model.encode([f"text {number}" for number in range(len(chats))])

    def request(number):
        choose = random.Random(number)
        messages, wanted = chats[which := choose.randrange(len(chats))]
        (kind,) = choose.choices(["whole", "stream", "embed", "leave", "drop", "bad"], [6, 6, 3, 2, 2, 1])
        if kind == "embed":
            (found,) = server.client.embeddings.create(model="embedder", input=f"text {which}").data
            np.testing.assert_allclose(found.embedding, vectors[which], atol=1e-5)
        elif kind == "leave":
            with chat(server, messages, max_tokens=None, logit_bias=NO_END, stream=True) as stream:
                begun = "".join(each.choices[0].delta.content for each in itertools.islice(stream, 2))
            assert begun[: len(wanted) - 1] == wanted[:-1][: len(begun)]
        elif kind == "drop":
            post_and_hold(server, CHAT, LONG).close()
        elif kind == "bad":
            with pytest.raises(openai.BadRequestError):
                chat(server, messages, logit_bias={"999": 1})
        else:
            assert ask(server, messages, kind == "stream") == wanted
        return kind

    kinds, memory, files = Counter(), [], []
    with (
        in_process(log := tmp_path / "log", chat_file, embedder_file) as server,
        ThreadPoolExecutor(32) as pool,
    ):
        for start in range(0, 2000, 250):
            kinds.update(pool.map(request, range(start, start + 250)))
            server.wait_for("xpuc_requests_running", 0)
            memory.append(round(server.metric("process_resident_memory_bytes") / 2**20, 1))
            files.append(server.metric("process_open_fds"))
        print(f"requests: {dict(kinds)}\nMiB after each 250: {memory}\nopen files: {files}")
        assert server.metric("xpuc_requests_total", status="499") == kinds["leave"] + kinds["drop"]
    # The first requests make the threads and the recordings.
    assert memory[-1] - memory[1] < 5 and max(files) < files[0] + 40
    assert "Traceback" not in log.read_text()


NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    %s
}
"""


def test_a_replica_is_killed_behind_the_manuals_nginx(chat_file, chats, tmp_path):
    nginx, key = require_program("nginx"), "secret"
    (config,) = [code for language, code in blocks(PAGES["serving.md"]) if language == "nginx"]
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(in_process(tmp_path / f"log{number}", chat_file, "--api-key", key, key=key))
            for number in (1, 2)
        )
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        for old, new in (8000, port), (8001, first.port), (8002, second.port):
            assert config.count(f"127.0.0.1:{old}") == 1
            config = config.replace(f"127.0.0.1:{old}", f"127.0.0.1:{new}")
        (tmp_path / "nginx.conf").write_text(NGINX % config)
        balancer = subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log"])
        stack.callback(balancer.wait)
        stack.callback(balancer.kill)
        wait_until((tmp_path / "nginx.pid").exists)
        front = stack.enter_context(closing(Remote(f"http://127.0.0.1:{port}", key)))
        killed = threading.Event()

        def request(number):
            messages, wanted = chats[number % len(chats)]
            is_late, streams = killed.is_set(), number % 2 == 1
            try:
                assert ask(front, messages, streams) == wanted
            except Exception as error:
                # Only a stream that the dead replica had begun is lost, and its client hears of that.
                assert streams and not is_late and not isinstance(error, AssertionError), error
                return "cut off"
            return "late" if is_late else "early"

        with ThreadPoolExecutor(16) as pool:
            outcomes = pool.map(request, range(400))
            wait_until(
                lambda: min(each.metric("xpuc_requests_total", route=CHAT) for each in (first, second)) > 40
            )
            wait_until(lambda: first.metric("xpuc_requests_running"))
            first.process.kill()
            first.process.wait()
            killed.set()
            counts = Counter(outcomes)
    print(dict(counts))
    assert counts["late"] > 100 and counts["cut off"] <= 16
    assert "upstream" in (tmp_path / "error.log").read_text()
