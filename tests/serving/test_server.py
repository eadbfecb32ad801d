"""What holds for every route: access, limits, the queue, clients that leave, and the end of the process."""

import json
import logging
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import openai
import pytest
from openai.types import Model

import xpuc
from tests.serving.servers import CONTEXT, NO_END, Remote, in_process, in_thread, wait_until
from tests.serving.test_text import HELLO, chat, direct, with_schema
from xpuc.format.pipelines import Embedding
from xpuc.pipelines.decoding.decoder import Decoder
from xpuc.runtime.drivers.native import DEVICE_LOST_HINT
from xpuc.runtime.execution.memory import OVERFLOW, Fp16OverflowError
from xpuc.serving import Server, limits

CHAT = "/v1/chat/completions"
LONG = {"messages": HELLO, "temperature": 0, "logit_bias": NO_END}


def post_and_hold(server, path, fields=None, *, content=b"", length=None, kind="application/json"):
    """A connection on which a request has been sent, or its beginning."""
    content = content if fields is None else json.dumps(fields).encode()
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(content)}\r\n\r\n".encode() + content)
    return connection


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


def test_models_are_listed_by_their_stems(server):
    (model,) = server.client.models.list()
    assert (
        Model.model_validate(model.to_dict()).id == "chat" and server.client.models.retrieve("chat") == model
    )
    assert server.http.get("/health").json() == {"status": "ok"}
    with pytest.raises(openai.NotFoundError, match="choose from chat") as raised:
        chat(server, model="gpt-4")
    assert raised.value.code == "model_not_found"


def test_every_error_has_openais_form(server):
    assert "ends in /v1" in error_of(server.http.post("/chat/completions"), 404)["message"]
    error_of(server.http.get(CHAT), 405)
    assert (
        "no model for this route"
        in error_of(server.http.post("/v1/embeddings", json={"input": "a"}), 400)["message"]
    )
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    error_of(server.http.post("/v1/audio/transcriptions", content=b"broken", headers=form), 400)


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"{", b"\xff", b'{"a": "\\ud800"}', b'{"seed": 1e999}', b'{"a": NaN}', b"[" * 10**5],
    ids=lambda content: repr(content[:20]),
)
def test_a_body_that_is_no_json_object(server, content):
    assert "the request's body" in error_of(server.http.post(CHAT, content=content), 400)["message"]


def test_a_body_may_come_from_a_file_that_windows_saved(server):
    text = json.dumps({"messages": HELLO, "max_tokens": 12, "temperature": 0}, indent=1).replace("\n", "\r\n")
    answer = server.http.post(CHAT, content=text.encode("utf-8-sig")).json()
    assert answer["choices"][0]["message"]["content"] == direct(server)[0]


def test_a_large_body_is_refused_before_it_is_read(server):
    for path, most in (CHAT, limits.JSON_BYTES), ("/v1/audio/transcriptions", limits.UPLOAD_BYTES):
        with post_and_hold(server, path, length=most + 1) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
    chunks = (b" " * 2**20 for _ in range(9))
    assert error_of(server.http.post(CHAT, content=chunks), 413)["code"] == "request_too_large"


def test_a_body_that_stalls_or_breaks_off(server, monkeypatch, caplog):
    post_and_hold(server, CHAT, content=b"{", length=9).close()
    server.wait_for("xpuc_requests_total", 1, status="499")
    monkeypatch.setattr(limits, "BODY_PAUSE_SECONDS", 0.05)
    with post_and_hold(server, CHAT, content=b"{", length=9) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://127.0.0.1:3000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_without_a_key_only_this_machines_names_are_taken(server, headers, status):
    assert server.http.get("/v1/models", headers=headers).status_code == status


def test_with_a_key_every_route_but_health_needs_it(embedder_file):
    with in_thread(embedder_file, api_key="secret") as server:
        assert server.http.get("/v1/models", headers={"Host": "service.example"}).status_code == 200
        for given in "", "Bearer", "Bearer secre", "Basic secret", "Bearer sécret":
            for path in "/v1/models", "/metrics", "/other":
                refusal = error_of(server.http.get(path, headers={"Authorization": given.encode()}), 401)
                assert refusal["code"] == "invalid_api_key"
        assert server.http.get("/health", headers={"Authorization": ""}).status_code == 200


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a.xpu --host 0.0.0.0", "the server has no API key"),
        ("a.xpu --api-key ' '", "the API key is empty"),
        ("a.xpu b/a.xpu", "would both have the id 'a'"),
        ("a.xpu --port 70000", "the port cannot be 70000"),
        ("a.xpu --slots 0", "slots cannot be 0"),
        ("a.xpu --port 0", "a.xpu does not exist"),
    ],
)
def test_the_command_refuses_to_start(cli, monkeypatch, arguments, words):
    monkeypatch.delenv("XPUC_API_KEY", raising=False)
    assert words in cli(f"serve {arguments}", status=1).stderr


