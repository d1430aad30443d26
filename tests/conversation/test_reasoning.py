import pytest

from tests.support.scripted import HELLO

_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
# What each model writes before its reasoning, and between that and its answer.
STYLES = {
    "Qwen-Qwen3-0.6B": ("<think>\n", "\n</think>\n\n"),
    "Qwen3.5-4B": ("", "\n</think>\n\n"),
    "HuggingFaceTB-SmolLM3-3B": ("<think>", "</think>"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("", "</think>\n\n"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[THINK]", "[/THINK]"),
    "google-gemma-4-31B-it": ("<|channel>thought\n", "<channel|>"),
    "openai-gpt-oss-120b": ("<|channel|>analysis<|message|>", _FINAL),
    "ByteDance-Seed-OSS": ("<seed:think>", "</seed:think>"),
    "Cohere2MoE": ("", "<|END_THINKING|><|START_TEXT|>"),
}


@pytest.mark.parametrize("name", STYLES)
def test_reasoning_is_split_limited_turned_off_and_free_of_the_constraint(published, name):
    actor, (before, between) = published(name), STYLES[name]
    text = f"{before}Two and two.{between}Four."

    *events, reply = actor.writing(text).events(HELLO, reasoning=True)
    assert (reply.reasoning, reply.content, reply.text) == ("Two and two.", "Four.", text)
    assert "".join(event.text for event in events if event.type == "reasoning") == reply.reasoning
    if "think>" not in text:  # its markers are control tokens, which would be masked in a content
        sent = ({"role": "assistant", "content": reply.text}, reply.message)
        assert len({actor.model.render([*HELLO, message, *HELLO]) for message in sent}) == 1
    assert 12 <= reply.reasoning_tokens < reply.completion_tokens - 4

    reply = actor.model.chat(HELLO, reasoning=True, choices=["Five.", "Fine."])
    assert reply.reasoning == "Two and two."
    assert reply.content in ("Five.", "Fine.")

    reply = actor.model.chat(HELLO, reasoning_budget=5, choices=["Four."])
    assert reply.reasoning in ("Two a", "Two ")  # a newline may have taken one token
    assert reply.content == "Four."

    reply = actor.model.chat(HELLO, reasoning=False, max_tokens=60)
    assert reply.reasoning == ""
    assert "Two and two." in reply.content


def test_off_and_effort_reach_the_template(published):
    assert published("Qwen-Qwen3-0.6B").model.render(HELLO, reasoning_effort="none").endswith("<think>\n\n</think>\n\n")
    model = published("openai-gpt-oss-120b").model
    for effort, word in {"high": "high", "minimal": "low", None: "medium"}.items():
        assert f"Reasoning: {word}\n" in model.render(HELLO, reasoning_effort=effort)
    assert "You are Bo\n" in model.render(HELLO, template_args={"model_identity": "You are Bo"})


def test_a_model_that_does_not_reason_gets_no_way_around_a_constraint(puppet):
    actor = puppet()
    assert actor.writing("<think>a</think>1").chat(HELLO).content == "1"
    assert actor.model.chat(HELLO, choices=["1"]).text == "1"
    assert actor.writing("No <think>a</think>").chat(HELLO).content == "No <think>a</think>"


def test_an_answer_that_is_owed_is_not_ended_in_the_reasoning(published):
    reply = published("Qwen3.5-4B").writing("Hmm").chat(HELLO, choices=["1"], reasoning_budget=8)
    assert (reply.reasoning[:3], reply.content) == ("Hmm", "1")


def test_the_final_message_is_continued(published):
    actor = published("Qwen-Qwen3-0.6B")
    for begun, ending, expected in [
        ({"content": "It is"}, "It is", ("", " a</think>b")),
        ({"reasoning_content": "It is"}, "<think>\nIt is", (" a", "b")),
    ]:
        messages = [*HELLO, {"role": "assistant", **begun}]
        assert actor.model.render(messages, continue_final_message=True).endswith(ending)
        reply = actor.writing(" a</think>b").chat(messages, continue_final_message=True)
        assert (reply.reasoning, reply.content) == expected
