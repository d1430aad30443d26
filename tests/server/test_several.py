"""Several models in one server: loading, unloading, the budget and the names."""

import asyncio
import contextlib
import json
import math
import threading
import weakref

import pytest

from qcandle.api import offers
from qcandle.base import units
from qcandle.base.errors import QcandleError
from qcandle.kernels.cpu.workers import Workers
from qcandle.server import residency
from qcandle.server.service import Service
from qcandle.server.several import SeveralModels
from tests.support import commands, ollama_store
from tests.support.scripted import HELLO, scripted_model
from tests.support.serving import serving

NAMES = ("ab", "cd", "ef")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    return [str(scripted_model(folder / f"{name}.gguf", name, True, 10**5)) for name in NAMES]


@pytest.fixture
def start(paths, monkeypatch):
    """Makes a service with room for so many of the models. Its `loads` has the name of each load."""
    monkeypatch.setattr(Workers, "shared", None)
    monkeypatch.setattr(residency, "TICK", 0.01)
    monkeypatch.setattr(residency.system, "release_free_memory", lambda: None)
    loads, load = [], offers.Offer.load
    monkeypatch.setattr(offers.Offer, "load", lambda self, lender: loads.append(self.name) or load(self, lender))
    offered = offers.of_models(paths, {}, {"threads": 2, "device": "cpu"})
    size = offered[0].footprint()

    def make(room, keep_alive=math.inf):
        budget = int(room * (size.shared + size.own + size.least_state))
        held = stack.enter_context(contextlib.closing(residency.Residency({}, budget, keep_alive)))
        service = stack.enter_context(contextlib.closing(Service(SeveralModels(lambda: offered, held), 8, 64)))
        service.loads = loads
        return service

    with contextlib.ExitStack() as stack:
        yield make


async def ask(service, name, prompt=".", **more):
    body = {"model": name, "prompt": prompt, "raw": True, "stream": False, "options": {"num_predict": 4}} | more
    status, content = await service.fetch("/api/generate", json.dumps(body).encode())
    return json.loads(content)["response"] if status == 200 else (status, json.loads(content)["error"])


def loaded(service):
    return [card.name for card in service.models.cards() if card.loaded]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def test_each_is_loaded_once_and_the_least_recently_used_goes(start):
    async def main():
        assert await asyncio.gather(*(ask(service, name) for name in ("ab", "cd") * 3)) == ["abab", "cdcd"] * 3
        assert sorted(service.loads) == loaded(service) == ["ab", "cd"]
        assert (await ask(service, "ab"), await ask(service, "ef")) == ("abab", "efef")
        assert loaded(service) == ["ab", "ef"]

    service, before = start(2.1), set(threading.enumerate())
    asyncio.run(main())
    assert sum(thread.name == "qcandle-worker" for thread in set(threading.enumerate()) - before) == 1


def test_a_model_in_use_stays_but_cannot_keep_another_out(start):
    async def main():
        async with service.models.hold("ab") as model:
            other = asyncio.create_task(ask(service, "cd"))
            await until(lambda: service.models.card("ab").expires < math.inf)
            later = asyncio.create_task(ask(service, "ab"))
            await asyncio.sleep(0.05)
            assert model.loaded.engine.logits([1]).size and not (other.done() or later.done())
        assert (await other, await later, service.loads) == ("cdcd", "abab", ["ab", "cd", "ab"])
        assert await asyncio.gather(*(ask(service, name) for name in NAMES * 3)) == [name * 2 for name in NAMES * 3]

    service = start(1.1)
    asyncio.run(main())


def test_a_request_that_leaves_while_it_waits_loads_nothing(start):
    async def main():
        async with service.models.hold("ab"):
            waiting = asyncio.create_task(ask(service, "cd"))
            await until(lambda: service.models.card("ab").expires < math.inf)
            waiting.cancel()
            await asyncio.wait([waiting])
        assert (await ask(service, "ef"), service.loads) == ("efef", ["ab", "ef"])

    service = start(1.1)
    asyncio.run(main())


def test_idle_time_and_keep_alive(start):
    async def main():
        assert await ask(service, "cd", keep_alive="1h") == "cdcd"
        async with service.models.hold("ab") as model:
            weights = weakref.ref(next(iter(model.loaded.engine.backend.matrices.values())))
            await asyncio.sleep(0.05)
            assert loaded(service) == ["ab", "cd"]
        await until(lambda: loaded(service) == ["cd"] and not weights())
        assert [await ask(service, name, "", keep_alive=0) for name in ("cd", "ef")] == ["", ""]
        assert (loaded(service), service.loads) == ([], ["cd", "ab"])

    service = start(9, keep_alive=0.01)
    asyncio.run(main())


