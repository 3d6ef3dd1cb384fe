"""Small chat templates that write tools and thinking as each family of models does."""

from dataclasses import replace

from transformers import AutoTokenizer

from tests.support.local import local_cluster
from tests.support.models import TEMPLATE, TINY, save_tiny_model

# As in the real tokenizers: Qwen's tags are not special, and the others' are.
PLAIN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL_TAGS = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]


def _template(calls, ending=""):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}"
        "{% if m.tool_calls %}"
        + calls
        + "{% endif %}{{ eos_token }}{% endfor %}assistant:"
        + ending
    )


_EACH = "{% for c in m.tool_calls %}"
_SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('a bad id') }}{% endif %}"
_QWEN = _EACH + "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
_LIST = "[" + _EACH + _SHORT_ID + "{{ c.function | tojson }}{% endfor %}]"
_TAGGED = "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
_LLAMA = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"

TOOL_TEMPLATES = {
    "qwen": _template(_QWEN),
    "mistral": _template("[TOOL_CALLS]" + _LIST),
    "mistral with a space": _template("[TOOL_CALLS] " + _LIST),
    "mistral with tags": _template(_EACH + _SHORT_ID + _TAGGED + "{% endfor %}"),
    "llama": _template(_EACH + _LLAMA + "{% endfor %}"),
    "plain": TEMPLATE,
}
TEMPLATES = TOOL_TEMPLATES | {
    "may think": _template(_QWEN, ending=_SWITCH),
    "must think": _template(_QWEN, ending="<think>\n"),
}


def save_tagged_model(folder):
    vocabulary = TINY["vocab_size"] + len(PLAIN_TAGS) + len(SPECIAL_TAGS)
    save_tiny_model(folder, vocab_size=vocabulary, max_position_embeddings=2048)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(PLAIN_TAGS)
    tokenizer.add_tokens(SPECIAL_TAGS, special_tokens=True)
    tokenizer.save_pretrained(folder)


def speaking(checkpoint, chat_format, **options):
    def amend(settings):
        model = replace(settings.startup.model, chat_template=TEMPLATES[chat_format])
        return replace(settings, startup=replace(settings.startup, model=model))

    return local_cluster(checkpoint, amend=amend, **{"kv_blocks": 512} | options)
