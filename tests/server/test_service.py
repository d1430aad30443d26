"""Requests without a socket, and models that are held for as long as a request needs them."""

import asyncio
import contextlib
import gc
import json
import threading

import pytest
from starlette.exceptions import HTTPException

from qcandle.api.loaded import load_model
from qcandle.server import service
from qcandle.server.models import ServedModel
from qcandle.server.protocols.body import BODY_LIMIT, IMAGES_LIMIT
from qcandle.server.routes import ROUTES
from tests.support.scripted import HELLO, scripted_model


class Shelf:
    def __init__(self, models):
        self.models, self.held = models, []

    @contextlib.asynccontextmanager
    async def hold(self, name):
        if name not in self.models:
            raise HTTPException(404, f"There is no model {name}.")
        self.held.append(name)
        try:
            yield self.models[name]
        finally:
            self.held.remove(name)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shelf")
    with contextlib.ExitStack() as stack:
        paths = {name: scripted_model(folder / f"{name}.gguf", name, True, 10**5) for name in ("ab", "xy")}
        loaded = {name: stack.enter_context(load_model(path, threads=1)) for name, path in paths.items()}
        running = service.Service(
            Shelf({name: ServedModel(name, loaded[name], {"max_tokens": 4}) for name in paths}), 8, 8
        )
        yield stack.enter_context(contextlib.closing(running))


async def fetch(served, path, **body):
    status, content = await served.fetch(path, json.dumps(body).encode())
    return status, json.loads(content)


def test_a_request_gets_the_model_that_it_names(served):
    async def main():
        asking = (fetch(served, "/v1/completions", model=name, prompt=".", max_tokens=3) for name in ("ab", "xy"))
        answers = [answer for _, answer in await asyncio.gather(*asking)]
        assert [(answer["model"], answer["choices"][0]["text"]) for answer in answers] == [("ab", "aba"), ("xy", "xyx")]
        status, answer = await fetch(served, "/v1/messages", model="absent", messages=HELLO)
        assert (status, answer["error"]["type"]) == (404, "not_found_error")
        assert (await fetch(served, "/absent"))[0] == 404

    asyncio.run(main())
    assert served.models.held == []


def test_a_cancelled_request_holds_its_model_until_its_thread_is_done(served, monkeypatch):
    entered, released, prepare = threading.Event(), threading.Event(), service._prepare
    monkeypatch.setattr(service, "_prepare", lambda *given: (entered.set(), released.wait(30), prepare(*given))[2])

    async def main():
        task = asyncio.create_task(fetch(served, "/v1/chat/completions", model="ab", messages=HELLO))
        await asyncio.to_thread(entered.wait, 30)
        task.cancel()
        await asyncio.sleep(0.01)
        assert (served.models.held, served.admission.load()) == (["ab"], (0, 1))
        released.set()
        await asyncio.wait([task])
        assert (served.models.held, served.admission.load(), task.cancelled()) == ([], (0, 0), True)

    asyncio.run(main())


def test_only_images_may_take_a_body_past_its_limit(served):
    def status(path, part):
        return asyncio.run(fetch(served, path, model="absent", messages=[{"role": "user", "content": [part]}]))[0]

    data = "A" * BODY_LIMIT
    by_url = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    assert status("/v1/chat/completions", by_url) == 404  # it got as far as its model
    assert status("/v1/messages", {"type": "image", "source": {"type": "base64", "data": data}}) == 404
    assert status("/v1/messages", {"type": "text", "text": data}) == status("/v1/completions", by_url) == 413
    assert asyncio.run(served.fetch("/v1/messages", bytes(BODY_LIMIT + IMAGES_LIMIT + 1)))[0] == 413


def test_bodies_and_grammars_are_freed_without_the_garbage_collector(served):
    async def main():
        for fields in ({"n": "x"}, {"temperature": -1}, {"guided_regex": "a"}):
            await fetch(served, "/v1/chat/completions", model="ab", messages=HELLO, **fields)
        task = asyncio.create_task(fetch(served, "/v1/chat/completions", model="ab", messages=HELLO, max_tokens=90_000))
        while not served.admission.load()[0]:
            assert not task.done()
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        asyncio.run(main())
        gc.collect()
        assert not {type(each).__name__ for each in gc.garbage} & {"Payload", "ChatBody", "ChatGuide", "Job"}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


VALUES = [
    None,
    True,
    -1,
    10**400,
    0.5,
    "",
    "x",
    [],
    [[]],
    [None],
    [{}],
    {},
    {"type": []},
    [{"role": []}],
    {"type": "x"},
]
VALUES += [[{"type": "function"}], [{"role": "user", "content": [{"type": "text"}]}], [[{}, 1]], [-1], {"json": "["}]
GOOD = {"model": "ab", "prompt": "x", "messages": HELLO, "input": "x", "tokens": [1], "query": "x"}
LIMITS = {"max_tokens": 1, "max_output_tokens": 1}


@pytest.mark.parametrize(
    "path", [path for path, kind in ROUTES.items() if kind.method == "POST" and path != "/api/show"]
)
def test_no_field_of_the_wrong_type_causes_a_500(served, path):
    names = ROUTES[path].model_fields.keys() - {"model"}
    good = {name: value for name, value in (GOOD | LIMITS).items() if name in {*names, "model"}}
    good.pop("prompt" if "responses" in path else "", None)

    async def main():
        for name in names:
            for value in VALUES:
                if not (name.startswith("max_") and value in (None, -1, 10**400)):
                    status, _ = await served.fetch(path, json.dumps(good | {name: value}).encode())
                    assert status in (200, 400), (name, value)

    asyncio.run(main())
