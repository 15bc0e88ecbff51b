"""The front end's connection to a core, which runs on a thread or in a process of its own."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from ringserve.config import EngineConfig
from ringserve.core.channel import CoreChannel, encode
from ringserve.core.messages import Command, Ready, StepOutputs, Stopped
from ringserve.errors import StartupError, safe_error

Receiver = Callable[[StepOutputs | Stopped], None]

_MESSAGES_PER_TURN = 16  # of the event loop; replies then write several tokens at a time
# The core waits when this much of its output is unread, so it stops soon after a pause.
_UNREAD_BYTES = 32 << 10


class CoreThread:
    """The receiver is called on the core's thread. Messages are passed as they are."""

    def __init__(self, config: EngineConfig) -> None:
        from ringserve.core.engine_core import EngineCore  # a server's front end needs none of it

        self.core = EngineCore(config)
        self.send = self.core.submit

    def start(self, receiver: Receiver) -> Ready:
        run = partial(self.core.run, receiver)
        self._thread = threading.Thread(target=run, name="ringserve-core", daemon=True)
        self._thread.start()
        return self.core.ready

    def close(self, timeout: float) -> None:
        self.core.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)


class CoreProcess:
    """The model begins to load at once. The receiver is called on the loop that calls `attach`."""

    def __init__(self, config: EngineConfig) -> None:
        ours, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNREAD_BYTES)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ringserve.core", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C is for the front end, which drains first
            )
        self.pid = self._process.pid
        self._channel = CoreChannel(ours, Ready | StepOutputs | Stopped)
        self._channel.send(encode(config))
        self._unsent: SimpleQueue[bytearray] = SimpleQueue()
        threading.Thread(target=self._write, name="ringserve-core-writer", daemon=True).start()

    def start(self, receiver: Receiver) -> Ready:
        """Wait for the model to load. From then on, the core's messages go to `receiver`."""
        self._receiver = receiver
        message = self._receive(wait=True)
        if isinstance(message, Stopped):
            raise StartupError(message.reason)
        assert isinstance(message, Ready)
        return message

    def attach(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._channel.connection, self._read, loop)

    def send(self, command: Command) -> None:
        """May be called from any thread, and never waits."""
        self._unsent.put(encode(command))

    def close(self, timeout: float) -> None:
        """Stop the core, and give it `timeout` seconds to zero its memory."""
        with contextlib.suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        self._process.kill()

    def _write(self) -> None:
        while True:
            self._channel.send(self._unsent.get())

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            for _ in range(_MESSAGES_PER_TURN):
                message = self._receive(wait=False)
                assert not isinstance(message, Ready)
                self._receiver(message)
                if isinstance(message, Stopped):
                    loop.remove_reader(self._channel.connection)
                    return
        except BlockingIOError:
            pass
        except Exception as error:  # outputs were lost, as they are when memory runs out
            loop.remove_reader(self._channel.connection)
            self._receiver(Stopped(f"The engine has failed: {safe_error(error)}"))

    def _receive(self, wait: bool) -> Ready | StepOutputs | Stopped:
        try:
            message: Ready | StepOutputs | Stopped = self._channel.receive(wait)
        except ConnectionError:
            self.close(timeout=1)
            killed = self._process.returncode == -signal.SIGKILL
            how = "was killed, perhaps for lack of memory" if killed else "has ended unexpectedly"
            return Stopped(f"The engine's process {how}.")
        return message
