"""Headless Chromium, driven over a pipe in its DevTools protocol, so that no port is opened."""

import base64
import json
import os
import select
import subprocess
from pathlib import Path

from tests.helpers.tools import require_program

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
)
_PATIENCE = 120
_KEY_CODES = {"Tab": 9, "Enter": 13, " ": 32}


class Browser:
    def __init__(self, folder):
        flags = [*_FLAGS, f"--user-data-dir={folder}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        # Chromium reads commands from descriptor 3 and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        command = [*shell, require_program("chromium"), *flags, "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._unread, self._sent, self._session, self._events = b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def close(self):
        """It ends when its pipe does."""
        with self._process:
            self._process.stdin.close()
            try:
                self._process.wait(_PATIENCE)
            finally:
                self._process.kill()

    def call(self, method, **params):
        self._sent += 1
        message = {"id": self._sent, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != self._sent:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def open(self, path, width=1280, height=900, scheme="light", scripts=True):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call("Emulation.setScriptExecutionDisabled", value=not scripts)
        self._events.clear()
        self.call("Page.navigate", url=Path(path).absolute().as_uri())
        while not self._heard("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="e.textContent"):
        """The expression for every element `e` that matches."""
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def press(self, key):
        event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES[key]}
        self.call(
            "Input.dispatchKeyEvent", type="keyDown", text={"Enter": "\r", " ": " "}.get(key, ""), **event
        )
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def screenshot(self, **options):
        return base64.b64decode(self.call("Page.captureScreenshot", **options)["data"])

    @property
    def requests(self):
        return [event["request"]["url"] for event in self._heard("Network.requestWillBeSent")]

    @property
    def complaints(self):
        """All that the console shows."""
        return self._heard("Log.entryAdded", "Runtime.exceptionThrown", "Runtime.consoleAPICalled")

    def _heard(self, *methods):
        return [event["params"] for event in self._events if event["method"] in methods]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE)[0], "Chromium does not answer"
            data = self._process.stdout.read(2**20)
            assert data, "Chromium has ended"
            self._unread += data
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self._events.append(message)
        return message
