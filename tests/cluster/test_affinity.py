from qcandle.cluster.affinity import conversation_key

SYSTEM, HELLO = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}
LATER = [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "More"}]


def test_every_turn_of_a_conversation_has_one_key_in_any_protocol():
    parts = {"role": "user", "content": [{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}]}
    requests = [
        {"messages": [SYSTEM, HELLO]},
        {"messages": [SYSTEM, HELLO, *LATER]},
        {"system": "Be brief.", "messages": [parts]},
        {"instructions": "Be brief.", "input": "Hello"},
        {"instructions": "Be brief.", "input": [HELLO, *LATER]},
    ]
    assert len(set(map(conversation_key, requests))) == 1


def test_conversations_with_one_system_prompt_are_spread_unless_they_name_a_key():
    requests = [{"messages": [SYSTEM, first]} for first in (HELLO, LATER[1])]
    assert len(set(map(conversation_key, requests))) == 2
    assert len({conversation_key(request | {"prompt_cache_key": "k"}) for request in requests}) == 1


def test_a_raw_prompt_keeps_its_key_as_it_grows():
    assert conversation_key({"prompt": "a" * 300}) == conversation_key({"prompt": "a" * 300 + "b"})
    assert conversation_key({"prompt": "a" * 300}) != conversation_key({"prompt": "b" * 300})


def test_a_malformed_request_has_no_key():
    assert {conversation_key(fields) for fields in ({}, {"messages": 3}, {"messages": [3]}, {"prompt": 3})} == {None}
