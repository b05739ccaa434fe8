"""A frozen model to learn from: loading it beside its student, and refusing one that does not go with it."""

import copy
import functools
import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxlora.data import Tokenizer, load_tokenizer
from jaxlora.data.text.tokenizer_loading import recorded_tokenizer
from jaxlora.data.text.vocabularies import has_tokenizer
from jaxlora.errors import InputError, check_choice, logger
from jaxlora.inference.checks import can_share_prefixes
from jaxlora.inference.images import adapts_tower
from jaxlora.inference.tuned import Tuned, base_of, precision_of
from jaxlora.kernels.quantize import SCHEMES
from jaxlora.lora.adapter import Adapter, vocabulary_of
from jaxlora.lora.apply import check_fits
from jaxlora.lora.chat_format import format_of
from jaxlora.lora.folders import read_adapter
from jaxlora.lora.sources import AdapterSource, find_source, is_whole_model
from jaxlora.models.decoder import check_length, check_model, check_predicts_tokens
from jaxlora.models.loading import load_model, outline_model
from jaxlora.models.model import Model
from jaxlora.storage import store
from jaxlora.storage.files import PathLike


@jax.tree_util.register_pytree_node_class
class Teacher:
    """A frozen model to learn from. An objective holds it in its field `teacher`, for `compare_logits` to read.

    Its weights are then placed once, counted by the memory plan, and given to each step as arguments.

    Args:
        source: A model, an adapter for the student's base, or what `load_tuned` gives. Or the folder or Hub id of a
            model or an adapter, which is loaded in the student's dtype.
        quantize, revision: As for `load_model`, for a teacher that is given by name.
        shard: Divide its matrices among the devices. By default, if the student's are.

    Example:
        >>> teacher = jl.objectives.Teacher("HuggingFaceTB/SmolLM2-360M-Instruct", quantize="nf4")
    """

    name: str | None = None  # What it was asked for by.
    model: Model | None = None  # Once it is loaded, None stands for the student's base.
    adapter: Adapter | None = None
    is_loaded = True

    def __init__(
        self,
        source: PathLike | Model | Adapter | Tuned,
        *,
        quantize: str | None = None,
        revision: str | None = None,
        shard: bool | None = None,
    ) -> None:
        check_choice("The teacher's quantize", quantize, (None, *SCHEMES))
        check_choice("The teacher's shard", shard, (None, False, True))
        self.quantize, self.revision, self.shard = quantize, revision, shard
        if isinstance(source, str | os.PathLike) and os.fspath(source):
            path, self.is_loaded = Path(source).expanduser(), False
            self.name = str(path.resolve()) if path.exists() else os.fspath(source)
        elif not isinstance(source, Model | Adapter | Tuned):
            raise InputError(
                f"The teacher is {source!r:.60}. Give a model, an adapter, or the folder or Hub id of one."
            )
        elif quantize or revision or shard is not None:
            raise InputError("The teacher is already loaded, so leave out quantize, revision and shard.")
        elif isinstance(source, Tuned):
            self.model, self.adapter = source.model, source.adapter
        elif isinstance(source, Model):
            self.model = source
        else:
            self.adapter = source

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self.model, self.adapter), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, Any]) -> "Teacher":
        teacher = object.__new__(cls)
        teacher.quantize = teacher.revision = teacher.shard = None
        teacher.model, teacher.adapter = children
        return teacher

    @property
    def _key(self) -> tuple[Any, ...]:
        return self.name, self.quantize, self.revision, self.shard, self.is_loaded, id(self.model), id(self.adapter)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Teacher) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Teacher({self._title})"

    @property
    def _title(self) -> str:
        return self.name or (self.model and self.model.name) or "on the student's base"

    @property
    def is_sharded(self) -> bool:
        return self.model is not None and self.model.mesh is not None

    @property
    def recorded(self) -> dict[str, Any] | None:
        """The arguments that load it again. Weights that were given in memory may have no files."""
        return {"source": self.name, "quantize": self.quantize, "revision": self.revision} if self.name else None

    @property
    def fingerprint(self) -> list[Any]:
        """Of its weights, whatever its name."""
        adapter = self.adapter and [store.hash_tree(self.adapter), [each.scales for each in self.adapter.targets]]
        return json.loads(json.dumps([self.model and self.model.fingerprint, adapter], default=float))

    def beside(self, student: Any, group: Any, *, outline: bool = False) -> "Teacher":
        """Loaded for the devices of `group`, with no second copy of the student's base. An `outline` is shapes."""
        check_model(student)

        def load(name: PathLike, revision: str | None, quantize: str | None) -> Model:
            options: dict[str, Any] = {"dtype": student.dtype, "quantize": quantize, "revision": revision}
            options["deterministic"] = student.kernels.deterministic
            shard = student.mesh is not None if self.shard is None else self.shard
            if outline:
                return outline_model(name, group.devices[0], mesh=group.mesh if shard else None, **options)
            return load_model(name, shard=shard, devices=group.devices if shard else None, **options)

        found = self if self.is_loaded else self._read(student, load)
        if found.model is not None and found.model.weights is student.weights:
            found = copy.copy(found)
            found.model = None
        if found.is_sharded and found.model and tuple(found.model.mesh.devices.flat) != group.devices:  # type: ignore[union-attr]
            raise InputError(
                f"The teacher {self._title} is sharded over other devices than the run's {group.size}. Load it with "
                "the same devices."
            )
        return found

    def _read(self, student: Model, load: Callable[[PathLike, str | None, str | None], Model]) -> "Teacher":
        found, name = copy.copy(self), str(self.name)
        found.is_loaded = True

        def load_other(base: PathLike, revision: str | None, quantize: str | None) -> Model | None:
            """The student's name is not enough to share its weights: it may be merged, or of another revision."""
            model = load(base, revision, quantize)
            is_alike = (model.name, quantize, self.shard) == (student.name, student.quantized_with, None)
            return None if is_alike and (_is_outline(model) or model.fingerprint == student.fingerprint) else model

        if self.revision or is_whole_model(name):
            found.model = load_other(name, self.revision, self.quantize)
            origin = (found.model or student).origin
            found.revision = origin.commit if origin else None
            return found
        source = find_source(name)
        if not _is_same_base(source, student):
            quantize = precision_of(source, None, self.quantize)["quantize"]
            found.model = load_other(*base_of(source, None, None), quantize)
        elif self.quantize or self.shard is not None:
            raise InputError(
                f"The teacher {name} is an adapter, which shares the student's base. Quantise or shard that, and "
                "leave out the teacher's own options."
            )
        elif (trained := source.format and source.format.quantize) != student.quantized_with and source.format:
            logger.warning("The teacher %s was trained on a base with quantize=%r, unlike this one.", name, trained)
        found.adapter = read_adapter(source, found.model or student)
        return found

    def check(self, student: Model, adapter: Adapter | None, data: Any, longest: int) -> None:
        """Refuse a teacher that cannot read the student's sequences, of up to `longest` tokens, as the student does."""
        own = self.model or student
        try:
            own.module(own.config.head)
            check_predicts_tokens(self.adapter)
            if self.adapter is not None:
                check_fits(own, self.adapter)
            check_length(own, longest, "A sequence may have")
        except InputError as error:
            raise InputError(f"The teacher {self._title} cannot be used. {error}") from error
        if can_share_prefixes(student, longest) and not can_share_prefixes(own, longest):
            raise InputError(
                f"The teacher {self._title} changes its RoPE after {own.config.long_after} tokens, and the student "
                "does not. Keep sequences within that, with max_length and max_new_tokens."
            )
        if getattr(data, "pictures", ()) and (self.model or (adapts_tower(self.adapter) and not adapts_tower(adapter))):
            raise InputError(
                f"The data has images, which the teacher {self._title} would see through another vision tower than "
                "the student's. Use an adapter for the student's base that leaves the tower frozen."
            )
        tokenizer = getattr(data, "tokenizer", None) or _tokenizer_of(student, adapter)
        theirs = self._tokenizer or (None if self.model else _tokenizer_of(student, None))
        size, own_size = vocabulary_of(student, adapter), vocabulary_of(own, self.adapter)
        if tokenizer and theirs:
            self._compare(tokenizer, theirs)
        elif size != own_size and not _is_outline(own):
            raise InputError(
                f"The teacher {self._title} has a vocabulary of {own_size:,} and the student one of {size:,}, and "
                "without both tokenizers their tokens cannot be compared. Put each model's tokenizer in its folder."
            )
        if getattr(data, "max_token_id", 0) >= own_size:
            raise InputError(
                f"The data holds token id {data.max_token_id}, outside the vocabulary of {own_size} of the teacher "
                f"{self._title}. Choose a teacher with the student's tokens."
            )

    def check_tokens(self, tokenizer: Tokenizer | None) -> None:
        """Before the weights of a model that is given by name are fetched, refuse it if its tokens differ."""
        if tokenizer and not self.is_loaded and (self.revision or is_whole_model(str(self.name))):
            self._compare(tokenizer, _tokenizer_in(str(self.name), self.revision) or tokenizer)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return _tokenizer_of(self.model, self.adapter)

    def _compare(self, students: Tokenizer, own: Tokenizer) -> None:
        texts = ([each.token_text(n) for n in range(each.vocab_size)] for each in (students, own))
        if differing := [(n, a, b) for n, (a, b) in enumerate(itertools.zip_longest(*texts)) if a != b]:
            number, *first = differing[0]
            a, b = ("missing" if text is None else repr(text) for text in first)
            raise InputError(
                f"The teacher {self._title} has other tokens than the student: {len(differing):,} differ, such as "
                f"{number}, which is {a} for the student and {b} for the teacher. Choose a teacher with the same "
                "vocabulary, or generate answers with this one and train on their text."
            )


