"""The words in which a model is asked for an answer and for a verdict, which users may replace."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lumos_mi.core.errors import InputError
from lumos_mi.core.settings import Settings, option

# The verdicts are words, so they cannot be mistaken for an option's letter. benchmarks/judge_wordings.py chose this.
JUDGE = "Question: {question}\n{reasoning}\nProposed answer: {answer}\nIs the proposed answer correct? Say {verdicts}."
_SLOT = re.compile(r"\{(\w+)\}")


def filled(template: str, **values: str) -> str:
    """Slots are filled in one pass, so a value is never searched for more. A line that is only an empty slot goes."""
    lines = [line for line in template.split("\n") if values.get(line.strip()[1:-1]) != ""]
    return _SLOT.sub(lambda slot: values[slot[1]], "\n".join(lines))


def require_slots(name: str, template: object, needed: Sequence[str], optional: Sequence[str] = ()) -> None:
    if not isinstance(template, str):
        raise InputError(f"{name} must be one text, not {str(template)[:60]}.")
    slots, allowed = _SLOT.findall(template), ", ".join(f"{{{slot}}}" for slot in (*needed, *optional))
    if unknown := [slot for slot in slots if slot not in (*needed, *optional)]:
        raise InputError(f"{name} has the slot {{{unknown[0]}}}. The slots that it may have are {allowed}.")
    if missing := [slot for slot in needed if slot not in slots]:
        raise InputError(
            f"{name} needs the slot {{{missing[0]}}}. It is the prompt's own text, and the slots that it may have are "
            f"{allowed}."
        )
    if "\n" not in template and re.search(r"\\n(?![a-z])", template):
        raise InputError(
            f"{name} holds a backslash and an n, which the model would get as they are. For a new line, type a real "
            "one; in bash, as in $'{question}\\nAnswer briefly.'."
        )


@dataclass(frozen=True, kw_only=True)
class Wording(Settings):
    answer_prompt: str | None = option(
        None, "Your own request for an answer, with {question} and, for multiple choice, {options}.", panel="Asking"
    )
    judge_prompt: str | None = option(
        None,
        "Your own request for a verdict, with {question}, {answer} and {verdicts}; and {options} or {reasoning}.",
        panel="Asking",
    )
    verdicts: str = option("Yes,No", "The judge's words for a right answer and for a wrong one.", panel="Asking")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("answer_prompt", "judge_prompt"):
            if isinstance(text := getattr(self, name), str):
                # "$(cat prompt.txt)" brings along what Windows and editors leave in a file.
                lines = re.split(r"\r\n?|\n", text.removeprefix("\ufeff").rstrip())
                object.__setattr__(self, name, "\n".join(line.rstrip() for line in lines))
        if self.answer_prompt is not None:
            require_slots("answer_prompt", self.answer_prompt, ["question"], ["options"])
        if self.judge_prompt is not None:
            require_slots(
                "judge_prompt", self.judge_prompt, ["question", "answer", "verdicts"], ["options", "reasoning"]
            )
        if len(words := self.verdict_words) != 2 or not all(words) or words[0] == words[1]:
            raise InputError(f"verdicts takes two different words, such as True,False, and not {self.verdicts!r}.")

    @property
    def verdict_words(self) -> list[str]:
        return [word.strip() for word in str(self.verdicts).split(",")]
