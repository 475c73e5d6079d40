"""Headless Chromium and Firefox behind one small interface. Neither may reach the network."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

PROGRAMS = {
    "chromium": shutil.which("chromium") or shutil.which("chromium-browser"),
    "firefox": shutil.which("firefox-esr") or shutil.which("firefox"),
}
PATIENCE = 30  # seconds


def wait_for(check, what):
    deadline = time.monotonic() + PATIENCE
    while not (found := check()):
        assert time.monotonic() < deadline, f"never saw {what}"
        time.sleep(0.02)
    return found


class Browser:
    def until(self, expression):
        return wait_for(lambda: self.js(f"Boolean({expression})"), expression)

    def settle(self):
        """Wait until the page has drawn what its address names."""
        self.js("new Promise(done => setTimeout(done, 20))")  # Firefox follows a link in a later task
        self.until("document.body.ariaBusy === 'false' && document.body.dataset.entry === String(history.state)")

    def open(self, address):
        self.goto("about:blank")
        self.goto(address)
        self.settle()

    def click(self, selector):
        self.until(f"document.querySelector({json.dumps(selector)})")
        self.press_mouse(selector)
        self.settle()

    def press(self, *keys):
        for key in keys:
            self.press_key(key)
        self.settle()

    def back(self):
        before = self.js("history.state")
        self.js("history.back()")
        self.until(f"history.state !== {json.dumps(before)}")
        self.settle()

    def each(self, selector, value):
        return self.js(f"[...document.querySelectorAll({json.dumps(selector)})].map(each => each.{value})")

    def texts(self, selector):
        return self.each(selector, "textContent")


class Chromium(Browser):
    def __init__(self, page):
        self.page, self._problems = page, []
        page.on("request", lambda request: request.url.startswith("file:") or self._problems.append(request.url))
        page.on("console", lambda message: self._problems.append(message.text))
        page.on("pageerror", lambda error: self._problems.append(str(error)))
        self.js, self.goto, self.press_mouse, self.press_key = page.evaluate, page.goto, page.click, page.keyboard.press

    def resize(self, width):
        self.page.set_viewport_size({"width": width, "height": 900})

    def problems(self):
        """Return the errors, breaches of policy and requests since the last call."""
        found, self._problems = self._problems, []
        return found


class Firefox(Browser):
    """Over Marionette, since Playwright drives only its own build."""

    KEYS = {"Tab": "\ue004", "Enter": "\ue007", "Space": " ", "Home": "\ue011"} | {
        f"Arrow{name}": chr(0xE012 + place) for place, name in enumerate(("Left", "Up", "Right", "Down"))
    }

    def __init__(self, stream):
        self._stream = stream
        self._read()
        self._send("WebDriver:NewSession")

    def _read(self):
        length = b""
        while (letter := self._stream.read(1)) != b":":
            assert letter, "Firefox closed the connection"
            length += letter
        return json.loads(self._stream.read(int(length)))

    def _send(self, command, **parameters):
        message = json.dumps([0, 1, command, parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._read()
        assert error is None, error
        return result and result.get("value")

    def js(self, expression):
        return self._send("WebDriver:ExecuteScript", script=f"return {expression}", args=[])

    def goto(self, address):
        self._send("WebDriver:Navigate", url=address)

    def press_mouse(self, selector):
        element = f"document.querySelector({json.dumps(selector)})"
        self.js(f"{element}.scrollIntoView({{block: 'center', inline: 'center'}})")
        box = self.js(f"{element}.getBoundingClientRect().toJSON()")
        move = {"type": "pointerMove", "x": int(box["x"] + box["width"] / 2), "y": int(box["y"] + box["height"] / 2)}
        strokes = [move, *({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))]
        self._send("WebDriver:PerformActions", actions=[{"type": "pointer", "id": "mouse", "actions": strokes}])

    def press_key(self, key):
        strokes = [{"type": kind, "value": self.KEYS.get(key, key)} for kind in ("keyDown", "keyUp")]
        self._send("WebDriver:PerformActions", actions=[{"type": "key", "id": "keys", "actions": strokes}])

    def resize(self, width):
        self._send("WebDriver:SetWindowRect", width=width, height=900)

    def problems(self):
        self._send("Marionette:SetContext", value="chrome")
        found = self.js(
            "[Services.console.getMessageArray().filter(each => each instanceof Ci.nsIScriptError"
            " && (each.sourceName.startsWith('file') || /CSP/.test(each.category))).map(each => each.errorMessage),"
            " Services.console.reset()][0]"
        )
        self._send("Marionette:SetContext", value="content")
        return found


@contextmanager
def chromium(folder):
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=PROGRAMS["chromium"]) as browser:
        yield Chromium(browser.new_page(offline=True))


@contextmanager
def firefox(folder):
    """Marionette itself turns off updates and telemetry. With no DNS, nothing that is left can reach a host."""
    preferences = {
        "marionette.port": 0,
        "network.dns.disabled": True,
        "network.connectivity-service.enabled": False,
        "network.captive-portal-service.enabled": False,
        "network.proxy.type": 0,
        "dom.ipc.processPrelaunch.enabled": False,
    }
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items())
    (folder / "user.js").write_text("".join(lines))
    command = [PROGRAMS["firefox"], "--headless", "--marionette", "--remote-allow-system-access", "--profile", folder]
    port = folder / "MarionetteActivePort"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            number = int(wait_for(lambda: port.exists() and port.read_text(), "Firefox start"))
            with socket.create_connection(("127.0.0.1", number), PATIENCE) as link, link.makefile("rwb") as stream:
                yield Firefox(stream)
        finally:
            process.terminate()
