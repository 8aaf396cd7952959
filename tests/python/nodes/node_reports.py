"""The nodes' reports as the tests examine them, here and in tests/comfyui."""


class ShownReport(str):
    """A report's text, with the cards that the page draws."""

    def __new__(cls, text, cards):
        report = super().__new__(cls, text)
        report.cards = cards
        report.outcomes = [card["code"] for card in cards]
        messages = [message for card in cards for message in card["messages"]]
        report.warnings = [message["code"] for message in messages if message["is_warning"]]
        report.notes = [message["code"] for message in messages if not message["is_warning"]]
        report.facts = {fact["label"]: fact for fact in cards[0]["facts"]}
        return report


def shown(ui):
    """The report in a node's output for the page."""
    (text,) = ui.get("text") or ui["loadquant"]
    return ShownReport(text, ui["loadquant_cards"])
