"""Chat templates with the habits of published ones. Each says between « and » what its replies are.

mpipe gets them without those marks, and the tests render them with.
"""

import re

from tests.support import layouts

_CALLS = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"

CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}«{{ m.content }}"
    + _CALLS
    + "<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Replies before the user's last message lose their thoughts, and the last reply gets an empty one.
QWEN_3 = (
    "{% set seen = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}«"
    "{% set parts = m.content.split('</think>') %}"
    "{% set thought = parts[0].replace('<think>', '').strip() if parts[1:] else '' %}"
    "{% if loop.index0 > seen.user and (loop.last or thought) %}<think>\n{{ thought }}\n</think>\n\n{% endif %}"
    "{{ parts[-1].lstrip() }}" + _CALLS + "<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The generation prompt opens a thought, which earlier replies do not have.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}<|im_end|>"
    "{% elif loop.last %}<think>\n«hm</think>{{ m.content }}" + _CALLS + "<|im_end|>»"
    "{% else %}«{{ m.content }}" + _CALLS + "<|im_end|>»{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
GEMMA_3 = (
    "{{ bos_token }}{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'assistant' %}<start_of_turn>model\n«{{ m.content | trim }}" + _CALLS + "<end_of_turn>»"
    "{% else %}<start_of_turn>user\n{{ system if loop.first }}{{ m.content | trim }}<end_of_turn>{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# A tool call has an end token of its own.
LLAMA_3 = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{% if m.tool_calls %}«" + _CALLS + "<|eom_id|>»{% elif m.role == 'assistant' %}«{{ m.content | trim }}<|eot_id|>»"
    "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
# It has no generation prompt, and the system's message moves to a user's that comes last.
MISTRAL = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'assistant' %}« {{ m.content | trim }}" + _CALLS + "{{ eos_token }}»{% else %}[INST] "
    "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% endif %}{% endfor %}"
)
PHI_3 = (
    "{% for m in messages %}<|{{ m.role }}|>\n{% if m.role == 'assistant' %}«{{ m.content }}" + _CALLS + "<|end|>»"
    "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% else %}{{ eos_token }}{% endif %}"
)
# Only the last reply keeps its thoughts, which end as a turn does, and it has an end token of its own.
GPT_OSS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role != 'assistant' %}<|message|>{{ m.content }}<|end|>"
    "{% else %}«{% set is_last = loop.last and not add_generation_prompt %}"
    "{% if is_last %}<|channel|>analysis<|message|>hm<|end|><|start|>assistant{% endif %}"
    "<|channel|>final<|message|>{{ m.content }}"
    + _CALLS
    + "{{ '<|call|>' if m.tool_calls else '<|return|>' if is_last else '<|end|>' }}»"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# Two tokens close a reply, and neither is the end of a text. Content must be a list of parts.
COMMAND = (
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{% if m.role == 'assistant' %}«{% endif %}"
    "{% for part in m.content %}{{ part.text }}{% endfor %}" + _CALLS + "{{ '<|done|>' if m.role == 'assistant' }}"
    "<|end|>{% if m.role == 'assistant' %}»{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant<|message|>{% endif %}"
)
# Only the next turn's first token ends a reply.
GLM = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}" + _CALLS + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# As in GLM 4.7's, the prompt opens a thought, and a reply that has none only closes one.
OPEN_THOUGHT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif loop.last and '</think>' in m.content %}{{ m.content }}"
    "{% else %}</think>{{ m.content.split('</think>')[-1] }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)

# The template, the tokenizer that it goes with, and the token that ends a last reply.
TEMPLATES = {
    "chatml": (CHATML, layouts.smollm2, "<|im_end|>"),
    "qwen_3": (QWEN_3, layouts.qwen, "<|im_end|>"),
    "thinking": (THINKING, layouts.qwen, "<|im_end|>"),
    "gemma_3": (GEMMA_3, layouts.gemma, "<end_of_turn>"),
    "llama_3": (LLAMA_3, layouts.llama_3, "<|eot_id|>"),
    "mistral": (MISTRAL, layouts.mistral, "</s>"),
    "phi_3": (PHI_3, layouts.phi, "<|end|>"),
    "gpt_oss": (GPT_OSS, layouts.llama_3, "<|return|>"),
}


def unmarked(template):
    return re.sub("[«»]", "{{ '' }}", template)


def chat_tokenizer(name):
    template, make, _ = TEMPLATES[name]
    tokenizer = make()
    wanted = re.findall(r"<\|\w+\|>", template.replace("{{ m.role }}", "assistant"))
    if new := [token for token in dict.fromkeys(wanted) if token not in tokenizer.get_vocab()]:
        tokenizer.add_tokens(new, special_tokens=True)
    tokenizer.chat_template = unmarked(template)
    return tokenizer
