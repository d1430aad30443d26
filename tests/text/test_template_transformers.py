"""Templates render the text that transformers renders. The one module here that needs transformers."""

import json
from pathlib import Path

import pytest
import transformers
from huggingface_hub import hf_hub_download

from qcandle import QcandleError
from qcandle.loaders.json_file import read_json
from qcandle.text.template import ChatTemplate
from qcandle.text.tokenizer import Tokenizer
from tests.support.oracles import SMOL, llama_cpp_folder
from tests.support.vocabularies import byte_level_spec, exported

# Each uses the Jinja features that its family's template relies on.
STYLES = {
    "llama3": """{{- bos_token }}
{%- set today = date_string if date_string is defined else strftime_now('%Y') %}
<|start_header_id|>system<|end_header_id|> {{ today }}
{% if tools is not none %}{% for t in tools %}{{ t | tojson(indent=4) }}{% endfor %}{% endif %}
{% for m in messages %}
    {% if 'tool_calls' in m %}
        {{- m.tool_calls[0].function.arguments | tojson }}
    {% else %}
        {{ m.role }}: {{ m['content'] | trim }}<|eot_id|>
    {% endif %}
{% endfor %}
""",
    "mistral": """{{ bos_token }}{% for m in messages | rejectattr('role', 'in', ['system', 'tool']) %}
{% if m.tool_calls is defined %}[TOOL_CALLS]{{ (m.tool_calls[0].function | tojson)[:-1] }}{{ m.tool_calls[0].id }}
{% elif m.role == 'user' %}[INST] {{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}""",
    "qwen3": """{%- set ns = namespace(last=0) %}
{%- for m in messages[::-1] %}{% if m.role == 'user' %}{% set ns.last = loop.revindex0 %}{% break %}{% endif %}
{%- endfor %}
{%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' }}
{{- m.content.split('</think>')[-1].lstrip('\\n') if loop.index0 < ns.last else m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>{% endif %}""",
    "gemma": """{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system') }}
{% endif %}<start_of_turn>{{ {'assistant': 'model'}.get(m.role, m.role) }}
{% if m.content is string %}{{ m.content | trim }}{% endif %}<end_of_turn>
{% endfor %}""",
    "phi": """{% for m in messages %}{% if not m.content %}{% continue %}{% endif %}
{{ '<|' + m['role'] + '|>' + m['content'] + '<|end|>' }}{% endfor %}
{{ '<|assistant|>' if add_generation_prompt else eos_token }}""",
    "smollm3": """{% for tool in tools or [] %}{{ tool | string }}{% endfor %}
{% for m in messages %}
  {% if m.role == 'assistant' %}
    {% generation %}
    {% set inner = m.content.lstrip() %}{{ inner }}
    {% endgeneration %}
  {% else %}{{ m.content.replace('/think', '') }}{{ inner }}{% endif %}
{% endfor %}""",
    "falcon": """{% macro line(m) %}{{ m.role | title }}: {{ m.content.strip().replace('\\n\\n', '\\n') }}{% endmacro %}
{% for m in messages %}{{ line(m) }}{{ '\\n\\n' if not loop.last }}{% endfor %}{{ documents }}{{ unk_token }}""",
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Où <&>"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": PARAMETERS}}]
ARGUMENTS = {"city": "Zürich <3", "at": [1, None]}


def chats(arguments):
    def turns(*pairs):
        return [{"role": role, "content": content} for role, content in pairs]

    call = {"id": "abcdef123", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    plain = turns(("user", " Hé\n\n{{ x }} "), ("assistant", "<think>\nhm\n</think>\n\nYes."), ("user", "And?"))
    used = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    used += [{"role": "tool", "tool_call_id": "abcdef123", "content": "21"}]
    return [(plain[:1], None), (plain, None), (turns(("system", "Be brief.")) + plain, None), (plain + used, TOOLS)]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    _, metadata = exported(folder, byte_level_spec(control=("<s>", "</s>")), tokenizer_config=config)
    return metadata, transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def compare(pair, source):
    """Returns how many of the chats transformers could render. It takes arguments as objects, OpenAI as JSON."""
    metadata, theirs = pair
    options = {"enable_thinking": False}
    ours = ChatTemplate(Tokenizer(metadata), metadata | {"tokenizer.chat_template": source}, arguments=options)
    rendered = 0
    for (messages, tools), (sent, _) in zip(chats(ARGUMENTS), chats(json.dumps(ARGUMENTS)), strict=True):
        for prompt in (True, False):
            try:
                expected = theirs.apply_chat_template(
                    messages, tools, chat_template=source, tokenize=False, add_generation_prompt=prompt, **options
                )
            except Exception:
                with pytest.raises(QcandleError):
                    ours.render(sent, tools, prompt)
            else:
                assert ours.render(sent, tools, prompt) == expected
                rendered += 1
    return rendered


@pytest.mark.parametrize("family", STYLES)
def test_family_styles(pair, family):
    assert compare(pair, STYLES[family]) == (6 if family == "gemma" else 8)


def test_smollm2s_own_template(pair):
    assert compare(pair, read_json(Path(hf_hub_download(SMOL, "tokenizer_config.json")))["chat_template"]) == 8


def test_smolvlms_own_template_sees_a_string_as_one_part(pair):
    metadata, theirs = pair
    path = hf_hub_download("HuggingFaceTB/SmolVLM-256M-Instruct", "chat_template.json")
    source = read_json(Path(path))["chat_template"]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    expected = theirs.apply_chat_template(parts, chat_template=source, tokenize=False, add_generation_prompt=True)
    ours = ChatTemplate(Tokenizer(metadata), metadata | {"tokenizer.chat_template": source})
    assert ours.render([{"role": "user", "content": "Hello"}]) == expected and "Hello" in expected


@pytest.mark.parametrize("family", ["meta-llama", "mistral", "Qwen", "google-gemma", "microsoft", "HuggingFaceTB"])
def test_published_templates(pair, family):
    paths = sorted((llama_cpp_folder() / "models/templates").glob(f"{family}*.jinja"))
    assert paths
    for path in paths:
        assert compare(pair, path.read_text(encoding="utf-8")) >= 4, path.name
