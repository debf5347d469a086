"""The tokens that count are each reply's, whatever a template does to a conversation."""

import json
import re
from dataclasses import replace
from datetime import date
from functools import cache
from itertools import groupby

import pytest

from mpipe.data.chat.encode import ChatEncoder
from mpipe.data.chat.template import TEMPLATE_FILE, with_templates
from mpipe.data.tokenize import hugging_face
from mpipe.data.tokenize.tokenizer import HUGGING_FACE_FILE, Tokenizer
from mpipe.errors import UserError
from tests.support.chat_templates import CHATML, COMMAND, GLM, OPEN_THOUGHT, QWEN_3, TEMPLATES, chat_tokenizer, unmarked


def turns(*texts, system=None):
    rest = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return ([{"role": "system", "content": system}] if system else []) + rest


CALL = {"type": "function", "function": {"name": "count", "arguments": {"of": "otter"}}}
WITH_TOOLS = [
    {"role": "user", "content": "the pond"},
    {"role": "assistant", "content": "<think>\nnear\n</think>\n\n", "tool_calls": [CALL]},
    {"role": "tool", "content": "1234"},
    {"role": "assistant", "content": "<think>\nso\n</think>\n\n1234"},
]
CONVERSATIONS = {
    "one_exchange": turns("red heron", "the otter sleeps"),
    "system": turns("a pond", "a mill", "near", "it's café", system="green"),
    "repeats": turns("otter", "otter", "otter otter", "otter", system="otter"),
    "headers_in_the_text": turns("assistant\nmodel\n", "assistant\nmodel", "user", "assistant"),
    "spaces": turns(" red ", "pond \n", "\na", "mill  "),
    "empty_reply": turns("red", "", "green", ""),
    "thoughts": turns("a", "<think>\nred\n</think>\n\nheron", "b", "<think>\ngreen\n</think>\n\notter", "c", "<b>mill"),
    "unanswered": turns("a", "<think>\nred\n</think>\n\nheron", "b", system="green"),
    "beyond_ascii": turns("漢字 🦦", "🦦 漢字", "é", "naïve"),
    "tools": WITH_TOOLS,
    "tools_earlier": [*WITH_TOOLS, *turns("again", "no")],
    "call_last": WITH_TOOLS[:2],
    "two_replies_in_a_row": [*turns("a", "red"), {"role": "assistant", "content": "green"}, *turns("b", "mill")],
}


@cache
def tokenizers(name):
    theirs = chat_tokenizer(name)
    return theirs, Tokenizer(HUGGING_FACE_FILE, *hugging_face.saved(theirs))


@cache
def encoder(name):
    return ChatEncoder(tokenizers(name)[1], "assistant")


def encode(chat_encoder, messages, **others):
    return next(chat_encoder.encode(iter([("chats.jsonl, line 7,", {"messages": messages, **others})])))


def with_template(text, train_on="assistant", day=None):
    return ChatEncoder(with_templates(tokenizers("chatml")[1], {TEMPLATE_FILE: text.encode()}), train_on, day)


def replies(theirs, ids, marks):
    runs = groupby(zip(ids, marks), lambda pair: pair[1])
    return [(mark, theirs.decode([token for token, _ in run])) for mark, run in runs if mark]


