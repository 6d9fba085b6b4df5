"""Real Redis servers on loopback."""

import contextlib
import socket
import subprocess
import tempfile
import time
from pathlib import Path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    import redis

    for _ in range(600):
        with contextlib.suppress(redis.RedisError):
            if condition():
                return
        time.sleep(0.05)
    raise TimeoutError


class Server(contextlib.AbstractContextManager):
    def __init__(self, *options):
        import redis

        self.port, self._options = free_port(), options
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, retry=None)
        self._folder = tempfile.TemporaryDirectory()
        Path(self._folder.name, "redis.conf").touch()  # a Sentinel must have one
        self.start()

    def start(self):
        address = "--bind", "127.0.0.1", "--port", str(self.port)
        command = "redis-server", "redis.conf", *address, "--save", "", *self._options
        self.process = subprocess.Popen(command, cwd=self._folder.name, stdout=subprocess.DEVNULL)
        wait_until(self.client.ping)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __exit__(self, *exception):
        self.kill()
        self._folder.cleanup()


@contextlib.contextmanager
def cluster():
    with contextlib.ExitStack() as stack:
        options = "--cluster-enabled", "yes", "--cluster-port"
        nodes = [stack.enter_context(Server(*options, str(free_port()))) for _ in range(3)]
        addresses = [f"127.0.0.1:{node.port}" for node in nodes]
        command = "redis-cli", "--cluster", "create", *addresses, "--cluster-yes"
        subprocess.run(command, check=True, capture_output=True)
        wait_until(lambda: all(n.client.cluster("info")["cluster_state"] == "ok" for n in nodes))
        yield nodes
