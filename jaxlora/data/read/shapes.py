"""Telling from a record's field names which shape it has."""

import dataclasses
from collections.abc import Iterable, Mapping

from jaxlora.data.read.values import field_name
from jaxlora.errors import InputError, suggest


def _whole(side: str) -> tuple[str, ...]:
    """Other names for one side of a pair."""
    return (f"{side}_messages", f"{side}_conversation", f"{side}_conversations", f"messages_{side}")


# Each role, with the names that may play it, the likeliest first.
_NAMES = {
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input", "inputs", "source", "src"),
    "answer": ("completion", "output", "answer", "response", "solution", "target", "tgt", "outputs", "targets"),
    "context": ("input", "inputs", "context"),
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "mask": ("completion_mask", "assistant_masks"),
    "attention_mask": ("attention_mask",),
    "prompt_ids": ("prompt_ids", "prompt_input_ids"),
    "chosen": ("chosen_ids", "chosen_input_ids", "chosen", "chosen_response", "preferred_output", *_whole("chosen")),
    "rejected": (
        "rejected_ids",
        "rejected_input_ids",
        "rejected",
        "rejected_response",
        "non_preferred_output",
        *_whole("rejected"),
    ),
    "margin": ("margin",),
    "answers": ("answers", "responses", "completions", "ranked"),
    "scores": ("scores", "ratings", "rewards"),
    "ranks": ("ranks",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "variables": ("chat_template_kwargs",),
}
KNOWN_FIELDS = frozenset(name for names in _NAMES.values() for name in names)
IMAGE_FIELDS = tuple(f"image{kind}{s}" for kind in ("", "_path", "_file", "_url") for s in ("s", ""))
ANSWER_FIELDS = _NAMES["answer"]
ROLE_FIELDS = frozenset({"role", "from", "speaker"})  # An object with one of these is a message, and not a record.
_OPTIONAL = {name for role in ("context", "system", "tools", "margin", "history", "variables") for name in _NAMES[role]}
_PARTNERS = {"prompt": "completion", "instruction": "output", "question": "answer", "input": "output"}
_PROMPTING = ("prompt", "context", "system", "history", "tools", "variables")
PROMPT_FIELDS = frozenset(name for role in (*_PROMPTING, "messages", "text", "input_ids") for name in _NAMES[role])

# The roles that each form needs and those it may have. The first form that a record satisfies is taken.
_FORMS = {
    "preference": (("chosen", "rejected"), (*_PROMPTING, "prompt_ids", "messages", "margin")),
    "tokens": (("input_ids",), ("labels", "mask", "attention_mask")),
    "messages": (("messages",), ("system", "tools", "variables")),
    "pair": (("prompt", "answer"), _PROMPTING),
    "ranked": (("answers",), (*_PROMPTING, "prompt_ids", "messages", "scores", "ranks")),
    "text": (("text",), ("context",)),
    "prompt": (("prompt",), _PROMPTING),
}
_HELP = (
    "Records need text; messages; prompt and completion; question and answer; instruction and output; input_ids; "
    "or chosen and rejected. For other names, pass a mapping such as columns={'question': 'Q', 'answer': 'A'}."
)


@dataclasses.dataclass(frozen=True)
class Shape:
    form: str
    keys: dict[str, str]  # The record's own key for each role that it fills.
    names: dict[str, str]  # The known name that each of those keys stands for.
    unused: tuple[str, ...]
    spare_answer: str | None = None  # An unused key that names an answer.

    def __str__(self) -> str:
        return " + ".join(self.names.values())


def check_columns(columns: Mapping[str, str] | None, also: Iterable[str] = ()) -> dict[str, str]:
    if not isinstance(columns, Mapping | None):
        raise InputError(f"columns must be a mapping such as {{'question': 'Q', 'answer': 'A'}}, not {columns!r}.")
    checked = {field_name(name): field_name(column) for name, column in (columns or {}).items()}
    for name, column in checked.items():
        if name not in KNOWN_FIELDS.union(also, ("image", "images")):
            turned = f" Did you mean {{{column!r}: {name!r}}}?" if column in KNOWN_FIELDS else ""
            raise InputError(
                f"columns names the field {name!r}, which no record shape has. It maps a known field to your column."
                + (turned or suggest(name, KNOWN_FIELDS))
            )
    return checked


def detect(keys: Iterable[str], columns: Mapping[str, str], *, needs_answer: bool = True) -> Shape:
    """The shape of a record that has values for `keys`."""
    keys = list(keys)
    present = _known_fields(keys, columns)
    if not present.keys() & {"target", "tgt"}:  # Without its partner, a source says where the record came from.
        present = {name: key for name, key in present.items() if name in columns or name not in ("source", "src")}
    roles: dict[str, str] = {}
    rivals: list[str] = []
    for role, aliases in _NAMES.items():
        found = [name for name in aliases if name in present and name not in roles.values()]
        found = [name for name in found if name in columns and name != "input"] or found
        if role == "prompt":
            rivals = [name for name in found[1:] if name not in _NAMES["context"]]
        if role == "answer" and len(found) > 1:
            if (partner := _PARTNERS.get(roles.get("prompt", ""))) in found:
                found = [str(partner)]
            elif "prompt" in roles and not roles.keys() & {"messages"} and "chosen" not in present:
                raise InputError(
                    f"Both {present[found[0]]!r} and {present[found[1]]!r} could be the answer. "
                    f"Choose one, as in columns={{{found[0]!r}: {present[found[0]]!r}}}."
                )
        if found:
            roles[role] = found[0]

    mapped = {role for role, name in roles.items() if name in columns}
    forms = _FORMS
    if not needs_answer and "messages" in roles and "answer" in mapped and "prompt" not in mapped:
        forms = {"pair": (("messages", "answer"), _FORMS["messages"][1])}  # To score another answer than its last.
    for form, (needed, optional) in forms.items():
        if not mapped <= {*needed, *optional}:
            continue
        if form == "preference" and len(sides := roles.keys() & set(needed)) == 1:
            (side,) = sides
            other = "rejected" if side == "chosen" else "chosen"
            raise InputError(f"The field {other!r} is missing or null, and {present[roles[side]]!r} needs it. Add it.")
        # Training on the text alone would quietly leave out what looks like the other half of an exchange.
        halves = roles.keys() & {"prompt", "answer"}
        if (form == "text" and halves and not mapped - {"context"}) or (
            form == "prompt" and (needs_answer or "text" in roles)
        ):
            continue
        if roles.keys() >= set(needed):
            names = {role: roles[role] for role in (*optional, *needed) if role in roles}
            if "messages" in names and "prompt" in names:
                del names["messages"]
            if form == "text" and "context" not in mapped:  # It is joined to a text only when that is asked for.
                names.pop("context", None)
            if "prompt" in names and rivals:
                first, second = present[names["prompt"]], present[rivals[0]]
                raise InputError(
                    f"Both {first!r} and {second!r} could be the prompt. Choose one, as in "
                    f"columns={{{rivals[0]!r}: {second!r}}}, or join them with columns={{'context': {second!r}}}."
                )
            used = {role: present[name] for role, name in names.items()}
            spare = present[roles["answer"]] if "answer" in roles.keys() - names.keys() else None
            return Shape(form, used, names, tuple(str(key) for key in keys if key not in used.values()), spare)
    raise InputError(_no_shape(keys, roles))


def _known_fields(keys: list[str], columns: Mapping[str, str]) -> dict[str, str]:
    """The record's key for each known name, after the mapping."""
    by_name: dict[str, str] = {}
    for key in keys:
        name = field_name(key)
        if name in by_name and (name in KNOWN_FIELDS or name in columns.values()):
            raise InputError(f"The fields {by_name[name]!r} and {key!r} have the same name. Keep one.")
        by_name[name] = key
    present = {name: key for name, key in by_name.items() if name in KNOWN_FIELDS and name not in columns.values()}
    for name, column in columns.items():
        if column in by_name:
            present[name] = by_name[column]
        elif name not in _OPTIONAL:
            raise InputError(
                f"The field {column!r}, which columns names, is missing or null.{suggest(column, by_name)}"
            )
    return present


def _no_shape(keys: list[str], roles: dict[str, str]) -> str:
    listed = ", ".join(repr(key)[:40] for key in keys[:12]) or "none"
    if "prompt" in roles:
        missing, names = _PARTNERS.get(roles["prompt"], "answer"), _NAMES["answer"]
    elif "answer" in roles:
        missing, names = {answer: prompt for prompt, answer in _PARTNERS.items()}.get(roles["answer"], "prompt"), ()
    else:
        hint = next(filter(None, (suggest(field_name(key), KNOWN_FIELDS) for key in keys[:12])), "")
        return f"The record's fields ({listed}) match no known shape.{hint} {_HELP}"
    unknown = [name for name in map(field_name, keys[:12]) if name not in KNOWN_FIELDS]
    hint = next(filter(None, (suggest(name, names) for name in unknown)), "")
    return f"The field {missing!r} is missing or null; the record has {listed}.{hint} {_HELP}"
