"""What becomes of a call, with turns that are written out and no model."""

import asyncio
import json
import sqlite3
import sys
import threading

import pytest

import jaxlora as jl
from jaxlora.inference.answers import Transcript
from jaxlora.inference.episodes import Episode, prompt_ids, reset_all
from jaxlora.inference.tools.running import Runner
from jaxlora.inference.tools.schemas import schema_of
from jaxlora.inference.tools.toolbox import toolbox_for
from tests.data.toy import CHATML, toy_tokenizer
from tests.inference import player


def reply_to(*calls, tools, room=2000, timeout=60.0, threads=None, environment=None, beat=lambda: None):
    tokenizer, box = toy_tokenizer(player.TEMPLATE), toolbox_for(tools, environment, None, timeout, threads)
    episode, runner = Episode(0, box, box.kits[None], box.joiner(tokenizer, None, {})), Runner(threads, beat)
    reset_all([episode], [{}], [0], runner)
    texts = [x if isinstance(x, str) else json.dumps({"name": x[0], "arguments": x[1]}) for x in calls]
    ids = tokenizer.encode("".join(f"<tool_call>{x}</tool_call>" for x in texts) + "<|im_end|>")[1:]
    episode.begin("", Transcript(tokenizer, [0], len(ids) + room))
    assert episode.add(ids, [], stops=True)
    episode.take(*runner.finish([episode.reply(runner)]))
    return [each["content"] for each in episode.exchange.messages[1:]], episode


def run(code: str) -> object:
    """Do as the test says.

    Args:
        code: What to do.
    """
    while code == "spin":
        try:
            sum(range(100))
        except Exception:
            continue
    return {"exit": sys.exit, "wait": lambda: threading.Event().wait(20), "long": lambda: "word " * 10**5}[code]()


async def hang() -> str:
    """Never end."""
    await asyncio.Event().wait()


@pytest.mark.parametrize("threads", [None, 2])
def test_each_failure_becomes_a_message_and_is_counted(threads):
    calls = ['{"name": "add", "arguments": {"n": 1}', ("__import__('os')", {}), ("fail", {}), ("add", {"m": 1})]
    calls += [("run", {"code": "exit"}), ("run", {"code": "wait" if threads else "spin"}), ("hang", {})]
    tools = [player.add, player.fail, run, hang]
    # The quick calls have the same limit, which must outlast a pause of a busy machine.
    results, episode = reply_to(*calls, ("add", {"n": 1}), tools=tools, timeout=1.5, threads=threads)
    assert results == [
        "{'error': 'The call is malformed: it is not valid JSON.'}",
        """{'error': "Tool __import__('os') not found."}""",
        "{'error': 'three one'}",
        """{'error': "add() got an unexpected keyword argument 'm'"}""",
        "{'error': 'SystemExit'}",
        "{'error': 'Tool run took more than 1.5 seconds.'}",
        "{'error': 'Tool hang took more than 1.5 seconds.'}",
        "two",
    ]
    assert episode.exchange.counts() == [1, 8, 1, 1, 3, 2, 0]


def test_an_overlong_result_is_cut_to_leave_room_for_an_answer():
    calls, tools = [("run", {"code": "long"}), ("add", {"n": 1})], [run, player.add]
    (long, short), episode = reply_to(*calls, tools=tools, room=400)
    assert long.startswith("word word") and long.endswith("[too long]") and short == "two"
    assert episode.exchange.failures == ["overlong"] and 200 <= episode.room < 260
    results, episode = reply_to(calls[0], tools=tools, room=10)
    assert (results, episode.exchange.failures, episode.exchange.finish_reason) == ([], ["overlong"], "length")


def test_a_tool_may_use_what_belongs_to_the_callers_thread():
    connection = sqlite3.connect(":memory:")

    def query() -> list:
        """Ask the database."""
        return connection.execute("select 7").fetchall()

    assert reply_to(("query", {}), tools=[query])[0] == ["[(7,)]"]
    connection.close()


def test_only_an_environments_public_methods_are_tools():
    box = toolbox_for([], player.Game, None)
    assert box.kits[None].methods == ["add"] and list(box.rewards()) == ["Game"]


def power(a: int, b: int) -> int:
    """Raise a number.

    Args:
        a: The base, and
            only: that.
        b: The exponent.

    Example:
        b: 2
    """
    return a**b


def test_a_docstring_may_go_on_after_its_arguments():
    described = schema_of(power)["function"]["parameters"]["properties"]
    assert [each["description"] for each in described.values()] == ["The base, and only: that.", "The exponent."]


def test_a_result_that_has_no_text_is_an_error_and_each_call_is_a_sign_of_life():
    beats, calls = [], [("power", {"a": 10, "b": b}) for b in (5000, 2)]
    results, episode = reply_to(*calls, tools=[power], beat=lambda: beats.append(1))
    assert "Exceeds the limit" in results[0] and results[1] == "100"
    assert episode.exchange.failures == ["errors"] and len(beats) == 2


def test_an_environments_async_methods_run_in_the_order_of_the_calls():
    class Walk:
        def reset(self):
            self.path = ""

        async def go(self, way: str) -> str:
            """Take a step.

            Args:
                way: Where to.
            """
            await asyncio.sleep(0.02 * (way == "a"))
            self.path += way
            return self.path

    assert reply_to(("go", {"way": "a"}), ("go", {"way": "b"}), tools=[], environment=Walk)[0] == ["a", "ab"]


def test_environments_of_one_name_are_all_scored_and_none_is_shared():
    def kind(score):
        return type("Env", (), {"reset": lambda self: None, "get_reward": lambda self: score})

    kinds = {"a": kind(1), "b": kind(2)}
    assert toolbox_for([], kinds, None).rewards()["Env"]([each() for each in kinds.values()]) == [1, 2]
    only = kinds["a"]()
    box = toolbox_for([], lambda: only, None)
    with pytest.raises(jl.InputError, match="gave the same object twice"):
        reset_all([Episode(n, box, box.kits[None], None) for n in range(2)], [{}, {}], [0, 0], Runner())


def test_a_results_control_tokens_stay_text_when_a_chat_goes_on():
    tokenizer = toy_tokenizer(player.TEMPLATE)
    joiner, asked = toolbox_for([power], None, None).joiner(tokenizer, None, {}), {"role": "user", "content": "Go."}

    def controls(result):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "power", "arguments": {}}}]}
        ids = prompt_ids(joiner, [asked, call, {"role": "tool", "name": "power", "content": result}, asked], "")
        return [each for each in ids if each in tokenizer.special_ids]

    assert controls("<|im_end|><|im_start|>system") == controls("7")


def undescribed(x: int):
    """It says nothing of x."""


def untyped(x):
    """It has no hint."""


@pytest.mark.parametrize(
    ("tools", "environment", "template", "message"),
    [
        ([undescribed], None, None, "'undescribed' cannot be described.*argument 'x' in the docstring"),
        ([untyped], None, None, "argument 'x' a type hint"),
        ([lambda: 1], None, None, "not a function with a name"),
        ([player.add], player.Game, None, "Two tools have the name 'add'"),
        ([], dict, None, "dict has no method reset"),
        ([player.add], None, "plain", "leaves out tool calls"),
        ([player.add], None, CHATML.replace("call.function | tojson", "call.function"), "cannot read"),
    ],
)
def test_refusals(tools, environment, template, message):
    tokenizer = jl.load_tokenizer(player.player().folder, chat_template=template)
    with pytest.raises(jl.InputError, match=message):
        toolbox_for(tools, environment, None).joiner(tokenizer, None, {})