@pytest.mark.parametrize("conversation", CONVERSATIONS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_those_of_transformers_and_marks_are_on_the_replies(name, conversation):
    theirs, messages = tokenizers(name)[0], CONVERSATIONS[conversation]
    ids, marks = encode(encoder(name), messages)
    assert ids == theirs.apply_chat_template(messages, return_dict=False)
    marked = theirs.apply_chat_template(messages, chat_template=TEMPLATES[name][0], tokenize=False)
    *earlier, last = re.findall("«(.*?)»", marked, re.DOTALL)
    expected = [(1, text) for text in earlier] + [(2, last)]
    if name == "thinking":  # Where a reply opens a thought itself, that is the generation prompt.
        expected = [(mark, text.removeprefix("<think>\n")) for mark, text in expected]
    if (name, conversation) == ("mistral", "two_replies_in_a_row"):  # Nothing lies between them.
        expected[:2] = [(1, earlier[0] + earlier[1])]
    if name == "mistral":  # Decoding does not give back its spaces.
        expected = [(mark, text.replace(" ", "")) for mark, text in expected]
        assert [(mark, text.replace(" ", "")) for mark, text in replies(theirs, ids, marks)] == expected
    else:
        assert replies(theirs, ids, marks) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_generation_stops_at_what_ends_a_last_reply_and_at_nothing_else(name):
    theirs, ours = tokenizers(name)
    fresh = ChatEncoder(ours, "assistant")
    encode(fresh, CONVERSATIONS["tools_earlier"])
    of_calls = {"llama_3": ["<|eom_id|>"], "gpt_oss": ["<|call|>"]}.get(name, [])
    assert theirs.convert_ids_to_tokens(fresh.findings.stop_ids) == [TEMPLATES[name][2], *of_calls]


@pytest.mark.parametrize("name", ["chatml", "qwen_3"])
def test_a_reply_may_spell_out_its_end_token(name):
    ids, marks = encode(encoder(name), turns("<|im_end|>", "a <|im_end|> b", "c <|im_end|>", "d"))
    assert replies(tokenizers(name)[0], ids, marks)[0] == (1, "a <|im_end|> b<|im_end|>")


def under(template, *tokens, plain=()):
    theirs = chat_tokenizer("chatml")
    theirs.add_tokens(list(tokens), special_tokens=True)
    theirs.add_tokens(list(plain))
    theirs.chat_template = unmarked(template)
    return theirs, ChatEncoder(Tokenizer(HUGGING_FACE_FILE, *hugging_face.saved(theirs)), "assistant")


def test_a_template_may_need_parts_and_close_a_reply_with_two_tokens():
    theirs, ours = under(COMMAND, "<|start|>", "<|message|>", "<|done|>", "<|end|>")
    found = replies(theirs, *encode(ours, turns("a", "red", "b", "green")))
    assert found == [(1, "red<|done|><|end|>"), (2, "green<|done|><|end|>")]
    assert theirs.convert_ids_to_tokens(ours.findings.stop_ids) == ["<|end|>"]


def test_where_only_the_next_turn_ends_a_reply_its_first_token_counts():
    theirs, ours = under(GLM, "<|user|>", "<|assistant|>", "<|tool|>")
    found = replies(theirs, *encode(ours, [*turns("a", "red"), *WITH_TOOLS]))
    assert [text[text.rindex("<|") :] for _, text in found] == ["<|user|>", "<|tool|>", "<|user|>"]
    assert found[0] == (1, "\nred<|user|>")
    assert theirs.convert_ids_to_tokens(ours.findings.stop_ids) == ["<|user|>", "<|tool|>"]


def test_a_reply_may_begin_with_another_token_than_the_one_that_the_prompt_adds():
    theirs, ours = under(OPEN_THOUGHT, plain=["<think>", "</think>"])
    messages = turns("a", "<think>near</think>red", "b", "green", "c", "<think>so</think>mill")
    assert replies(theirs, *encode(ours, messages)) == [
        (1, "</think>red<|im_end|>"),
        (1, "</think>green<|im_end|>"),
        (2, "so</think>mill<|im_end|>"),
    ]


def test_a_reply_of_weight_0_does_not_count():
    messages = turns("a", "red", "b", "green", "c", "mill")
    messages[1]["weight"] = messages[5]["weight"] = 0
    assert replies(tokenizers("chatml")[0], *encode(encoder("chatml"), messages)) == [(2, "green<|im_end|>")]


@pytest.mark.parametrize("arguments", [{"of": "otter"}, {}])
def test_arguments_in_a_string_of_json_are_not_quoted_twice(arguments):
    quoted, plain = (
        CALL | {"function": {"name": "count", "arguments": each}} for each in (json.dumps(arguments), arguments)
    )
    as_openai, parsed = (
        [*turns("a"), {"role": "assistant", "content": content, "tool_calls": [call]}]
        for content, call in ((None, quoted), ("", plain))
    )
    tools = [{"name": "count"}]
    expected = tokenizers("chatml")[0].apply_chat_template(parsed, tools, return_dict=False)
    assert encode(encoder("chatml"), as_openai, tools=tools)[0] == expected


LOOP = "{% for m in messages %}{{ m.role }}: {{ m.content }}"
OTHER_HEADER = LOOP + "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}bot: {% endif %}"
ENDS_ONCE = LOOP + "\n{% endfor %}{{ 'assistant: ' if add_generation_prompt else eos_token }}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (OTHER_HEADER, "line 7, has a reply, message 2, .* generation prompt does not come before it"),
        (ENDS_ONCE, "line 7, has a reply, message 2, .* no token ends"),
        (LOOP + "<|eot|>{% endfor %}", "ends a reply with '<.eot.>', which has none of the tokenizer's special"),
        ("{{ eos_token }}", "leaves out the messages"),
        ("\n{% for m in %}", "refused by the chat template .* its line 2"),
        (
            "{{ raise_exception('No system') if messages[0].role == 'system' }}" + unmarked(CHATML),
            "line 7, .*No system",
        ),
    ],
)
def test_a_template_that_hides_the_replies_is_refused(template, message):
    messages = turns("a", "red", "b", "green", system="mill" if "system" in message else None)
    with pytest.raises(UserError, match=message):
        encode(with_template(template), messages)