def _is_outline(model: Model) -> bool:
    return isinstance(jax.tree.leaves(model)[0], jax.ShapeDtypeStruct)


def _is_same_base(source: AdapterSource, student: Model) -> bool:
    """A folder that is still there must be the student's own. Otherwise the student's may be a copy of the base."""
    recorded, commit = source.base, student.origin and student.origin.commit
    if recorded in (None, student.name):
        return not (recorded and source.revision and commit) or source.revision == commit
    if (path := Path(str(recorded))).is_dir():
        return str(path.resolve()) == student.name
    is_local = Path(student.name or "").is_absolute()
    return (is_local or path.is_absolute()) and path.name == Path(student.name or "").name


def _tokenizer_of(model: Model | None, adapter: Adapter | None) -> Tokenizer | None:
    """The one that the adapter was trained with, or else the model's."""
    if (trained := format_of(adapter)) and "tokenizer.json" in trained.files:
        return recorded_tokenizer(trained)
    if model is None or model.origin is None:
        return None
    return _tokenizer_in(model.origin.name if model.origin.commit else model.origin.folder, model.origin.commit)


def _tokenizer_in(source: PathLike, revision: str | None) -> Tokenizer | None:
    is_bare = Path(source).is_dir() and not has_tokenizer(Path(source))
    return None if is_bare else load_tokenizer(source, revision=revision)


def teacher_of(objective: Any) -> Teacher | None:
    teacher = getattr(objective, "teacher", None)
    return teacher if isinstance(teacher, Teacher) else None


def with_loaded_teacher(objective: Any, student: Any, group: Any, *, outline: bool = False) -> Any:
    teacher = teacher_of(objective)
    found = teacher and teacher.beside(student, group, outline=outline)
    return objective if found is teacher else objective.with_teacher(found)