def test_a_port_in_use_and_a_model_of_tensors_are_named(server, embedder_file, tmp_path):
    with pytest.raises(xpuc.XpucError, match=f"port {server.port}: Address already in use"):
        Server(embedder_file, port=server.port)
    artifact = xpuc.Artifact.load(embedder_file)
    kept = {name: each for name, each in artifact.modules.items() if name != Embedding.member}
    replace(artifact, modules=kept).save(tmp_path / "old.xpu")
    with pytest.raises(xpuc.XpucError, match=r"old.xpu: it takes tensors.*\nhint: compile again"):
        Server(tmp_path / "old.xpu", port=0)


def test_a_schemas_reference_is_not_followed(server, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for place in f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json", file.as_uri():
            with pytest.raises(openai.BadRequestError, match="cannot be followed"):
                chat(server, **with_schema({"$ref": place}))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_has_a_limit_and_those_who_leave_make_room(chat_file, steps, stream):
    with in_thread(chat_file, slots=1, queue=1) as server, ThreadPoolExecutor() as pool:
        with post_and_hold(server, CHAT, LONG | {"stream": stream}):
            server.wait_for("xpuc_requests_running", 1)
            with post_and_hold(server, CHAT, LONG):
                server.wait_for("xpuc_requests_waiting", 1)
                with pytest.raises(openai.RateLimitError, match="queue of 1 is full") as raised:
                    chat(server)
                assert raised.value.response.headers["Retry-After"] == "1"
            server.wait_for("xpuc_requests_waiting", 0)
            waiting = pool.submit(chat, server)
            server.wait_for("xpuc_requests_waiting", 1)
        # Two answers later, the server has seen that the connection is closed.
        assert [server.metric("xpuc_requests_total", status="499") for _ in range(2)] == [1, 1]
        steps.release(10**4)
        assert waiting.result().choices[0].message.content == direct(server)[0]
        assert server.metric("xpuc_tokens_total", kind="completion") in (12, 13)
        assert server.metric("xpuc_requests_total", status="499") == 2
        assert server.metric("xpuc_requests_running") == 0


def test_a_client_that_does_not_read_holds_no_slot(server):
    before = server.metric("xpuc_tokens_total", kind="completion")
    request = LONG | {"stream": True, "max_tokens": 500, "logprobs": True, "top_logprobs": 20}
    with post_and_hold(server, CHAT, request):
        server.wait_for("xpuc_tokens_total", before + 500, kind="completion")
        server.wait_for("xpuc_requests_running", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_cannot_hold_up_the_end(chat_file, monkeypatch, stream):
    monkeypatch.setattr(limits, "SEND_PAUSE_SECONDS", 0.3)
    request = LONG | {"stream": stream, "max_tokens": 400, "logprobs": True, "top_logprobs": 20}
    with Server(chat_file, port=0, device="cpu") as server:
        # Connections inherit it, so that a short answer fills the buffers.
        server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        (thread := threading.Thread(target=server.run)).start()
        remote = Remote(server.url)
        with post_and_hold(remote, CHAT, request | {"n": 4}) as connection:
            try:
                assert connection.recv(12) == b"HTTP/1.1 200"
            finally:
                server.stop()
                thread.join(20)
            has_hung = thread.is_alive()
        thread.join()
        remote.close()
    assert not has_hung
    if stream:
        counted = {"route": CHAT, "status": "499"}
        assert server.models["chat"].metrics.registry.get_sample_value("xpuc_requests_total", counted) == 1


def test_a_body_is_read_only_if_the_queue_has_room(chat_file, steps):
    with in_thread(chat_file, slots=1, queue=1) as server, post_and_hold(server, CHAT, LONG):
        server.wait_for("xpuc_requests_running", 1)
        with post_and_hold(server, CHAT, content=b"{", length=9):
            server.metric("xpuc_requests_waiting")  # By its answer, the server has seen the other request.
            for path, status in (CHAT, b"429"), ("/v1/audio/transcriptions", b"400"):
                with post_and_hold(server, path, length=2**20) as connection:
                    assert connection.recv(12) == b"HTTP/1.1 " + status
        server.wait_for("xpuc_requests_total", 1, status="499")
        steps.release(10**4)
        assert chat(server).choices[0].message.content == direct(server)[0]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (Fp16OverflowError(OVERFLOW), "the largest fp16\nhint: compile it with the precision bf16"),
        (xpuc.XpucError("the driver failed"), "the driver failed"),
        (None, "logits are not finite"),
    ],
)
def test_a_models_fault_is_the_servers_and_is_logged(
    chat_file, embedder_file, monkeypatch, caplog, fault, words
):
    def call(*args, **kwargs):
        if fault:
            raise fault
        return np.full((1, 258), np.nan, np.float32)

    requests = {CHAT: {"messages": HELLO}} | ({"/v1/embeddings": {"input": "Hello"}} if fault else {})
    with in_thread(chat_file, embedder_file) as server:
        monkeypatch.setattr(xpuc.CompiledModel, "_call", call)
        for path, request in requests.items():
            assert error_of(server.http.post(path, json=request), 500)["type"] == "server_error"
    assert caplog.text.count(words) == len(requests) and "Hello" not in caplog.text


