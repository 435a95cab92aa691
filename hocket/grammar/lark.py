"""Writes what a request demands of its reply as one grammar, in llguidance's Lark syntax."""

from hocket.chat.formats import ThoughtFormat
from hocket.chat.replies import ReplyForm
from hocket.grammar.calls import CallRules
from hocket.grammar.demand import Demand, check_length
from hocket.grammar.rules import Rules, TokenOf

# Forced text would be tokenised, and where that gives an added token, the match would fail.
_OPTIONS = '%llguidance {"no_forcing": true}'


def write_grammar(demand: Demand, form: ReplyForm, token_of: TokenOf) -> str:
    """`token_of` finds the markers that have a token of their own."""
    rules = Rules(token_of)
    header = "" if form.is_answering else _answer_header(form.thoughts, rules)
    ways = []
    if demand.answer is not None:
        ways.append(f"{header} {rules.add('answer', demand.answer)}")
    if form.calls:
        calls = CallRules(rules, form, demand.options)
        ways += [calls.forced()] if demand.binds_all else calls.among_text(header, form.thoughts)
    space = '" " ' if demand.after_space else ""
    start = f"start: {space}{_thought(demand, form, rules)} ({' | '.join(ways)})"
    return check_length(demand.blame, "\n".join([_OPTIONS, start, *rules.lines]))


def _answer_header(thoughts: ThoughtFormat, rules: Rules) -> str:
    if thoughts.has_channels:
        return rules.text(thoughts.answer_opener)
    return (
        f"({rules.text(thoughts.answer_opener)})?" if rules.is_token(thoughts.answer_opener) else ""
    )


def _thought(demand: Demand, form: ReplyForm, rules: Rules) -> str:
    """Where the reply has free text, a thought that no token marks is a part of that."""
    thoughts = form.thoughts
    is_apart = demand.binds_all or thoughts.has_channels or rules.has_token(thoughts.opener)
    if not (form.is_thinking or (form.may_think and is_apart)):
        return ""
    thought = rules.text_up_to(thoughts.closer)
    if demand.binds_all:
        thought += " " + rules.text(thoughts.gap)
    if form.is_thinking:
        return thought
    return f'("\\n"? {rules.text(thoughts.opener)} {thought})?'  # GLM begins with a line break.
