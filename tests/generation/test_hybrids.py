"""A model with recurrent layers re-reads no more of a chat than it must, and its text never depends on the cache."""

import pytest

from tests.support.scripted import eager, random_model, record_steps

SEEDED = {"max_tokens": 20, "seed": 3}
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>"
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("hybrid") / "hybrid.gguf"
    return random_model(path, "qwen35", {"tokenizer.chat_template": THINKING}, context=4096)


def chat(*contents):
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def length_of(messages):
    """In tokens: a byte is one, and so is each of a message's two markers."""
    return sum(len(f"{message['role']}\n{message['content']}\n") + 2 for message in messages)


@pytest.mark.parametrize(
    ("later", "unchanged"),
    [
        (chat("Be brief. " * 9, "One? " * 20, "Yes.", "Two? " * 19 + "Three?"), 3),  # edited at its end
        (chat("Be brief. " * 9, "One? " * 19), 1),  # an earlier message is edited
        (chat("Be brief. " * 9, "One? " * 20, "Yes.", "Two? " * 20, "Hm.</think>No.", "Why?"), 4),  # reasoning goes
    ],
)
def test_a_chat_is_read_again_from_the_message_that_changed(load, path, later, unchanged):
    model = load(path)
    model.chat(chat("Be brief. " * 9, "One? " * 20, "Yes.", "Two? " * 20), **SEEDED)
    steps, reply = record_steps(model), model.chat(later, **SEEDED)
    assert reply.cached_tokens == length_of(later[:unchanged])
    assert sum(map(sum, steps)) == reply.prompt_tokens - reply.cached_tokens + 19
    assert reply.tokens == load(path).chat(later, **SEEDED).tokens


def test_a_retried_or_continued_prompt_is_not_read_again(load, path):
    model, prompt = load(path), list(b"Once upon a time " * 9)
    first, again = (model.generate(prompt, **SEEDED) for _ in range(2))
    assert again.tokens == first.tokens and again.cached_tokens == len(prompt) - 1
    assert model.generate([*prompt, *first.tokens, 33], **SEEDED).cached_tokens == len(prompt) + 19


def test_raw_prompts_resume_from_an_interval_and_then_from_where_they_part(load, path):
    model, text = load(path), "0123456789" * 130
    assert [model.generate(text + ending * 9, max_tokens=1).cached_tokens for ending in "abc"] == [0, 1024, 1300]


def test_a_batch_reads_its_shared_prefix_once(load, path):
    prompts = ["abcdefghij" * 30 + ending * 5 for ending in "xyz"]
    results = load(path).generate_batch(prompts, **SEEDED)
    assert [result.cached_tokens for result in results] == [0, 300, 300]
    assert [result.tokens for result in results] == [load(path).generate(each, **SEEDED).tokens for each in prompts]


@pytest.mark.parametrize("drafter", ["lookup", "itself", "another"])
def test_speculation_changes_nothing_and_reads_nothing_again(load, path, tmp_path, drafter):
    draft = {"lookup": None, "itself": path}.get(drafter, random_model(tmp_path / "draft.gguf", "qwen35", seed=1))
    fast, prompt = eager(load(path, lookup=not draft, draft=draft)), "north, south, north, south, " * 3
    steps, settings = record_steps(fast), {"max_tokens": 60, "temperature": 0, "logprobs": 0}
    assert fast.generate(prompt, **settings).logprobs == load(path).generate(prompt, **settings).logprobs
    assert 1 < max(step[0] for step in steps[1:]) <= 7
