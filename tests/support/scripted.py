"""A tiny model that says what it is told to, behind the server's routes."""

from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

from hocket.runtime.sampling.sampler import Sampler
from tests.support import checkpoints
from tests.support.checkpoints import EOS, edited
from tests.support.engines import running
from tests.support.sites import listening

THINKING_TEMPLATE = (
    "{% for t in tools or [] %}[tool {{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}[end]{% endfor %}'
    "{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@asynccontextmanager
async def scripted_site(checkpoint, folder):
    """It serves the model `tiny`, in Hermes' format and with thoughts."""
    model = edited(checkpoint, folder)
    tokenizer = checkpoints.byte_level()
    tokenizer.save(str(Path(model, "tokenizer.json")))
    settings = {"served_model_name": "tiny", "served_model_aliases": ["alias"]}
    async with (
        running(model, chat_template=THINKING_TEMPLATE, **settings) as engine,
        listening(engine) as site,
    ):
        yield SimpleNamespace(url=site.url, tokenizer=tokenizer, engine=engine)


def scripter(tokenizer, monkeypatch):
    """`write(text)` makes the model say that, as far as a grammar allows.

    It returns a function that gives the last prompt.
    """
    sample, admit, prompts = Sampler.sample, Sampler.admit, []

    def write(text):
        ids = [*tokenizer.encode(text, add_special_tokens=False).ids, EOS]

        def scripted(sampler, logits, which, slots, positions, *others):
            logits[0, ids[min(positions[0] - len(prompts[-1]), len(ids) - 1)]] = 1000
            return sample(sampler, logits, which, slots, positions, *others)

        monkeypatch.setattr(Sampler, "sample", scripted)
        monkeypatch.setattr(Sampler, "admit", lambda s, a: prompts.append(a.tokens) or admit(s, a))
        return lambda: tokenizer.decode(prompts[-1], skip_special_tokens=False)

    return write
