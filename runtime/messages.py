"""Everything that travels between the engine, the scheduler and the shards while they serve."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hocket.models.caches import whole_pages

FinishReason = Literal["stop", "length"]
Word = tuple[int, ...]  # its tokens

REJECTED = -1  # in place of a token that was sampled after a wrong draft

NOT_FINITE = (
    "the model's logits or hidden states for this request are NaN or infinite; "
    "its weights may be damaged, or its activations too large for this dtype"
)


class Logprob(Struct, gc=False):
    """A token's log-probability, and that of the likeliest tokens in its place, best first."""

    token_id: int
    logprob: float
    top: dict[int, float]
    rank: int | None = None  # of a prompt's token: 1 for the likeliest


class Timestamps(Struct, array_like=True, frozen=True):
    """Whisper's vocabulary has text, then special tokens, then times."""

    end_of_text: int  # the first special token
    first: int  # the token of time zero
    latest_start: int  # of a reply's first time, counted from that token


class Sampling(Struct, array_like=True, frozen=True):
    """How a sequence's tokens are chosen. The defaults are plain greedy decoding."""

    key: tuple[int, int] = (0, 0)  # two 32-bit words, from the seed and the choice's index
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    suppressed_first: frozenset[int] = frozenset()  # never the reply's first token
    # By place in the reply: the tokens of which it has one. The other edits begin after those at
    # the start.
    forced: dict[int, list[int]] = {}
    no_repeat_ngram_size: int = 0
    timestamps: Timestamps | None = None
    allowed: bytes = b""  # a bit for each token, lowest first, set if it may come; empty for all
    # Words of several tokens, whose last never follows the others.
    bad_words: list[Word] = []  # the request's, within the reply
    bad_words_ids: list[Word] = []  # the checkpoint's, which may begin in the prompt

    def allows(self, token: int) -> bool:
        return not self.allowed or bool(self.allowed[token // 8] >> token % 8 & 1)


class Layout(Struct, array_like=True, frozen=True):
    """How a prompt differs from plain text."""

    both_ways: list[tuple[int, int]] = []  # spans of positions that all see each other
    grids: list[tuple[int, int, int]] = []  # start, height and width of images with three-row rope
    source_len: int = 0  # so many positions are an encoder's input; see `ModelInfo.source`
    second_text: int = 0  # where the second of a pair begins

    @property
    def decoder_start(self) -> int:
        """The first position after the source's pages."""
        return whole_pages(self.source_len)


class EncoderInput(Struct, array_like=True, frozen=True):
    """What an encoder takes at once: a source, a tile, or all the patches of an image."""

    start: int  # the first of the prompt's positions that it fills
    rows: int
    digest: bytes  # of all that decides those rows
    data: bytes = b""  # audio in fp32, or pixels in uint8; a text is in the prompt itself
    shape: tuple[int, ...] = ()  # of the pixels, in which the three channels follow each other
    levels: tuple[tuple[float, float], ...] = ()  # each channel is multiplied, and then shifted
    grid: tuple[int, int] = (0, 0)  # of the rows of patches
    work: int = 0  # an image's patches, which count in a step's budget as tokens do


# Engine to scheduler


class Request(Struct, array_like=True, tag=True):
    """One sequence to generate: a choice of a user's request."""

    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    pooled: tuple[int, int] | None = None  # the span of positions whose hidden states are wanted
    generated: list[int] = []  # on another replica
    incoming: bool = False  # its KV will be moved here
    grammar: str | None = None  # in llguidance's Lark syntax
    embeds: bytes = b""  # fp32 rows in place of `prompt`, which then has a negative hash of each
    attention_rank: int = 0  # the one that takes it
    layout: Layout | None = None
    encoder_inputs: list[EncoderInput] = []  # in the prompt's order
    priority: int = 0  # lower goes first
    group: int | None = None  # the same for all sequences of one user's request, which share a turn
    adapter: int = 0  # the number under which the shards have it; 0 for none


class Abort(Struct, array_like=True, tag=True):
    id: int


class CountersQuery(Struct, array_like=True, tag=True):
    pass


class Ping(Struct, array_like=True, tag=True):
    """Passed on to the shards, and answered when all have sent it back."""


class Move(Struct, array_like=True, tag=True):
    """To both ends of a link: move a request's state, and its pages from `first_page` on."""

    id: int
    link: int
    first_page: int
    peer: int = 0  # the attention rank at the other end


class CancelMove(Struct, array_like=True, tag=True):
    """A request's KV will not come after all."""

    id: int


class UnloadAdapter(Struct, array_like=True, tag=True):
    """No request has this adapter any more. Passed on to the shards, behind the steps in flight."""

    number: int


Command = Request | Abort | CountersQuery | Ping | Move | CancelMove | UnloadAdapter


# Scheduler to engine


class Prefilled(Struct, array_like=True):
    cached_tokens: int
    logprobs: list[Logprob]  # of the prompt from its second token on, if they were asked for
    # For each step with pooled hidden states, `summarise` of them in fp32; or a pair's score.
    sums: list[bytes]


class Output(Struct, array_like=True, gc=False):
    """One token of a sequence, or its end without one. The first output has `prefilled`."""

    id: int
    token: int | None
    logprob: Logprob | None
    finish_reason: FinishReason | None
    prefilled: Prefilled | None


class Refusal(Struct, tag=True):
    """The replica would not take a request, or gave it up."""

    id: int
    message: str
    invalid: bool


class Counters(Struct, kw_only=True, tag=True):
    steps: int = 0
    split_steps: int = 0
    preemptions: int = 0
    running: int = 0
    waiting: int = 0
    kv_tokens_total: int = 0
    kv_tokens_held: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    handoffs: int = 0
    migrations: int = 0
    encodings: int = 0  # sources, tiles and images that went through an encoder
    replica_restarts: int = 0

    def __add__(self, other: "Counters") -> "Counters":
        names = Counters.__struct_fields__
        return Counters(**{name: getattr(self, name) + getattr(other, name) for name in names})

    def cumulative(self) -> "Counters":
        """What still counts when the replica is gone."""
        gauges = "running", "waiting", "kv_tokens_total", "kv_tokens_held"
        return replace(self, **dict.fromkeys(gauges, 0))


class Reserved(Struct, tag=True):
    """A decode replica has pages for a request, and lacks those from `first_page` on."""

    id: int
    first_page: int


class Arrived(Struct, tag=True):
    id: int
    whole: bool


class Started(Struct, tag=True):
    """These requests have left the queue. A preempted one leaves it again."""

    ids: list[int]
    seconds_ago: float = 0.0


# An empty list is a sign of life.
Report = list[Output] | Counters | Refusal | Reserved | Arrived | Started


# Scheduler to shards, and back


class Admission(Struct, array_like=True):
    """A sequence takes a slot. From now on, steps name it by that slot alone."""

    slot: int
    tokens: list[int]
    computed: int
    prompt_len: int
    sampling: Sampling
    grammar: int | None = None  # the number under which it was compiled
    layout: Layout | None = None
    adapter: int = 0  # as in `Request`


class Drafting(Struct, array_like=True):
    """The last `count` rows of a step's run number `run` are drafts, made on the device.

    A draft model first computes `rows` rows, starting `behind` rows before that run.
    """

    run: int
    count: int
    behind: int = 0
    rows: int = 0


class Scoring(Struct, array_like=True):
    """`count` rows from `row` on give the logprobs of a prompt's tokens from `position` on.

    With `top` None they give a summary of their hidden states instead.
    """

    row: int
    count: int
    slot: int
    position: int
    top: int | None


class RankRows(Struct, array_like=True):
    """What all attention ranks run in a step. Each pads its rows to its own counts here."""

    micro_batches: list[list[int]]  # for each, every rank's rows: at least one
    decoding: bool  # so on every rank, the step fits a graph
    adapters: list[int] = []  # those that have rows on any rank, in order
    longest: int = 0  # no row of any rank sees more positions than this
    embeds: bool = False  # on some rank, rows enter as embeddings or as an encoder's output

    def totals(self) -> list[int]:
        return [sum(counts) for counts in zip(*self.micro_batches, strict=True)]

    def most(self, split: bool) -> int:
        """In one micro-batch of any rank, over layers that are `split` or are not."""
        return max(map(max, self.micro_batches)) if split else max(self.totals())


class Step(Struct, array_like=True, tag=True):
    """Compute the next `counts[i]` tokens of `slots[i]`. Shards know where each slot stands.

    In a table, an index is a page's number in its sequence, or a state's place in its ring.
    """

    number: int
    admissions: list[Admission] = []
    pages: list[tuple[int, int, int, int]] = []  # group, slot, index in its table, block
    slots: list[int] = []
    counts: list[int] = []
    sampled: list[int] = []  # the indices in `slots` that have caught up, and get a new token
    scorings: list[Scoring] = []
    longest: int = 0  # no sampled sequence has more tokens than this
    split: int = 0  # rows in the first micro-batch; 0 keeps the step whole
    drafts: list[Drafting] = []
    embeds: list[tuple[int, bytes]] = []  # a first row, and the fp32 rows that enter from there
    tokens: list[tuple[int, int, int]] = []  # slot, position, token: for stages that do not sample
    # Group, source block and target block: state to copy before the forward, and after it.
    restores: list[tuple[int, int, int]] = []
    snapshots: list[tuple[int, int, int]] = []
    ranks: RankRows | None = None  # without it, every attention rank runs a step of this shape
    sources: list[tuple[int, EncoderInput]] = []  # by slot: encoded first, and not in `counts`
    images: list[tuple[int, EncoderInput]] = []  # encoded first, and kept under these numbers
    image_rows: list[tuple[int, int, int, int]] = []  # the step's row, number, its own row, count
    evicted: list[int] = []  # numbers of images that later steps will not name


class StepResult(Struct, array_like=True, tag=True):
    number: int
    tokens: list[int]  # one for each of the step's `sampled`, and for each draft
    logprobs: dict[int, Logprob] = {}  # by index in `tokens`
    scored: list[Logprob] = []  # from the step's `scorings`, in order
    sums: list[bytes] = []
    failures: dict[int, str] = {}  # by index in `tokens`: why its grammar could not go on
    not_finite: list[int] = []  # the step's rows with a NaN or an infinity in what they gave


class Compile(Struct, array_like=True, tag=True):
    """A request's grammar, which its shard keeps until `Discard`."""

    number: int
    grammar: str


class Discard(Struct, array_like=True, tag=True):
    number: int


class Compiled(Struct, array_like=True, tag=True):
    number: int
    error: str


class Transfer(Struct, array_like=True, tag=True):
    number: int
    link: int
    pages: list[list[int]]  # the blocks of each group, but for those of a draft model alone
    peer: int = 0  # as in `Move`


class Moved(Struct, array_like=True, tag=True):
    number: int
    whole: bool


class Busy(Struct, array_like=True, tag=True):
    """The device has finished some work, if not yet a whole step."""


Order = Step | Compile | Discard | Transfer | Ping | UnloadAdapter
Answer = StepResult | Compiled | Moved | Busy | Ping
