"""Errors and warnings may quote users' text, which must not be obeyed by a terminal."""

import logging
import traceback

import pytest

import jaxlora as jl

ESCAPES = "\x1b]0;title\x07\x1b[2J\r\u202e"


def test_an_error_that_quotes_a_file_name_is_escaped_in_a_traceback(tmp_path):
    with pytest.raises(jl.InputError) as caught:
        jl.load_model(tmp_path / ESCAPES)
    shown = "".join(traceback.format_exception(caught.value))
    assert r"\x1b]0;title\x07\x1b[2J\r\u202e" in shown and not set(shown) & set("\x1b\x07\r\u202e")


def test_a_warning_is_escaped_for_every_handler(caplog):
    jl.TrainConfig()
    logging.getLogger("jaxlora").warning("The field %s is 100%% unused.", ESCAPES)
    assert caplog.messages == [r"The field \x1b]0;title\x07\x1b[2J\r\u202e is 100% unused."]