def test_state_counts(start, monkeypatch):
    async def main():
        assert (await ask(service, "cd"), await ask(service, "ab"), loaded(service)) == ("cdcd", "abab", ["ab", "cd"])
        async with service.models.hold("ab") as model:
            store = model.loaded.engine.store
            assert 0 < store.limit < service.models._residency.budget
            monkeypatch.setattr(store, "held", store.limit)
            await until(lambda: loaded(service) == ["ab"])

    service = start(2.1)
    asyncio.run(main())


def test_a_failed_load_fails_only_its_requests(start, monkeypatch):
    def failing(self, lender):
        if self.name == "ab":
            raise QcandleError("Damaged.")
        return load(self, lender)

    async def main():
        with monkeypatch.context() as patch:
            patch.setattr(offers.Offer, "load", failing)
            first, second, other = await asyncio.gather(*(ask(service, name) for name in ("ab", "ab", "cd")))
        assert first == second and first[0] == 500 and other == "cdcd"
        assert await ask(service, "ab") == "abab"
        status, message = await ask(start(0.5), "ab")
        assert status == 503 and "--memory allows" in message

    service, load = start(1.1), offers.Offer.load
    asyncio.run(main())


def test_a_name_is_never_a_path(start, paths):
    async def main():
        for name in (paths[0], "owner/repo", "../ab"):
            assert await ask(service, name) == (404, f"The model {name!r} was not found. The models are ab, cd, ef.")
        assert (await ask(service, None))[0] == 400 and not service.loads
        assert await ask(service, "AB:latest") == "abab"

    service = start(9)
    asyncio.run(main())


def test_the_library_may_change_while_it_is_served(tmp_path, monkeypatch):
    def pull(name, script):
        weights = scripted_model(tmp_path / "m.gguf", script, True).read_bytes()
        ollama_store.add(
            tmp_path, f"registry.ollama.ai/library/{name}/latest", model=weights, params={"num_predict": 3}
        )

    for name in ("OLLAMA_MODELS", "HF_HUB_CACHE", "QCANDLE_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    with serving(None, "-t", 1) as server, server.ollama() as client:
        assert server.post("/api/chat", model="m", messages=HELLO)[0] == 404
        pull("m", "ab")
        assert client.chat("m", HELLO).message.content == "aba"
        assert client.show("m").parameters == "num_predict 3"
        pull("m", "xy")
        assert not server.client().models.retrieve("m:latest").loaded
        assert client.chat("m", HELLO).message.content == "xyx"
        assert [model.model for model in client.ps().models] == ["m:latest"]
        (tmp_path / "manifests/registry.ollama.ai/library/m/latest").unlink()
        assert not client.ps().models and server.post("/api/chat", model="m", messages=HELLO)[0] == 404
        assert server.stop() == 0 and "Traceback" not in "".join(server.log)


def test_a_client_that_stops_reading_cannot_keep_a_model_loaded(tmp_path):
    path = scripted_model(tmp_path / "long.gguf", ["\x01" * 200, "\x02" * 200], True, 10**5)
    patch = "from qcandle.server import connection; connection.TIMEOUT, connection.UNREAD_TIMEOUT = 5, 0.2"
    with serving(path, "-t", 1, "--keep-alive", "1h", patch=patch) as server:
        body = {"prompt": ".", "raw": True, "logprobs": True, "top_logprobs": 20}
        with contextlib.closing(server.send("/api/generate", body)):
            server.wait_for(running_sequences=1)
            assert server.post("/api/generate", keep_alive=0)[1]["done_reason"] == "unload"
            assert server.logged("Unloaded long") and server.logged("/api/generate 499")


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--lora", "x"], "Use --adapter"), (["--adapter", "a=x"], "needs its base"), (["--memory", "8"], "such as 8GB")],
)
def test_wrong_flags_fail_at_the_start(flags, message):
    code, _, messages = commands.attempt("serve", "--port", 0, *flags)
    assert code == 1 and message in messages


def test_units():
    durations = [units.seconds("it", each) for each in ("1h30m", "250ms", "90", 0, -1, "-1m", 10**400)]
    assert durations == [5400, 0.25, 90, 0, math.inf, math.inf, math.inf]
    assert [units.byte_count("it", each) for each in ("8G", "1.5 GB", "2MiB")] == [8e9, 1.5e9, 2 << 20]
