"""What Windows does differently, from the outside. `make check-windows` runs this there."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import xpuc
from tests.helpers import level_zero
from tests.helpers.tools import run_tool
from tests.helpers.wine import MINGW
from xpuc.format.arrays import read_arrays
from xpuc.serving import Server
from xpuc.support.errors import XpucError
from xpuc.support.files import reading, replacing
from xpuc.support.open_files import OpenFile
from xpuc.tools.export import export_c

RELEASED = Path(__file__).parents[1] / "released" / "format-2"
LANGUAGE = RELEASED / "language.xpu"
IS_WINDOWS = sys.platform == "win32"

on_windows = pytest.mark.skipif(not IS_WINDOWS, reason="only Windows has this")


def command(*arguments, stdin=b"", status=0, **options):
    """What a new process prints, as UTF-8."""
    program = ["xpuc"] if IS_WINDOWS else [sys.executable, "-m", "xpuc"]
    done = subprocess.run([*program, *arguments], input=stdin, capture_output=True, **options)
    assert done.returncode == status, done.stderr.decode()
    return (done.stderr if status else done.stdout).decode().replace(os.linesep, "\n")


def test_a_file_in_use_is_replaced_and_deleted(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"old content")
    with reading(path) as stream:
        file = OpenFile(stream, path)
    with replacing(path) as new:
        new.write(b"new")
    with reading(path) as stream:
        newer = OpenFile(stream, path)
    path.unlink()
    assert (bytes(file.read(range(3))), bytes(newer.read(range(3)))) == (b"old", b"new")
    del file, newer
    assert not os.listdir(tmp_path)


def test_reading_weights_never_moves_the_reader_of_the_archive(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(100))
    with reading(path) as stream:
        file, positions = OpenFile(stream, path), set()
        sys.setprofile(lambda *_: positions.add(os.lseek(stream.fileno(), 0, os.SEEK_CUR)))
        try:
            file.read(range(50, 60))
        finally:
            sys.setprofile(None)
    assert positions == {0}


def test_any_language_in_paths_and_pipes(tmp_path):
    (folder := tmp_path / "模型 и файлы").mkdir()
    model, inputs, output = (folder / name for name in ("模.xpu", "a=b.npy", "выход.npz"))
    shutil.copy(RELEASED / "stateful.xpu", model)
    np.save(inputs, x := np.ones(3, "f4"))
    command("run", model, inputs, "-o", output, "--device", "cpu")
    with xpuc.load_compiled(model, "cpu") as run:
        np.testing.assert_array_equal(next(iter(read_arrays(output).values())), run(x)[0])
    assert f"{folder / 'нет'} does not exist" in command("inspect", folder / "нет", status=1)
    assert "Is a directory" in command("inspect", folder, status=1)


@on_windows
def test_a_language_model_from_its_folder_to_its_text(tmp_path, cli):
    """Its random bytes make characters that no code page has. click would expand the prompt `*`."""
    from tests.pipelines.language.families import build, byte_tokenizer

    model, tokenizer, path = build("llama", num_hidden_layers=1), byte_tokenizer(), tmp_path / "模.xpu"
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "my model")
    cli(["compile", str(tmp_path / "my model"), "--target", "intel-gpu", "-o", str(path)])

    def continued(prompt):
        tokens = tokenizer(prompt, return_tensors="pt").input_ids
        return tokenizer.decode(
            model.generate(tokens, max_new_tokens=6, do_sample=False)[0, tokens.shape[1] :]
        )

    with xpuc.load_language_model(path, "xpu") as writer:
        assert "".join(writer.generate("Hello", max_new_tokens=6)) == continued("Hello")
        wanted = "".join(writer.generate("*", max_new_tokens=6))
        answer = "".join(writer.generate([{"role": "user", "content": "模 é"}], max_new_tokens=6))
    assert not (wanted + answer).isascii()
    assert command("generate", path, "*", "-n", "6") == f"{wanted}\n"
    assert command("chat", path, "-n", "6", stdin="模 é\r\n".encode()) == f"{answer}\n"


@on_windows
@pytest.mark.parametrize("name", ["a:b.xpu", "what?.xpu", "aux.xpu", "NUL", "model.", "model "])
def test_a_forbidden_name_is_refused(name, tmp_path):
    with pytest.raises(XpucError, match="Windows does not allow"), replacing(tmp_path / "." / f"./{name}"):
        pass
    assert not os.listdir(tmp_path)


@on_windows
def test_hints_name_nothing_of_linux():
    printed = command("devices", env=level_zero.plain_environment() | {"XPUC_TEST_GPUS": "none"})
    assert "Intel's graphics driver" in printed and not re.search("libze|Debian|github", printed)


@on_windows
def test_compiling_from_files_with_drive_letters(tmp_path, cli):
    import torch

    source, weights, inputs, model = (str(tmp_path / name) for name in ("nét.py", "w.pt", "x.npy", "net.xpu"))
    Path(source).write_text("import torch\ndef build(): return torch.nn.Linear(4, 3).eval()")
    torch.save(torch.nn.Linear(4, 3).state_dict(), weights)
    np.save(inputs, np.ones((2, 4), "f4"))
    factory = "--model", f"{source}:build"
    cli(["compile", weights, *factory, "--input", inputs, "-o", model, "--dump-ir", str(tmp_path)])
    cli(["verify", model, weights, *factory])
    assert json.loads(cli("bench net.xpu --calls 2 --json").stdout)["calls_per_second"] > 0
    cli("inspect net.xpu --html page.html")
    assert "Windows" in cli("doctor").stdout


def test_a_port_is_not_shared():
    with socket.socket() as taken:
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        taken.bind(("127.0.0.1", 0))
        taken.listen()
        with pytest.raises(XpucError, match="cannot listen"):
            Server(LANGUAGE, port=taken.getsockname()[1])


_PRESSING = """
import ctypes, signal, sys, threading, xpuc.cli