def test_the_code_of_a_long_prompt_does_not_hang_on_wording(server, monkeypatch):
    request = {"prompt": "a" * CONTEXT}
    assert (
        error_of(server.http.post("/v1/completions", json=request), 400)["code"] == "context_length_exceeded"
    )

    def refuse(*args, **kwargs):
        raise xpuc.XpucError("the prompt has another fault")

    monkeypatch.setattr(xpuc.LanguageModel, "generate", refuse)
    assert error_of(server.http.post("/v1/completions", json=request), 400)["code"] is None


def test_a_failure_reaches_its_client_and_not_the_log(server, monkeypatch, caplog):
    def fail(self, queries):
        raise ValueError(HELLO[0]["content"])

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "advance", fail)
        with pytest.raises(openai.InternalServerError, match="xpuc failed with ValueError"):
            chat(server)
        with pytest.raises(openai.APIError, match="xpuc failed with ValueError"):
            list(chat(server, stream=True))
    assert "in fail" in caplog.text and "Hello" not in caplog.text
    server.wait_for("xpuc_requests_total", 2, route=CHAT, status="500")
    assert chat(server).choices[0].message.content == direct(server)[0]


def test_a_lost_device_makes_the_server_unhealthy(embedder_file, monkeypatch):
    def lose(*args, **kwargs):
        raise xpuc.XpucError("the GPU was lost", DEVICE_LOST_HINT)

    with in_thread(embedder_file) as server:
        monkeypatch.setattr(xpuc.CompiledModel, "__call__", lose)
        assert (
            error_of(server.http.post("/v1/embeddings", json={"input": "a"}), 503)["type"] == "server_error"
        )
        error_of(server.http.get("/health"), 503)


def test_sigterm_lets_answers_finish_and_the_log_has_no_prompt(server, chat_file, tmp_path, monkeypatch):
    monkeypatch.setenv("XPUC_API_KEY", "secret\n")
    messages, started = [{"role": "user", "content": "Private"}], threading.Barrier(3)

    def answer(remote):
        stream = chat(remote, messages, stream=True, max_tokens=600, logit_bias=NO_END)
        started.wait(60)
        return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    with in_process(log := Path(tmp_path, "log"), chat_file, key="secret") as remote:
        error_of(remote.http.get("/v1/models", headers={"Authorization": ""}), 401)
        error_of(remote.http.post("/Private?Private", json={"Private": 1}), 404)
        error_of(remote.http.post(CHAT, json={"Private": 1}), 400)
        with ThreadPoolExecutor() as pool:
            answers = [pool.submit(answer, remote) for _ in range(2)]
            started.wait(60)
            remote.process.send_signal(signal.SIGTERM)
        wait_until(lambda: remote.process.poll() is not None)
    wanted = direct(server, messages, max_new_tokens=600, logit_bias={257: -100})[0]
    assert [each.result() for each in answers] == [wanted, wanted] and remote.process.returncode == 0
    assert log.read_text().count(f"{CHAT} 200") == 2
    assert not any(word in log.read_text() for word in ("Private", "secret", "Traceback"))
