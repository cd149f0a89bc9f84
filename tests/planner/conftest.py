import pytest

from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from support import tiny


@pytest.fixture
def inputs_for(tmp_path):
    """A job on plain text, for a model that has a config and no weights."""

    def make(model_type="llama", config=None, **settings):
        folder = tmp_path / f"model-{len(list(tmp_path.iterdir()))}"
        tiny.tiny_config(model_type, **config or {}).save_pretrained(folder)
        (tmp_path / "text.txt").write_text("the quick brown fox " * 500)
        defaults = {"tokenizer": "bytes", "data": tmp_path / "text.txt", "max_length": 64, "precision": "fp32"}
        return load_inputs(load_settings(None, {"model": folder, "device": "cpu", **defaults, **settings}))

    return make
