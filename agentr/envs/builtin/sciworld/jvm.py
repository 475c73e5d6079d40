"""One JVM that runs the simulator.

The package's own wrapper takes no JVM options, and lists every valid action at each step, which costs ten times the
step itself. So this starts its jar directly.

- Each starts at its first reset and is reused. It runs with constant identity hashes (`-XX:hashCode=2`), without which
  the order of objects and some readings change between replays.
- One that dies, or is silent for 100 s, is killed and replaced, and the episode is replayed. A Java exception is a
  fault, even when it arrives as an observation. A second fault on the same step fails the task; it is never scored as
  0.
- Each ends when the command does, even after `kill -9`.
"""

import importlib.util
import logging
import os
import shutil
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from agentr.envs.builtin.sciworld.tasks import Variation
from agentr.errors import EnvironmentFault, UsageError
from agentr.processes import Watchdog

_OPTIONS = (
    # With constant identity hashes, sets of objects are listed and updated in the same order in every run.
    "-XX:+UnlockExperimentalVMOptions",
    "-XX:hashCode=2",
    "-Xmx256m",
    "-XX:+UseSerialGC",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:-UsePerfData",  # or each killed JVM leaves a file in the temporary folder
    "-Duser.language=en",  # numbers and letter case must not follow the machine's locale
    "-Duser.country=US",
)
_INSTALL_JAVA = "Install Java 11 or newer (Debian or Ubuntu: apt install default-jre-headless), or set JAVA_HOME."


def find_jar() -> Path:
    package = importlib.util.find_spec("scienceworld")
    if package is None or package.origin is None or importlib.util.find_spec("py4j") is None:
        raise UsageError('ScienceWorld is not installed. In your Agent-R checkout, run: pip install ".[sciworld]"')
    return Path(package.origin).with_name("scienceworld.jar")


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = (home and shutil.which("java", path=Path(home) / "bin")) or shutil.which("java")
    if not java:
        raise UsageError(f"ScienceWorld needs Java, and there is none in JAVA_HOME or on the PATH. {_INSTALL_JAVA}")
    return str(Path(java).absolute())


class Jvm:
    """It is killed when a call fails or outlasts `timeout`, and it ends when this process does."""

    def __init__(self, timeout: float = 100.0) -> None:
        java, jar = find_java(), find_jar()
        from py4j.java_gateway import find_jar_path

        logging.getLogger("py4j").setLevel(logging.CRITICAL)  # it logs tracebacks for errors that it also raises
        self._timeout = timeout
        classpath = os.pathsep.join((find_jar_path(), str(jar)))
        server = ("py4j.GatewayServer", "--enable-auth", "0")
        watchdog = Watchdog("agentr-sciworld-")
        try:
            self.process = subprocess.Popen(
                [java, *_OPTIONS, "-classpath", classpath, *server],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=watchdog.scratch,  # it writes a table of object types where it runs
                start_new_session=True,  # Ctrl-C must reach the run, not look like a crash of every JVM
            )
        except OSError as error:
            watchdog.finish()
            raise UsageError(f"Cannot run {java}: {error.strerror}. {_INSTALL_JAVA}") from error
        watchdog.adopt(self.process.pid)
        self.close = weakref.finalize(self, _kill, self.process, watchdog)
        port, token = self._read_address(java)
        with self._guarded():
            self._gateway = _connect(port, token, timeout)
            self._simulator = self._gateway.jvm.scienceworld.runtime.pythonapi.PythonInterface()

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def load(self, task: Variation) -> str:
        """Build the task's world, and return the task's description."""
        with self._guarded():
            self._simulator.load(task.name, task.variation, "", False)
            return str(self._simulator.getTaskDescription())

    def step(self, action: str) -> tuple[str, int, bool]:
        """Return the observation, the running score out of 100, and whether the task is complete."""
        with self._guarded():
            observation = self._simulator.step(action)
            return observation, round(100 * self._simulator.getScore()), self._simulator.getCompleted()

    def gold_path(self, task: Variation) -> list[str]:
        """Return the simulator's own solution. Call `load` before stepping again."""
        with self._guarded():
            self._simulator.load(task.name, task.variation, "", True)
            return self.listed("getGoldActionSequence")

    def listed(self, method: str) -> list[Any]:
        with self._guarded():
            remote = getattr(self._simulator, method)()
            items = [remote.get(index) for index in range(remote.size())]
            self._gateway.detach(remote)
            return items

    def _read_address(self, java: str) -> tuple[int, str]:
        output = self.process.stdout
        assert output is not None
        timer = threading.Timer(self._timeout, self.close)
        timer.daemon = True
        timer.start()
        said: deque[str] = deque(maxlen=4)
        try:
            for line in output:
                if line.strip().isdigit():
                    token = output.readline().strip().decode()
                    threading.Thread(target=_drain, args=(output,), daemon=True, name="agentr-jvm").start()
                    return int(line), token
                said.append(line.decode(errors="replace").strip())
        finally:
            timer.cancel()
        output.close()
        self.close()
        raise EnvironmentFault(
            f"{java} did not start ScienceWorld. It said: {' '.join(said)[:400] or 'nothing'}\n"
            f"{_INSTALL_JAVA} If memory is short, lower envs.sciworld.jvms."
        )

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        from py4j.protocol import Py4JError, Py4JJavaError

        try:
            yield
        except (Py4JError, OSError) as error:
            reason = f"its JVM died or gave no answer in {self._timeout:g} s"
            if isinstance(error, Py4JJavaError):
                with suppress(Py4JError, OSError):  # the message is fetched from the JVM
                    reason = error.java_exception.toString()[:300]
            self.close()
            raise EnvironmentFault(f"ScienceWorld failed: {reason}") from None


def _connect(port: int, token: str, timeout: float) -> Any:
    from py4j.java_gateway import GatewayConnection, GatewayParameters, JavaGateway

    parameters = GatewayParameters(port=port, auth_token=token, read_timeout=timeout, enable_memory_management=False)
    connection = GatewayConnection(parameters)
    connection.start()
    gateway = JavaGateway(gateway_parameters=parameters)
    # py4j's client resends a failed command and logs to the root logger. A step must be sent at most once.
    gateway._gateway_client.send_command = lambda command, *_, **__: connection.send_command(command)
    return gateway


def _drain(output: IO[bytes]) -> None:
    """Discard the output. The simulator prints a lot, and would block on a full pipe."""
    with output:
        while output.read(1 << 16):
            pass


def _kill(process: subprocess.Popen[bytes], watchdog: Watchdog) -> None:
    process.kill()
    process.wait()
    watchdog.finish()