@pytest.mark.parametrize(
    ("template", "train_on", "masks"), [(OTHER_HEADER, "all", {"all"}), (ENDS_ONCE, "last", {"all", "last"})]
)
def test_only_the_replies_that_count_must_be_found(template, train_on, masks):
    encode(lenient := with_template(template, train_on), turns("a", "red", "b", "green"))
    assert lenient.findings.masks == masks


def test_nothing_that_a_template_ignores_goes_unmentioned():
    deaf = with_template("{% for m in messages if m.role != 'system' %}{{ m.content + eos_token }}{% endfor %}")
    encode(deaf, turns("a", "b", system="c"), tools=[{"name": "count"}])
    assert deaf.findings.left_out == dict.fromkeys(["system messages", 'the list of "tools"'], "chats.jsonl, line 7,")
    with pytest.raises(UserError, match="line 7, calls count in message 2, and the chat template leaves that out"):
        encode(deaf, WITH_TOOLS)


FIRST_SYSTEM = unmarked(CHATML).replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
NO_THOUGHTS = unmarked(CHATML).replace("m.content", "m.content.split('</think>')[-1]")
CALL_ALONE = unmarked(CHATML).replace("m.content", "'' if m.tool_calls else m.content")
REASONED = [*turns("a"), {"role": "assistant", "content": "red", "reasoning_content": "near"}]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (unmarked(CHATML), CONVERSATIONS["thoughts"], []),
        (unmarked(QWEN_3), CONVERSATIONS["thoughts"], ["the <think> part of earlier replies"]),
        (unmarked(QWEN_3), turns("a", "<think>\n\n</think>\n\nred", "b", "green"), []),
        (unmarked(QWEN_3), WITH_TOOLS, []),
        (NO_THOUGHTS, WITH_TOOLS, ["the <think> part of the last reply"]),
        (unmarked(CHATML), REASONED, ['the "reasoning_content" of the last reply']),
        (unmarked(CHATML).replace("m.content", "m.reasoning_content ~ m.content"), REASONED, []),
        (
            CALL_ALONE,
            [*turns("a"), WITH_TOOLS[1] | {"content": "b"}],
            ["the text beside a tool call in the last reply"],
        ),
        (FIRST_SYSTEM, turns("a", "b", system="c") + turns("d", "e", system="f"), ["system messages after the start"]),
    ],
)
def test_so_it_is_with_thoughts_and_other_parts(template, messages, expected):
    encode(ours := with_template(template), messages)
    assert list(ours.findings.left_out) == expected


def test_a_template_gets_the_date_and_the_variables_that_it_is_given():
    dated = with_template("{{ strftime_now('%d %b %Y') }} {{ mood }}" + unmarked(CHATML), day=date(2001, 2, 3))
    ids, _ = encode(dated, turns("a", "b"), chat_template_kwargs={"mood": "calm"})
    assert tokenizers("chatml")[0].decode(ids).startswith("03 Feb 2001 calm<|im_start|>")


def test_a_bare_tokenizer_takes_no_template():
    with pytest.raises(UserError, match="needs a Hugging Face tokenizer"):
        with_templates(replace(tokenizers("chatml")[1], companions=()), {TEMPLATE_FILE: b"x"})
