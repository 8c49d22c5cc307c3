"""A ucxx client on one pretend host has a listener on the other echo arrays of several lengths."""

import asyncio
import importlib
import subprocess
import sys
from typing import Any

# Only the tests' own copy of these is installed, where the type checker does not look.
numpy: Any = importlib.import_module("numpy")
ucxx: Any = importlib.import_module("ucxx")

LENGTHS = (1, 5_000, 50_000, 5_000_000)
PORT = 13337


def pattern(length: int) -> Any:
    return (numpy.arange(length) % 251).astype("u1")


async def receive(endpoint: Any, length: int) -> None:
    array = numpy.zeros(length, dtype="u1")
    await endpoint.recv(array)
    assert (array == pattern(length)).all()


async def serve() -> None:
    finished = asyncio.Event()

    async def answer(endpoint: Any) -> None:
        for length in LENGTHS:
            await receive(endpoint, length)
            await endpoint.send(pattern(length))
        await receive(endpoint, 1)
        await endpoint.close()
        finished.set()

    listener = ucxx.create_listener(answer, PORT)
    print("listening", flush=True)
    await finished.wait()
    listener.close()


async def call() -> None:
    endpoint = await ucxx.create_endpoint("198.18.0.2", PORT)
    for length in LENGTHS:
        await endpoint.send(pattern(length))
        await receive(endpoint, length)
    await endpoint.send(pattern(1))
    await endpoint.close()


def on_host(host: str, role: str) -> list[str]:
    return ["ip", "netns", "exec", host, sys.executable, "-B", __file__, role]


def main() -> int:
    if len(sys.argv) > 1:
        asyncio.run(serve() if sys.argv[1] == "serve" else call())
        print(f"passed bytes={sum(LENGTHS)}")
        return 0
    with subprocess.Popen(on_host("host-b", "serve"), stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout and "listening\n" in server.stdout
        subprocess.run(on_host("host-a", "call"), check=True)
        print(server.stdout.read(), end="")
    return server.returncode


if __name__ == "__main__":
    sys.exit(main())
