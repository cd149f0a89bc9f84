"""A job, its exported model and the commands stop at the same tokens."""

import contextlib
import json

import pytest

from onward.inference.replies import sampling_of
from onward.inference.source import open_source
from onward.recipe.generation import stop_tokens
from onward.recipe.model_inputs import load_model_inputs
from onward.settings.inference import DecodingSettings, InferenceSettings
from onward.settings.load import load_settings
from support import tiny


@pytest.mark.parametrize(("listed", "wanted"), [([10, 256], {10, 256}), ([2], {256}), ([2, 257], {256, 257})])
def test_a_word_stops_a_reply_only_where_the_list_is_that_of_the_tokenizer(tmp_path, listed, wanted):
    model = tiny.write_model(tmp_path)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": listed}))
    settings = load_settings(None, {"model": model, "data": "unused"})
    assert set(stop_tokens(load_model_inputs(settings), settings, pretokenized=False)) == wanted
    with contextlib.ExitStack() as held:
        source = open_source(str(model), InferenceSettings(), held)
        assert set(sampling_of(source, DecodingSettings()).stop_tokens) == wanted
