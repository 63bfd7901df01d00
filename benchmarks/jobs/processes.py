"""Workers' processes. One that dies or hangs costs only its own figures."""

import contextlib
import json
import queue
import subprocess
import threading
import time

from .worker import GO, REPLY, Measured


class Worker:
    def __init__(self, command: list[str], environment: dict[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        self._started = time.monotonic()
        self._replies: queue.Queue[Measured] = queue.Queue()
        self._failure: Measured = {}
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in self._process.stdout or ():
            if line.startswith(REPLY):
                self._replies.put(json.loads(line.removeprefix(REPLY)))
        self._replies.put({"failed": f"its process ended with status {self._process.wait()}"})

    def _next_reply(self, seconds: float, activity: str) -> Measured:
        try:
            return self._replies.get(timeout=max(0, seconds))
        except queue.Empty:
            self._process.kill()
            return {"failed": f"ran out of time while {activity}"}

    def await_ready(self, timeout: float) -> None:
        """The timeout runs from its start. `measure` reports a failure."""
        self._failure = self._next_reply(self._started + timeout - time.monotonic(), "getting ready")

    def measure(self, timeout: float) -> Measured:
        if self._failure:
            return self._failure
        with contextlib.suppress(BrokenPipeError):
            print(GO, file=self._process.stdin, flush=True)
        return self._next_reply(timeout, "measuring")

    def end(self) -> None:
        """Returns once its GPU memory is free. It has nothing left to save, and Python is slow to exit."""
        self._process.kill()
        self._process.wait()
