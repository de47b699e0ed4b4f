"""One token as a label, even if it holds only a part of a character."""

import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
_STRAY = re.compile("[\udc80-\udcff]")


def token_label(tokenizer: Any, token: int) -> str:
    """The token's text. Bytes that are no whole character are written in hexadecimal, as ⟨E4⟩."""
    if (name := tokenizer.convert_ids_to_tokens(token)) is None:
        return f"⟨unused {token}⟩"
    if byte := re.fullmatch("<0x([89A-F].)>", name):
        return f"⟨{byte[1]}⟩"
    text = str(tokenizer.decode([token], clean_up_tokenization_spaces=False))
    if "\ufffd" in text and set(name) <= _BYTES.keys():
        text = bytes(map(_BYTES.__getitem__, name)).decode(errors="surrogateescape")
        return _STRAY.sub(lambda match: f"⟨{ord(match[0]) - 0xDC00:02X}⟩", text)
    # SentencePiece drops the space of a token that comes first.
    return f" {text}" if name.startswith("▁") and not text.startswith(" ") else text
