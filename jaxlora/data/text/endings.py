"""What a chat template writes at the end of an answer, which is where generation has to stop."""

from typing import NamedTuple

from jaxlora.data.text.tokenizer import Tokenizer
from jaxlora.errors import InputError

_QUESTION, _ANSWER = "97531", "86420"


class Ending(NamedTuple):
    token: int | None  # The token that ends a turn. Without one, `text` does.
    text: str
    own_tokens: frozenset[int] = frozenset()  # All that the template writes around an exchange.
    is_templated: bool = True


def turn_ending(tokenizer: Tokenizer) -> Ending:
    """Found by rendering a made-up conversation."""
    exchange = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    try:
        _, between, last = tokenizer.template().render(exchange * 2).split(_ANSWER)
    except (InputError, ValueError):  # A template that takes only the user's own kind of conversation.
        return Ending(None, "")
    between = between.partition(_QUESTION)[0]
    own = frozenset(tokenizer.encode(tokenizer.template().render(exchange * 2), add_special_tokens=False))
    ids = tokenizer.encode(last, add_special_tokens=False)
    # The token that ends reasoning may end every other message too, and the answer is still to come after it.
    ids = [each for each in ids if each != tokenizer.token_id(tokenizer.template().markup.end)] or ids
    if (
        token := [each for each in ids if each in tokenizer.special_ids or each in tokenizer.stop_ids][:1]
        or [each for each in ids if each in tokenizer.whole_ids and tokenizer.decode([each]).strip()][-1:]
    ):
        return Ending(token[0], tokenizer.decode(token, skip_special_tokens=False), own)
    # With nothing but space after an answer, the model goes on to write the next turn's header.
    text = last.strip() or between.rstrip()
    return Ending(None, text if text.strip() else "", own)
