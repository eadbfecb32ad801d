"""From artifacts to a listening server, and back to a released device."""

import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import uvicorn

from xpuc.format.artifact import Artifact
from xpuc.format.pipelines import Diffusion, Embedding, Language, Speech
from xpuc.pipelines.checks import check_count
from xpuc.pipelines.diffusion import load_image_generator
from xpuc.pipelines.embedding import load_embedder
from xpuc.pipelines.language import load_language_model
from xpuc.pipelines.speech import load_speech_recognizer
from xpuc.serving.access import is_loopback
from xpuc.serving.app import create_app
from xpuc.serving.connection import Connection
from xpuc.serving.jobs import ServedModel
from xpuc.serving.metrics import Metrics, log
from xpuc.support import progress
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike, as_path
from xpuc.support.wording import printable

_PIPELINES: dict[str, tuple[Callable[..., Any], int]] = {
    Speech.member: (load_speech_recognizer, 2),
    Diffusion.member: (load_image_generator, 1),
    Embedding.member: (load_embedder, 4),
    Language.member: (load_language_model, 16),
}
"""By the member that marks an artifact: its loader, and its slots. Only a language model's run as a batch."""

_KEEP_ALIVE_SECONDS = 75
"""Longer than a load balancer's usual 60, which would else send requests into connections as they close."""


def serve(paths: PathLike | Sequence[PathLike], **options: Any) -> None:
    """Serve the artifacts until SIGTERM or Ctrl-C. The options are those of `Server`."""
    with Server(paths, **options) as server:
        server.run()


class Server(AbstractContextManager["Server"]):
    """Loaded models, and a socket that listens. Requests are answered during `run`.

    Args:
        paths: Artifacts of any pipelines. A model's id is its file's stem.
        host: The address to listen on. One that is not loopback needs `api_key`.
        port: 0 takes a free one, which `url` then shows.
        api_key: What every request must have as its bearer token.
        slots: How many requests each model works on at once. The default depends on its kind.
        queue: How many more may wait for each. Further ones get the status 429.
        device: As for `load_compiled`, and so are `target` and `threads`.
    """

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | None = None,
        slots: int | None = None,
        queue: int = 128,
        device: str | None = None,
        target: str | None = None,
        threads: int | None = None,
    ) -> None:
        files, key = _by_name(paths), _checked_key(api_key)
        check_count("slots", 1 if slots is None else slots)
        check_count("queue", queue, least=0)
        metrics = Metrics()
        self.models: dict[str, ServedModel[Any]] = {}
        with ExitStack() as stack:
            # A mistake in the address shows before the models load, and clients are let in after.
            self._socket = stack.enter_context(_bound_socket(host, port, has_key=key is not None))
            for name, path in files.items():
                pipeline, usual = _load(path, device, target, threads)
                stack.enter_context(pipeline)
                self.models[name] = model = ServedModel(name, pipeline, slots or usual, queue, metrics)
                stack.callback(model.wait_for_threads)
            config = uvicorn.Config(
                create_app(self.models, metrics, key, own_names={host.lower()}),
                interface="asgi3",
                http=Connection,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="warning",
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
            with _explaining_address(host, port):
                self._socket.listen(config.backlog)
            address, port = self._socket.getsockname()[:2]
            self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
            self._server, self._resources = uvicorn.Server(config), stack.pop_all()

    def run(self) -> None:
        """Until `stop`, or in the main thread SIGTERM or Ctrl-C. The requests that have come are answered."""
        with progress.hiding(), _stopping_on_signals(self.stop):
            for name, model in self.models.items():
                log.info("%s runs on %s", name, model.pipeline.device)
            log.info("listening at %s/v1", self.url)
            self._server.run([self._socket])

    def stop(self) -> None:
        """Take no new requests, and let `run` return. Any thread may call it."""
        self._server.should_exit = True

    def close(self) -> None:
        """Release the port and the devices, once `run` has returned."""
        self._resources.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def _by_name(paths: PathLike | Sequence[PathLike]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    listed: Any = [paths] if isinstance(paths, str) or not isinstance(paths, Iterable) else paths
    for path in map(as_path, listed):
        if (name := printable(path.stem)) in files:
            raise XpucError(f"{files[name]} and {path} would both have the id {name!r}", "rename one")
        files[name] = path
    if not files:
        raise XpucError("there is no model to serve", "give the path of an artifact")
    return files


def _checked_key(given: str | None) -> str | None:
    """A key from a file or a secret often ends in a line break, which no header can hold."""
    key = given.strip() if isinstance(given, str) else given
    if key is not None and not (isinstance(key, str) and key and key.isascii() and key.isprintable()):
        raise XpucError("the API key is empty, or is not printable ASCII", "make one: `openssl rand -hex 32`")
    return key


def _load(path: Path, device: str | None, target: str | None, threads: int | None) -> tuple[Any, int]:
    artifact = Artifact.load(path)
    for member, (load, slots) in _PIPELINES.items():
        if member in artifact.modules:
            try:
                return load(artifact, device, target, threads=threads), slots
            except XpucError as error:
                raise XpucError(f"cannot serve {path}: {error.message}", error.hint) from error
    raise XpucError(
        f"cannot serve {path}: it takes tensors, and not text or audio",
        "compile again from a Hugging Face model with its tokenizer, without --input",
    )


def _bound_socket(host: str, port: int, has_key: bool) -> socket.socket:
    if not isinstance(port, int) or not 0 <= port < 2**16:
        raise XpucError(f"the port cannot be {port!r}", "give 1 to 65535, or 0 for any that is free")
    with _explaining_address(host, port), ExitStack() as stack:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (has_key or is_loopback(str(address[0]))):
            raise XpucError(
                f"other machines could reach {host}, and the server has no API key",
                "give one with --api-key or XPUC_API_KEY, or leave out --host",
            )
        listener = stack.enter_context(socket.socket(family, kind, protocol))
        if sys.platform != "win32":  # There it would let a second server take the same port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        stack.pop_all()
    return listener


@contextmanager
def _explaining_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise XpucError(
            f"cannot listen on {host!r}, port {port}: {reason}", "check --host and --port"
        ) from error


@contextmanager
def _stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """uvicorn handles them and then raises them again, which would make a clean end a failure."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in uvicorn.server.HANDLED_SIGNALS:
                stack.callback(
                    signal.signal, number, signal.signal(number, lambda *_: stop()) or signal.SIG_DFL
                )
        yield
