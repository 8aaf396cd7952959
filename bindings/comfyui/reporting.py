"""The reports that the nodes show: one card for each model or action, as data for the page and as plain text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypedDict

MAX_EXAMPLES = 12

Tone = Literal["good", "neutral", "bad"]


class Fact(TypedDict):
    """One row of a card, such as the size or the speed."""

    label: str
    value: str
    tone: Tone
    hint: str  # Small print under the value.


class Message(TypedDict):
    """A warning or a note. Programs should test `code`, because the text may change."""

    code: str
    text: str
    is_warning: bool


@dataclass
class Card:
    """What happened to one model, LoRA or file. A card without a title only collects messages for another card."""

    title: str = ""
    file: str = ""
    code: str = ""  # The outcome, such as "quantized" or "within-budget".
    headline: str = ""
    explanation: str = ""
    facts: list[Fact] = field(default_factory=list)
    bar: float | None = None  # How full to draw the bar under the first fact, from 0 to 1.
    messages: list[Message] = field(default_factory=list)
    # The page folds these two away.
    details: list[str] = field(default_factory=list)
    layers: str = ""
    is_minor: bool = False  # True for models such as CLIP-L, which no setting would change. They are listed last.

    @property
    def warnings(self) -> list[Message]:
        return [message for message in self.messages if message["is_warning"]]

    def add_fact(self, label: str, value: str, tone: Tone = "neutral", hint: str = "") -> None:
        self.facts.append(Fact(label=label, value=value, tone=tone, hint=hint))

    def note(self, code: str, text: str) -> None:
        self.messages.append(Message(code=code, text=text, is_warning=False))

    def warn(self, code: str, text: str, examples: Sequence[str] = ()) -> None:
        self.messages.append(Message(code=code, text=text, is_warning=True))
        self.details += examples[:MAX_EXAMPLES]
        if len(examples) > MAX_EXAMPLES:
            self.details.append(f"... and {len(examples) - MAX_EXAMPLES} more")

    def extend(self, other: Card) -> None:
        """Adds the other card's messages and details."""
        self.messages += other.messages
        self.details += other.details

    def heading(self) -> str:
        return f"{self.title} ({self.file})" if self.file else self.title

    def lines(self, brief: bool = False) -> list[str]:
        """The text without the details. `brief` also leaves out the hints and notes."""
        lines = [f"{self.heading()}: {self.headline}. {self.explanation}".rstrip()]
        lines += [f"{it['label']}: {it['value']}. {'' if brief else it['hint']}".rstrip() for it in self.facts]
        lines += [f"Warning: {message['text']}" for message in self.warnings]
        return lines + [f"Note: {it['text']}" for it in self.messages if not it["is_warning"] and not brief]


@dataclass
class Report:
    """Everything that one node has to say."""

    cards: list[Card]
    # The page shows this when ComfyUI skips the node in a later run, because its inputs are unchanged.
    note_if_skipped: str = ""

    @classmethod
    def of(cls, cards: Iterable[Card]) -> Report:
        return cls(sorted(cards, key=lambda card: card.is_minor))

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(card) for card in self.cards]

    def toast(self) -> dict[str, Any]:
        cards = [card for card in self.cards if card.warnings or not card.is_minor] or self.cards
        lines = [line for card in cards for line in card.lines(brief=True)]
        return {"lines": lines, "severity": "warn" if any(card.warnings for card in cards) else "info"}

    def summary(self) -> str:
        return "\n".join(line for card in self.cards for line in card.lines())

    def __str__(self) -> str:
        """Every card's summary comes first, so that no warning is hidden behind a long list of layers."""
        detailed = (card for card in self.cards if card.details or card.layers)
        sections = ("\n".join([f"{card.heading()}:", *card.details, card.layers]).rstrip() for card in detailed)
        return "\n\n".join([self.summary(), *sections])
