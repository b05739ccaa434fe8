"""A small made-up task: name the city in a sentence."""

import itertools
import random

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SYSTEM = "Name the city."
_NAMES = "Ana Ben Chen Dara Emil Farah Goran Hana Ivo Jun".split()  # noqa: SIM905
_CITIES = (  # noqa: SIM905
    "Paris Lima Oslo Cairo Tokyo Madrid Dublin Boston Nairobi Vienna Sydney Lisbon Toronto Prague Athens Denver "
    "Berlin Seoul Quito Milan Geneva Dakar Austin Mumbai"
).split()
_SENTENCES = (
    "{name} moved to {city} last spring.",
    "The train from {city} was late, so {name} waited.",
    "{name} has never seen {city} in winter.",
    "In {city}, {name} opened a small bakery.",
    "A letter for {name} came from {city} today.",
)


def records(answer="{city}"):
    """320 records to train on, and 64 about other cities."""

    def draw(cities, count):
        cases = random.Random(0).sample(list(itertools.product(_SENTENCES, _NAMES, cities)), count)
        return [
            {"prompt": sentence.format(name=name, city=city), "completion": answer.format(city=city)}
            for sentence, name, city in cases
        ]

    return draw(_CITIES[:16], 320), draw(_CITIES[16:], 64)
