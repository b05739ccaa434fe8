import json
import types

import pytest

import jaxlora as jl
from jaxlora.cli import main
from tests.inference.talker import talker


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Keywords become flags, and a list repeats its flag."""

    def run(command, *switches, expect=0, **flags):
        arguments = [command, *switches]
        for name, value in flags.items():
            for each in value if isinstance(value, list) else [value]:
                arguments += [f"--{name.replace('_', '-')}", str(each)]
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        printed = capsys.readouterr()
        assert ended.value.code == expect, printed.err
        return printed

    return run


@pytest.fixture(scope="session")
def at(tmp_path_factory):
    """Paths of a model, adapters and data."""
    folder, t = tmp_path_factory.mktemp("cli"), talker()
    jl.save_adapter(t.adapter, folder / "adapter")
    jl.save_adapter(t.reward, folder / "reward")
    files = {
        "sft": [{"prompt": f"{n} is", "completion": " odd." if n % 2 else " even"} for n in range(8)],
        "pairs": [{"prompt": f"{n}?", "chosen": " yes", "rejected": " nah"} for n in range(8)],
        "broken": [{"prompt": "a", "completion": "b"}, {"prompt": "a"}],
    }
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    paths = {name: folder / f"{name}.jsonl" for name in files}
    return types.SimpleNamespace(model=t.folder, adapter=folder / "adapter", reward=folder / "reward", **paths)
