"""What becomes of a call, with turns that are written out and no model."""

import asyncio
import json
import sqlite3
import sys
import threading

import pytest

import jaxlora as jl
from jaxlora.inference.answers import Transcript
from jaxlora.inference.episodes import Episode
from jaxlora.inference.tools.running import Runner
from jaxlora.inference.tools.toolbox import toolbox_for
from tests.data.toy import CHATML, toy_tokenizer
from tests.inference import player


def reply_to(*calls, tools, room=2000, timeout=60.0, threads=None):
    tokenizer, box = toy_tokenizer(player.TEMPLATE), toolbox_for(tools, None, None, timeout, threads)
    episode, runner = Episode(0, box, box.kits[None], box.joiner(tokenizer, None, {})), Runner(threads)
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
    return {"exit": sys.exit, "wait": lambda: threading.Event().wait(5), "long": lambda: "word " * 10**5}[code]()


async def hang() -> str:
    """Never end."""
    await asyncio.Event().wait()


@pytest.mark.parametrize("threads", [None, 2])
def test_each_failure_becomes_a_message_and_is_counted(threads):
    calls = ['{"name": "add", "arguments": {"n": 1}', ("__import__('os')", {}), ("fail", {}), ("add", {"m": 1})]
    calls += [("run", {"code": "exit"}), ("run", {"code": "wait" if threads else "spin"}), ("hang", {})]
    tools = [player.add, player.fail, run, hang]
    results, episode = reply_to(*calls, ("add", {"n": 1}), tools=tools, timeout=0.2, threads=threads)
    assert results == [
        "{'error': 'The call is malformed: it is not valid JSON.'}",
        """{'error': "Tool __import__('os') not found."}""",
        "{'error': 'three one'}",
        """{'error': "add() got an unexpected keyword argument 'm'"}""",
        "{'error': 'SystemExit'}",
        "{'error': 'Tool run took more than 0.2 seconds.'}",
        "{'error': 'Tool hang took more than 0.2 seconds.'}",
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
