"""The commands on a Ray cluster of three nodes, with a worker killed in the middle of each."""

import importlib.util
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import qcandle
from qcandle.cli import main
from tests.support import ray_cluster
from tests.support.batches import EMBEDS, answers, batch_lines, started_batch
from tests.support.commands import attempt
from tests.support.scripted import random_model
from tests.support.serving import serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray has several nodes only on Linux")

LOOPBACK = {"127.0.0.1", "::1"}


@pytest.fixture(scope="module")
def cluster():
    if not importlib.util.find_spec("ray"):  # it is never imported here, where it would have its defaults
        pytest.skip("Ray is not installed.")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ray_cluster.environment().items():
            patch.setenv(name, value)
        with ray_cluster.running_cluster() as cluster:
            yield cluster


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("cluster") / "model.gguf", layers=3, context=4096)


@pytest.mark.parametrize(
    ("flags", "title", "metadata"),
    [(["--stages", 2], "StageActor", None), (["--replicas", 2, "--parallel", 1], "BatchWorker", EMBEDS)],
    ids=["stages", "data"],
)
def test_a_batch_has_the_same_answers_though_a_worker_is_killed(cluster, tmp_path, flags, title, metadata):
    """The answers include log-probabilities, so they are equal only if the logits are."""
    model = random_model(tmp_path / "model.gguf", metadata=metadata)
    source, alone, target = (tmp_path / f"{name}.jsonl" for name in ("in", "alone", "out"))
    source.write_text("\n".join(batch_lines(48, tokens=24)))
    assert main(["batch", str(model), "-i", str(source), "-o", str(alone)]) == 0
    expected = answers(alone)
    with started_batch(model, source, target, "--ray", cluster.address, *flags) as process:
        try:
            workers = cluster.workers(title, 2)
            assert len({worker.ppid() for worker in workers}) == 2  # each is on a node of its own
            workers[0].kill()
            assert target.read_bytes().count(b"\n") < len(expected)
            assert cluster.addresses() <= LOOPBACK
            messages = process.communicate(timeout=600)[1]
        finally:
            process.kill()
    assert process.returncode == 0 and "Traceback" not in messages, messages
    assert ("Starting the stages again" in messages) == (title == "StageActor")
    assert answers(target) == expected
    cluster.workers(title, 0)


def test_replicas_keep_their_conversations_and_outlive_a_kill(cluster, model):
    import openai

    settings = {"max_tokens": 4, "temperature": 0}
    chats = [[{"role": "user", "content": f"{name} " * 40}] for name in ("Ann", "Bob", "Cyd", "Dee", "Eve", "Flo")]
    with qcandle.load(model) as loaded:
        expected = [loaded.chat(chat, **settings).content for chat in chats]
    with serving(model, "--ray", cluster.address, "--replicas", 2, "--api-key", "key") as server:
        client, replicas = server.client("key"), cluster.workers("ServeReplica", 2)

        def ask(messages, **changes):
            return client.chat.completions.create(model="any", messages=messages, **settings | changes)

        assert cluster.addresses() <= LOOPBACK
        assert server.post("/v1/completions", prompt="a")[0] == 401
        for chat, content in zip(chats, expected, strict=True):
            first = ask(chat)
            assert first.choices[0].message.content == content
            later = ask([*chat, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Go on."}])
            assert later.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1
        assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(chats[0], stream=True)) == expected[0]
        with pytest.raises(openai.BadRequestError) as refusal:
            ask([{"role": "user", "content": "a" * 5000}])
        assert refusal.value.code == "context_length_exceeded"

        streams = [ask(chat, stream=True, max_tokens=400) for chat in chats * 2]
        for stream in streams:
            next(stream)
        replicas[0].kill()
        with ThreadPoolExecutor(len(streams)) as threads:
            endings = set(threads.map(_ending, streams))
        assert endings <= {"length", "The replica that was answering has stopped. Send the request again."}
        assert [ask(chat).choices[0].message.content for chat in chats] == expected
        assert json.loads(server.fetch("/health")[1]) == {"status": "ok"}
        assert server.stop() == 0
        assert not any("Traceback" in line for line in server.log), server.log
    cluster.workers("ServeReplica", 0)


def _ending(stream):
    import openai

    try:
        return list(stream)[-1].choices[0].finish_reason
    except openai.APIError as error:
        return error.message


def test_too_few_workers_is_a_quick_error(cluster, model):
    code, _, messages = attempt("serve", model, "--port", 0, "--ray", cluster.address, "--replicas", 5)
    assert code == 1 and "5 workers need a CPU each, but the cluster has 4" in messages


def test_a_local_cluster_runs_stages(cluster, model):
    with qcandle.load(model) as loaded:
        expected = loaded.generate("Once", max_tokens=8, seed=1).text
    code, output, messages = attempt("run", model, "-p", "Once", "-n", 8, "--seed", 1, "--stages", 2)
    assert code == 0 and "Stage 2 of 2, on 127.0.0.1" in messages, messages
    assert expected.replace("\r\n", "\n") in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stages", "0"], "--stages"),
        (["--stages", "4"], "at most 3 stages"),
        (["--ray", "local"], "Add --stages"),
        (["--stages", "2", "--ray", "ray://127.0.0.1:10001"], "--ray takes local"),
        (["--stages", "2", "--device", "cuda:1"], "Ray chooses"),
    ],
)
def test_a_wrong_flag_fails_before_ray_starts(cluster, model, capsys, flags, message):
    assert main(["run", str(model), "-p", "a", *flags]) == 1
    assert message in capsys.readouterr().err and "ray" not in sys.modules
