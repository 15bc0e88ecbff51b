"""The core's process: `python -m ringserve.core SOCKET`. It ends when the socket does."""

import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future

from ringserve.config import EngineConfig
from ringserve.core import messages
from ringserve.core.channel import CoreChannel, encode
from ringserve.core.engine_core import EngineCore
from ringserve.errors import RingserveError
from ringserve.privacy import process
from ringserve.privacy.logs import configure_logging
from ringserve.privacy.residue import wipe_residue, wipe_stack

EXIT_SECONDS = 5  # to finish the step under way and zero the cache, once the front end has gone


def main(connection: socket.socket) -> int:
    process.harden()
    # systemd signals every process of a service, and the front end needs the core while it drains.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    configure_logging()
    gc.disable()  # until `settle`
    config = CoreChannel(connection, EngineConfig).receive()
    channel = CoreChannel(connection, messages.Command)
    loaded: Future[EngineCore] = Future()
    threading.Thread(target=_listen, args=[channel, loaded], daemon=True).start()

    def send(message: messages.CoreMessage) -> None:
        channel.send(encode(message))

    try:
        core = EngineCore(config, send, wipe_residue)
    except RingserveError as error:
        send(messages.Stopped(str(error)))
        return 1
    process.settle()
    loaded.set_result(core)
    core.run(send)
    return 0


def _listen(channel: CoreChannel, loaded: "Future[EngineCore]") -> None:
    """Reads while the model runs, so that the front end never waits for a step to send."""
    try:
        with contextlib.suppress(OSError):
            while True:
                command = channel.receive()
                if isinstance(command, messages.Wipe):
                    wipe_stack()
                loaded.result().submit(command)
                del command
        if loaded.done():
            loaded.result().stop()
            time.sleep(EXIT_SECONDS)
    except Exception:
        logging.exception("The engine core could not read a command:")
    finally:
        os._exit(1)


if __name__ == "__main__":
    os._exit(main(socket.socket(fileno=int(sys.argv[1]))))
