"""Writes the grammar of a whole output, in llguidance's Lark: the thought, and then an answer or calls."""

import re

from ..parsing.markup import FIELD, NAME_CHARACTERS, TAG, fill
from ..reasoning_parsers.base import PLAIN_LAYOUTS, ReasoningFormat, Start
from ..structured_output import lark
from ..structured_output.rules import LAZY, Rules
from ..tokenization.tokenizer import Vocabulary
from ..tool_parsers.base import ToolChoice, ToolFormat
from .output_plan import OutputPlan

# When it looks ahead for forced text, llguidance panics where only a tag can follow an intersection of regexes.
_OPTIONS = '%llguidance {"no_forcing": true}'
_TERMINALS = (r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/")
_FIELDS = {"id": "/[0-9A-Za-z]{1,32}/", "space": '" "?'}
_LIKE_A_BARE_CALL = rf'\{{\s*"(name|type|parameters|arguments)"|\[\s*[{NAME_CHARACTERS}]+\(|<\|python_'
_BETWEEN_TAGS = re.compile("(?<=>)(?=<)")
_JSON_LEXEME = re.compile(r'"[^"]*"|\w+|.')


def output_frame(plan: OutputPlan | None, vocabulary: Vocabulary) -> str:
    """In it, the rule `answer` stands for the request's format. "" if there is nothing to put around that."""
    if plan is None or not plan.constrained:
        return ""
    if not plan.choice and plan.start is Start.IN_ANSWER and plan.reasoning and plan.reasoning.is_plain:
        return ""
    return _Writer(plan, vocabulary).grammar()


class _Writer:
    """Each method gives a term, and defines the rules that it needs."""

    def __init__(self, plan: OutputPlan, vocabulary: Vocabulary) -> None:
        self._plan, self._vocabulary = plan, vocabulary
        self._rules = Rules()
        self._space = "SPACE?" if plan.constraint in (None, "json_schema") else ""

    def grammar(self) -> str:
        plan = self._plan
        thought = (
            self._thought(plan.reasoning) if plan.reasoning and plan.start is not Start.IN_ANSWER else ""
        )
        layouts = plan.reasoning.layouts if plan.reasoning else PLAIN_LAYOUTS
        if plan.start is Start.IN_ANSWER:  # the prompt has what comes before the text
            layouts = tuple(each[each.index("$text") :] for each in layouts if "$text" in each)
        choices = " | ".join(filter(None, map(self._layout, layouts)))
        return "\n".join([_OPTIONS, f"start: {thought} ({choices})", *_TERMINALS, *self._rules.lines()])

    def _thought(self, form: ReasoningFormat) -> str:
        rest = f"{self._until(form.close)} {self._literal(form.resume)}"
        if self._plan.start is Start.IN_THOUGHT:
            return rest
        return f"({self._space * form.is_plain} {self._literal(form.open)} {rest})?"

    def _layout(self, layout: str) -> str:
        """Empty if the request rules it out."""
        plan, form, choice = self._plan, self._plan.calls, self._plan.choice
        body, has_calls, ending = layout.partition("$calls")
        before, has_text, after = body.partition("$text")
        required = bool(choice and choice.required)
        if not choice if has_calls else required:
            return ""
        space = "" if before or not has_text else self._space
        if plan.constraint or required:
            text = f"{space} {'' if has_calls else 'answer'} {self._literal(after)}"
        elif after:
            text = self._until(_trigger(after)) + " " + self._literal(after.removeprefix(_trigger(after)))
        elif form and choice and has_text and not before:
            return self._text_with_calls(form, choice) if has_calls else ""
        else:
            text = "TEXT" if has_text else ""
        calls = self._calls(form, choice) if has_calls and form and choice else ""
        return f"{self._literal(before)} {text} {calls} {self._literal(ending)}"

    def _text_with_calls(self, form: ToolFormat, choice: ToolChoice) -> str:
        """Free text, in which a call binds once it has begun."""
        if form.bare:
            text = self._rules.define("PLAIN", rf"TEXT & ~/\s*({_LIKE_A_BARE_CALL})(?s:.*)/")
            return f"{text} | {self._calls(form, choice)}"
        openings = [form.section[0]] if form.section[0] else form.heads
        triggers = dict.fromkeys(_trigger(opening) for opening in openings)
        calls = " | ".join(
            f"{self._until(each)} {self._calls(form, choice, after=each)}" for each in triggers
        )
        return f"({calls})* TEXT" if choice.parallel else f"TEXT | {calls}"

    def _calls(self, form: ToolFormat, choice: ToolChoice, after: str = "") -> str:
        """`after` is a start of them that has been written."""
        opening, closing = form.section
        if form.bare:  # one lexeme has the bracket and the name, or free text would take the bracket
            calls = self._call(form, choice, "", opening)
        else:
            calls = f"{self._literal(opening.removeprefix(after))} {self._call(form, choice, '' if opening else after)}"
        if choice.parallel and not form.single and (opening or not after):
            separator = self._literal(form.separator) + "?" * form.separator.isspace()
            calls += f" ({separator} {self._call(form, choice)})*"
        if not closing and form.separator.isspace() and not after:  # some models end a call with it
            calls += f" {self._literal(form.separator)}?"
        first, last = (each and f"({self._literal(each)})?" for each in form.markers)
        return f"{first} {calls} {self._literal(closing)} {last}"

    def _call(self, form: ToolFormat, choice: ToolChoice, after: str = "", opening: str = "") -> str:
        choices, notation = [], form.arguments.for_grammar(self._vocabulary)
        for tool in choice.tools.values():
            arguments = self._rules.define("arguments", tool.rule(notation))
            for head in (
                opening + fill(head, name=tool.name) for head in form.heads if head.startswith(after)
            ):
                if form.bare and self._plan.constraint:
                    # The lexer never goes back, so the head has the lexemes of a JSON answer that starts alike.
                    terms = " ".join(
                        lark.quote(each) + "?" * each.isspace() for each in _JSON_LEXEME.findall(head)
                    )
                else:
                    terms = self._literal(head.removeprefix(after))
                choices.append(f"{terms} {arguments}")
        return self._rules.define("call", f"({' | '.join(choices)}) {self._literal(form.tail)}")

    def _until(self, marker: str) -> str:
        """Free text and then the marker. The parser also takes a tag that is spelled out in ordinary tokens."""
        spelled = self._rules.define("spelled", f"TEXT {lark.quote(marker)}", LAZY)
        text, tags = lark.before_tags(marker, self._vocabulary)
        return f"({spelled} | {self._rules.define('BEFORE', f'TEXT {text}')} {tags})" if tags else spelled

    def _literal(self, markup: str) -> str:
        parts = FIELD.split(markup)
        parts[::2] = [
            " ".join(lark.literal(each, self._vocabulary) for each in _BETWEEN_TAGS.split(text))
            for text in parts[::2]
        ]
        parts[1::2] = [_FIELDS[name] for name in parts[1::2]]
        return " ".join(parts)


def _trigger(opening: str) -> str:
    """Its first tag, or all that it has before a field."""
    fixed = opening.partition("$")[0]
    return tag[0] if (tag := TAG.match(fixed)) else fixed
