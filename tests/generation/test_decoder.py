"""The decoder against transformers' `generate`, and against the distribution that it should draw from."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from onward.errors import InputError
from onward.generation import decoder, draws
from onward.generation.decoder import ModelDecoder, footprint_of
from onward.generation.interface import Request, Sampling
from onward.models.prefixes import trie_of
from support import tiny

STOPS = tuple(range(3, 260, 9))
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": 48,
    "short_factor": [1.0] * 4,
    "long_factor": [3.0] * 4,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MODELS = {
    "llama": {},
    "gemma2": {"head_dim": 8, "sliding_window": 8, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma4_text": tiny.GEMMA4,
    "mistral": {"sliding_window": 8},
    "gpt2": {"eos_token_id": None},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 48},
    "mixtral": {"num_local_experts": 3},
    "qwen3_5_text": {"head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2, **HYBRID},
    "mamba": {},
    "openai-gpt": {},  # it has no cache
}


def make(name="llama", **changes):
    torch.manual_seed(0)
    config = tiny.tiny_config(name, initializer_range=0.3, **MODELS[name] | changes)
    return AutoModelForCausalLM.from_config(config).eval()


def prompts():
    """With a common start, a longer one for two, one that starts another, and one twice."""
    generator = random.Random(0)
    first, second, *ends = ([generator.randrange(256) for _ in range(count)] for count in (36, 34, 1, 4, 9))
    return [first + ends[0], first + second + ends[1], first + second, first + ends[2], first + ends[0]]


def stock_greedy(model, prompt, most):
    options = {"max_new_tokens": most, "do_sample": False, "eos_token_id": list(STOPS), "pad_token_id": 0}
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), output_logits=True, return_dict_in_generate=True, **options
    )
    tokens = output.sequences[0, len(prompt) :].tolist()
    return tokens, [float(row[0].log_softmax(-1)[token]) for row, token in zip(output.logits, tokens, strict=True)]


def assert_greedy_as_stock(model, texts, **options):
    replies = ModelDecoder(model, **options).generate(list(map(Request, texts)), Sampling(14, stop_tokens=STOPS))
    for prompt, reply in zip(texts, replies, strict=True):
        tokens, logprobs = stock_greedy(model, prompt, 14)
        assert reply.token_ids == tokens and reply.finished == (tokens[-1] in STOPS)
        assert reply.logprobs == pytest.approx(logprobs, abs=1e-3)
    return replies


@pytest.mark.parametrize("name", MODELS)
def test_greedy_replies_are_those_of_transformers(name):
    assert_greedy_as_stock(make(name), prompts())


@pytest.mark.parametrize("fast_path", [True, False])
def test_moshi_remembers_what_it_attends_to_in_training(fast_path):
    config = tiny.tiny_config("moshi", initializer_range=0.3, ffn_dim=48, head_dim=8, sliding_window=4)
    model, prompt = AutoModelForCausalLM.from_config(config).eval(), list(range(5, 17))
    [reply] = ModelDecoder(model, fast_path=fast_path).generate([Request(prompt)], Sampling(8))
    logits = model(torch.tensor([prompt + reply.token_ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    assert reply.logprobs == pytest.approx(logits.log_softmax(-1)[range(8), reply.token_ids].tolist(), abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"fast_path": False}, {"room": 1}], ids=str)
def test_with_an_adapter_and_rows_that_leave(options, monkeypatch):
    from peft import LoraConfig, get_peft_model

    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 20)
    model = make()
    get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    replies = assert_greedy_as_stock(model, [*prompts(), [7], [7, 8]], **options)
    assert len({len(reply.token_ids) for reply in replies}) > 1


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_common_prefix_is_computed_once_and_a_finished_row_not_at_all(fast_path):
    model, computed = make(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    start = prompts()[1]
    requests = [Request([*start, last], seed) for last in (1, 2) for seed in range(4)]
    replies = ModelDecoder(model, fast_path=fast_path).generate(requests, Sampling(20, 1.0, stop_tokens=STOPS))
    written = sum(len(reply.token_ids) for reply in replies)
    assert written < 8 * 20 and sum(computed) <= len(start) + written


def test_a_sample_depends_on_its_seed_alone_and_leaves_the_model_and_the_generator_as_they_were():
    model = make(attention_dropout=0.5).train()
    requests = [Request(prompt, seed) for prompt in prompts()[:2] for seed in range(3)]
    sampling, state = Sampling(10, 0.9, stop_tokens=STOPS), torch.get_rng_state()
    together = [reply.token_ids for reply in ModelDecoder(model).generate(requests, sampling)]
    alone = [ModelDecoder(model).generate([request], sampling)[0].token_ids for request in requests]
    assert together == alone and len(set(map(tuple, together))) == len(requests)
    assert torch.equal(state, torch.get_rng_state()) and all(module.training for module in model.modules())


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.5), (0, 0.97), (8, 0.7)])
def test_sampled_frequencies_follow_the_distribution(top_k, top_p, monkeypatch):
    monkeypatch.setattr(draws, "_LIKELY_NUCLEUS", 8)
    logits = torch.randn(1, 24, generator=torch.Generator().manual_seed(0))
    scores = tempered = TemperatureLogitsWarper(0.8)(None, logits)
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    expected = TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    places = list(itertools.product(range(200), range(100)))
    tokens, logprobs, entropies = draws.draw(logits.expand(len(places), -1), places, Sampling(1, 0.8, top_p, top_k))
    seen = np.bincount(tokens, minlength=24) / len(places)
    assert (np.abs(seen - expected) <= 4 * np.sqrt(expected / len(places))).all()
    assert entropies[0] == pytest.approx(float(torch.distributions.Categorical(logits=tempered).entropy()))
    assert logprobs[:50] == pytest.approx(tempered.log_softmax(-1)[0, tokens[:50]].tolist(), abs=1e-5)


def test_a_stop_ends_the_decoding_within_one_call():
    asked, tokens = itertools.count(), []
    replies = ModelDecoder(make()).generate(
        [Request([1, 2, 3])],
        Sampling(50),
        should_stop=lambda: next(asked) == 4,
        watcher=lambda place, token, ends: tokens.append(token),
    )
    assert replies is None and len(tokens) == 3


def test_a_table_of_positions_bounds_the_reply():
    model = ModelDecoder(make("gpt2", max_position_embeddings=16))
    [reply] = model.generate([Request([1] * 12)], Sampling(50))
    assert len(reply.token_ids) == 5 and not reply.finished
    with pytest.raises(InputError, match="17 tokens, and the model has 16 positions"):
        model.generate([Request([1] * 17)], Sampling())


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_tensors_of_a_batch_stay_within_the_room(fast_path):
    from torch.profiler import ProfilerActivity, profile

    model, generator = make(), random.Random(0)
    room = footprint_of(model.config, torch.float32, 70, fast_path=fast_path).bytes_for(4, 60, 10)
    requests = [Request([generator.randrange(256) for _ in range(60)], seed) for seed in range(9)]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        ModelDecoder(model, room, fast_path).generate(requests, Sampling(10, 1.0, top_p=0.999))
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    assert room / 6 < peak <= room


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=8), st.integers(1, 4))
def test_a_trie_spells_each_sequence(sequences, least):
    nodes = trie_of([np.array(one, dtype=np.int64) for one in sequences], least)
    for place, sequence in enumerate(sequences):
        path = [number for number, node in enumerate(nodes) if place in node.members]
        assert [nodes[number].parent for number in path] == [None, *path][: len(path)]
        spelt = [sequences[nodes[n].members[0]][nodes[n].start : nodes[n].stop] for n in path]
        assert [*itertools.chain(*spelt)] == sequence
    if least == 1:
        prefixes = {tuple(one[:length]) for one in sequences for length in range(1, len(one) + 1)}
        assert sum(node.stop - node.start for node in nodes) == len(prefixes)
