"""Finds each reply in a rendered conversation, from just after the generation prompt through its end-of-turn token.

All that is known of a template comes from rendering it. No reply is searched for by its text, which a template may
change and a prompt may repeat.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mpipe.data.chat.records import Conversation, Message, RecordError
from mpipe.data.chat.template import MARK, ChatTemplate
from mpipe.errors import UserError

_END_OF_TEXT, _SPECIAL, _ORDINARY = range(3)
_REMEDY = "Give another with chat_template=FILE, or set train_on=all"


class Span(NamedTuple):
    """These are positions in the rendered text."""

    start: int
    stop: int


class _Habits(NamedTuple):
    """Describes how a template renders a plain reply."""

    ending: str
    """This token ends a conversation's last reply."""
    trailer: str
    """This text follows it."""
    earlier_ending: str | None
    """This token ends the other replies."""
    lead_in: str
    """The generation prompt ends with this, such as `<think>`, but earlier replies do not begin with it."""
    is_open: bool
    """Nothing follows a last reply. As in GLM's templates, the token that begins the next turn ends it."""


class _Token(NamedTuple):
    text: str
    stop: int
    rank: int
    """Of several tokens after a reply, one of the lowest rank ends the turn."""


class ReplyFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._added = template, template.backend.get_added_tokens_decoder()
        self._habits: dict[str, _Habits | str] = {}
        """By a record's variables, these are the habits, or why they are unknown."""
        self.endings: dict[str, None] = {}
        """These tokens have ended a conversation's last reply, so generation must stop at them."""

    def habits(self, conversation: Conversation) -> _Habits:
        if (key := json.dumps(conversation.options, sort_keys=True)) not in self._habits:
            try:
                self._habits[key] = observed = self._observe(replace(conversation, tools=None))
                self.endings[observed.ending] = None
            except RecordError as error:
                self._habits[key] = f"A plain conversation {error}. Give another with chat_template=FILE."
            except UserError as error:
                self._habits[key] = str(error)
        if isinstance(habits := self._habits[key], str):
            raise UserError(habits)
        return habits

    def closed(self, conversation: Conversation, messages: list[Message]) -> str:
        """Renders some messages. Where the template leaves a last reply open, this adds the token that ends it."""
        text, habits = self._template.render(conversation, messages), self.habits(conversation)
        if not habits.is_open or messages[-1]["role"] != "assistant":
            return text
        if "tool_calls" in messages[-1]:
            answered = self._template.render(conversation, [*messages, {"role": "tool", "content": MARK}])
            if answered.startswith(text) and (tokens := self._tokens(answered[len(text) :])):
                return answered[: len(text) + tokens[0].stop]
        return text + habits.ending

    def find(self, conversation: Conversation, text: str, place: int) -> Span:
        """Returns where the message at a place lies in `text`, which is the whole conversation."""
        habits, messages = self.habits(conversation), conversation.messages
        if place == 0:
            raise RecordError("begins with a reply, which has no prompt. Put a user or system message first")
        prompt = self._template.render(conversation, messages[:place], prompts=True)
        start = self._start(conversation, messages, text, place, prompt)
        # As the last message, a reply is followed by nothing but the trailer, whatever it holds.
        so_far = messages[: place + 1]
        alone = text if so_far == messages else self.closed(conversation, so_far)
        reply = alone[self._start(conversation, so_far, alone, place, prompt) :]
        reply, ending = self._through_ending(reply, habits, place)
        if lost := [call for call in messages[place].get("tool_calls", ()) if call["function"]["name"] not in reply]:
            raise RecordError(
                f"calls {lost[0]['function']['name']} in message {place + 1}, and the chat template leaves that out. "
                "Give one that renders tool calls with chat_template=FILE, or write the call into the content"
            )
        self.endings[ending] = None
        if text.startswith(reply, start):
            return Span(start, start + len(reply))
        if habits.earlier_ending is None:
            raise _unknown(place, "no token ends a reply before the last")
        # The template rewrites the reply once others follow. It ends at the last such token before the next message.
        endings = (ending, habits.ending, habits.earlier_ending)
        own = text[start : self._content_start(conversation, text, place + 1)]
        stops = sorted({start + found + len(each) for each in endings if (found := own.rfind(each)) >= 0})
        firsts = [start + found + len(each) for each in endings if (found := own.find(each)) >= 0]
        if not stops:
            raise _unknown(place, "no token ends it")
        # With only one in the reply, any later one belongs to a turn that the template has put in.
        is_single = sum(map(reply.count, set(endings))) == 1
        return Span(start, min(firsts) if is_single else stops[-1])

    def _start(self, conversation: Conversation, messages: list[Message], text: str, place: int, prompt: str) -> int:
        """Returns where the generation prompt of a reply ends in `text`, which is what the messages render as."""
        if text.startswith(prompt):
            return len(prompt)
        # Something before the reply has been rewritten, so count back from the end to the message before it.
        marked = _marked(messages, place - 1)
        between = self._template.render(conversation, marked[:place], prompts=True).rpartition(MARK)[2]
        _, found, rest = self.closed(conversation, marked).rpartition(MARK)
        if found and text.endswith(rest):
            header = between.removesuffix(self.habits(conversation).lead_in)
            for each in (between, between.rstrip(), header, self._without_lead_in(between)):
                if rest.startswith(each):
                    return len(text) - len(rest) + len(each)
        raise _unknown(place, "the generation prompt does not come before it")

    def _without_lead_in(self, prompt: str) -> str:
        """Takes off a last token that is not special. GLM's prompt ends with `<think>`, and a reply may lack that."""
        tokens, own = self._tokens(prompt)[-2:], prompt.rstrip()
        has_lead_in = len(tokens) == 2 and tokens[1].rank == _ORDINARY and tokens[1].stop == len(own)
        return own.removesuffix(tokens[1].text) if has_lead_in else prompt

    def _content_start(self, conversation: Conversation, text: str, place: int) -> int:
        """Returns where the text first depends on the content of a message."""
        messages = conversation.messages
        if place == len(messages):
            return len(text)
        changed = messages[place] | {"content": MARK + messages[place]["content"]}
        other = self._template.render(conversation, [*messages[:place], changed, *messages[place + 1 :]])
        return _shared(text, other) if MARK in other else 0

    def _through_ending(self, reply: str, habits: _Habits, place: int) -> tuple[str, str]:
        """Returns a last reply without the trailer, and its last token. That of a tool call may be another."""
        for own in (reply.removesuffix(habits.trailer), reply.rstrip()):
            if own.endswith(habits.ending):
                return own, habits.ending
            if (tokens := self._tokens(own)) and tokens[-1].stop == len(own):
                return own, tokens[-1].text
        raise _unknown(place, "no token ends it")

    def _observe(self, conversation: Conversation) -> _Habits:
        texts = [f"{MARK}{number}" for number in range(4)]
        turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, texts)]
        prompt, short = (self._template.render(conversation, turns[:count], count == 1) for count in (1, 2))
        long = short
        try:
            long = self._template.render(conversation, turns)
        except RecordError:
            texts = texts[:2]  # Some take one exchange only.
        if texts[0] not in prompt or texts[1] not in short:
            raise UserError("The chat template leaves out the messages. Give another with chat_template=FILE.")
        closing, after = short.rpartition(texts[1])[2], long.rpartition(texts[1])[2].partition(MARK)[0]
        last, earlier = self._tokens(closing), self._tokens(after)
        is_open = not closing and any(each.rank < _ORDINARY and after.startswith(each.text) for each in earlier[:1])
        if is_open:
            last, closing = earlier[:1], earlier[0].text
        if not last:
            raise UserError(
                f"The chat template ends a reply with {closing[:40]!r}, which has none of the tokenizer's special "
                "tokens, so the model could not learn to stop. Give one that has {{ eos_token }} after each reply, "
                "with chat_template=FILE."
            )
        shared = _shared([each.text for each in last], [each.text for each in earlier])
        # Of several, the last ends the turn, unless there is text among them, which would be the next turn's header.
        candidates = last[: shared or 1]
        has_text = "".join(closing[: candidates[-1].stop].split()) != "".join(each.text for each in candidates)
        ending = min(candidates if has_text else candidates[::-1], key=lambda token: token.rank)
        earlier_ending = ending.text if shared else earlier[0].text if earlier else None
        between, before = prompt.rpartition(texts[0])[2], long.rpartition(texts[0])[2].partition(texts[1])[0]
        lead_in = between[len(before.rstrip()) :].lstrip() if between.startswith(before.rstrip()) else ""
        return _Habits(ending.text, closing[ending.stop :], earlier_ending, lead_in, is_open)

    def _tokens(self, text: str) -> list[_Token]:
        """Returns the tokens in a text that were added to the vocabulary, and so can mark a turn."""
        encoding, found = self._template.backend.encode(text, add_special_tokens=False), []
        for index, (start, stop) in zip(encoding.ids, encoding.offsets):
            token = self._added.get(index)
            if token is not None and token.content.strip() and token.content in text[start:stop]:
                rank = _END_OF_TEXT if index == self._template.end_id else _SPECIAL if token.special else _ORDINARY
                found.append(_Token(token.content, text.index(token.content, start) + len(token.content), rank))
        return found


def _shared(one: Sequence[str], other: Sequence[str]) -> int:
    """Returns the length of what both begin with."""
    return next((at for at, pair in enumerate(zip(one, other)) if pair[0] != pair[1]), min(len(one), len(other)))


def _marked(messages: list[Message], place: int) -> list[Message]:
    return [*messages[:place], messages[place] | {"content": MARK}, *messages[place + 1 :]]


def _unknown(place: int, reason: str) -> RecordError:
    return RecordError(
        f"has a reply, message {place + 1}, that cannot be found in the chat template's text: {reason}. {_REMEDY}"
    )
