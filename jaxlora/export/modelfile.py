"""Ollama's Modelfile. Ollama cannot read Jinja, so the chat template is rebuilt in Go from what it writes."""

import contextlib
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from jaxlora.errors import InputError, logger
from jaxlora.export.vocabulary import Vocabulary
from jaxlora.storage import files

MODELFILE = "Modelfile"
_MARK = "# Written by jaxlora for {}, and rewritten with it until you edit this. Checksum: {}\n"
_SYSTEM, _QUESTION, _ANSWER = "64208", "97531", "86420"


def _marked(text: str, gguf: Path) -> str:
    return _MARK.format(gguf.name, hashlib.sha256(text.encode()).hexdigest()[:16]) + text


def _places(gguf: Path) -> tuple[Path, Path]:
    return gguf.with_name(MODELFILE), gguf.with_suffix(f".{MODELFILE}")


def _read(path: Path) -> str:
    with files.reading(path):
        return path.read_text(encoding="utf-8-sig", errors="replace")


def modelfile_of(gguf: Path) -> Path | None:
    """The Modelfile that was written for this GGUF file. The user may have edited it since."""
    start = _MARK.format(gguf.name, "").rstrip()
    return next((path for path in _places(gguf) if path.is_file() and _read(path).startswith(start)), None)


def write_modelfile(gguf: Path, sources: Sequence[str], vocabulary: Vocabulary) -> None:
    """Write Modelfile beside `gguf`, or NAME.Modelfile if that one is the user's or another model's."""
    lines = list(sources)
    if template := _template(vocabulary):
        lines.append(f'TEMPLATE """{template}"""')
    else:
        logger.warning("The chat template cannot be rebuilt for Ollama. Add a TEMPLATE to the Modelfile to use that.")
    stops = [*map(vocabulary.tokenizer.token_text, vocabulary.stop_ids), *vocabulary.stop_strings]
    lines += [f'PARAMETER stop """{stop}"""' for stop in stops if '"""' not in stop]
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's own default would change greedy answers.
    for path in _places(gguf):
        if not files.is_present(path) or (found := _read(path)) == _marked(found.partition("\n")[2], gguf):
            files.write_text(path, _marked("\n".join(lines) + "\n", gguf))
            logger.info("For Ollama, run: ollama create %s --file %s", gguf.stem, path)
            return
        logger.warning("%s is your own or another model's, so it stays as it is.", path)
    logger.warning("No Modelfile was written for %s. Remove one of those to get one.", gguf)


def _template(vocabulary: Vocabulary) -> str | None:
    if not vocabulary.is_chat:
        return "{{ .Prompt }}"
    usual, given = (_turns(vocabulary, system) for system in (vocabulary.tokenizer.format.system, _SYSTEM))
    if usual is None:
        return None
    turn = usual if given in (None, usual) else _choice("$.System", given or "", usual)
    return (
        "{{ $later := false }}{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        f'{{{{ if eq .Role "user" }}}}{turn}{{{{ $later = true }}}}'
        '{{ else if eq .Role "assistant" }}{{ .Content }}{{ end }}{{ end }}'
    )


def _turns(vocabulary: Vocabulary, system: str | None) -> str | None:
    """Go's template for a user's turn, with all that lies between the answers before and after it."""

    def around(questions: int) -> list[str]:
        exchange = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
        messages = [{"role": "system", "content": system}] * bool(system) + (exchange * questions)[:-1]
        text = vocabulary.lead + vocabulary.tokenizer.template().render(messages, prompt=True)
        return re.split(f"{_QUESTION}|{_ANSWER}", text.removeprefix(vocabulary.bos))

    with contextlib.suppress(InputError, ValueError):  # It refuses these conversations, or leaves parts of them out.
        (only, end), (first, after, middle, _, last, _) = around(1), around(3)
        if around(4) == [first, after, middle, after, middle, after, last, end]:
            later, opening = (_choice("$last", _text(a), _text(b)) for a, b in ((last, middle), (only, first)))
            return _choice("$later", later, opening) + "{{ .Content }}" + _choice("$last", _text(end), _text(after))
    return None


def _choice(condition: str, yes: str, no: str) -> str:
    return yes if yes == no else f"{{{{ if {condition} }}}}{yes}{{{{ else }}}}{no}{{{{ end }}}}"


def _text(text: str) -> str:
    """Text as Go's string literals, so that no character in it means anything to the template or the Modelfile."""

    def escaped(letter: str) -> str:
        named = {"\\": "\\\\", '"': "\\x22", "\n": "\\n"}
        return named.get(letter, letter if letter.isprintable() else f"\\U{ord(letter):08x}")

    parts = (part and '{{ "' + "".join(map(escaped, part)) + '" }}' for part in text.split(_SYSTEM))
    return "{{ $.System }}".join(parts)