def press(how=sys.argv.pop(1)):
    sys.stdin.read()
    exec(how)

threading.Thread(target=press, daemon=True).start()
xpuc.cli.main()
"""


@on_windows
@pytest.mark.parametrize(
    "how",
    # Wine cannot send Ctrl-Break.
    ["ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)", "signal.raise_signal(signal.SIGBREAK)"],
    ids=["Ctrl-C", "Ctrl-Break"],
)
def test_the_server_ends_cleanly(how, tmp_path):
    """Ctrl-C goes to every process of a console, so the server has one of its own."""
    log, arguments = tmp_path / "log", [how, "serve", LANGUAGE, "--port", "0"]
    with log.open("w") as file:
        streams = {"stdin": subprocess.PIPE, "stdout": file, "stderr": file}
        process = subprocess.Popen(
            [sys.executable, "-c", _PRESSING, *arguments],
            creationflags=subprocess.CREATE_NO_WINDOW,
            **streams,
        )
    try:
        while not (address := re.search(r"listening at (\S+)\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        body = json.dumps({"model": "language", "prompt": "ab", "max_tokens": 2}).encode()
        request = urllib.request.Request(
            f"{address[1]}/completions", body, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            assert json.load(answer)["usage"]["completion_tokens"] == 2
        process.stdin.close()
        assert process.wait(60) == 0, log.read_text()
    finally:
        process.kill()


@on_windows
def test_the_c_export_builds_with_cmake_and_needs_only_windows(tmp_path):
    folder, build = tmp_path / "模型", tmp_path / "build"
    export_c(RELEASED / "dynamic.xpu", tmp_path / "source")
    settings = ["SYSTEM_NAME=Windows", f"C_COMPILER={MINGW}", "C_FLAGS=-Wall -Wextra -Werror"]
    run_tool("cmake", "-S", tmp_path / "source", "-B", build, *(f"-DCMAKE_{each}" for each in settings))
    run_tool("cmake", "--build", build)
    headers = run_tool(MINGW.replace("gcc", "objdump"), "-p", library := build / "libdynamic.dll").decode()
    assert sorted(re.findall(r"DLL Name: (\S+)", headers)) == ["KERNEL32.dll", "msvcrt.dll"]
    assert library.stat().st_size < 200_000
    environment = os.environ | {"XPUC_CACHE_DIR": str(folder)}
    for device, target in ("cpu", "cpu"), ("level_zero:0", "intel-gpu"):
        example = [build / "dynamic_example.exe", tmp_path / "source", device]
        done = subprocess.run(example, capture_output=True, text=True, env=environment)
        assert done.stdout.startswith(f"ran {target} on {device}") and not done.stderr, done.stderr
    assert list(folder.glob("*/*.xpuc"))
