"""fmad and zo against backprop's gradient."""

import pytest
import torch

from onward.errors import InputError
from onward.methods.backprop import Backprop
from onward.recipe.methods import make_method
from onward.settings.schema import Settings

DROPOUT = {"attention_dropout": 0.2}
NO_BERT_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "fast": {},
    "fast, tied, dropout": {"config": DROPOUT | {"tie_word_embeddings": True}},
    "fast, LoRA, dropout": {"config": DROPOUT, "lora_rank": 2, "lora_dropout": 0.2},
    "stock, tied": {"fast": False, "config": {"tie_word_embeddings": True}},
    "stock, GPT-2, dropout": {"fast": False, "model_type": "gpt2"},
    "classify, dropout": {"task": "classify", "model_type": "bert"},
    "classify, LoRA": {"task": "classify", "model_type": "bert", "config": NO_BERT_DROPOUT, "lora_rank": 2},
}
EXPERTS = {"model_type": "mixtral", "config": {"num_local_experts": 4, "output_router_logits": True}}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def gradient(train_state, batch):
    torch.manual_seed(1)
    backprop = Backprop(train_state.objective, train_state.weights, train_state.method.world)
    backprop.accumulate(batch, 1 / batch.target_count, 1)
    found = {name: master.grad.clone() for name, master in train_state.weights.masters.items()}
    backprop.clear()
    return found


def derivatives(method, batch):
    torch.manual_seed(1)
    method.clear()
    method.accumulate(batch, 1 / batch.target_count, 1)
    return method.derivatives.sums


def along_directions(method, gradient):
    return [
        sum(float((part.double() * method.directions.part(1, number, name)).sum()) for name, part in gradient.items())
        for number in range(method.directions.count)
    ]


@pytest.mark.parametrize(
    "model", [*MODELS.values(), EXPERTS | {"fast": False}, EXPERTS, EXPERTS | {"lora_rank": 2}], ids=str
)
def test_fmad_gives_the_gradient_dotted_with_each_direction(train_state_and_batch, model):
    train_state, batch = train_state_and_batch(**model, gradient_method="fmad", directions=2)
    expected = along_directions(train_state.method, gradient(train_state, batch))
    drawn_by_backprop = torch.get_rng_state()
    assert derivatives(train_state.method, batch) == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert torch.equal(torch.get_rng_state(), drawn_by_backprop)


@every_model
def test_zo_tends_to_it_as_epsilon_shrinks(train_state_and_batch, model):
    train_state, batch = train_state_and_batch(**model, gradient_method="zo", directions=2)
    expected = torch.tensor(along_directions(train_state.method, gradient(train_state, batch)))
    errors = []
    for train_state.method.epsilon in (1e-1, 1e-2, 1e-3):
        errors.append(float((torch.tensor(derivatives(train_state.method, batch)) - expected).norm() / expected.norm()))
    assert errors[0] > 10 * max(errors[1:]) or errors[0] > errors[1] > 10 * errors[2]
    assert errors[2] < 5e-3


@pytest.mark.parametrize("name", ["fmad", "zo"])
def test_the_mean_of_many_directions_tends_to_the_gradient(train_state_and_batch, name):
    """For d weights and n directions, the squared error is about (d + 1) / n of the gradient's square."""
    for count in (6, 100):
        train_state, batch = train_state_and_batch(
            config={"num_hidden_layers": 1, "hidden_size": 16},
            lengths=(6,),
            gradient_method=name,
            directions=count,
            lora_rank=1,
            lora_target_modules="v_proj",
        )
        true = gradient(train_state, batch)
        derivatives(train_state.method, batch)
        estimate = torch.cat([train_state.method.estimate(key, 1).flatten() for key in true])
        true = torch.cat([part.flatten() for part in true.values()])
        error = float((estimate - true).square().sum() / true.square().sum())
        assert 0.2 < error / ((len(true) + 1) / count) < 3
        assert train_state.method.reduce(1) == pytest.approx(float(estimate.norm()), rel=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_the_padding_row_trains_only_where_backprop_trains_it(train_state_and_batch, tied):
    train_state, batch = train_state_and_batch(config={"tie_word_embeddings": tied}, gradient_method="zo")
    name, row = "model.embed_tokens.weight", train_state.objective.model.config.pad_token_id
    derivatives(train_state.method, batch)
    assert (
        bool(train_state.method.estimate(name, 1)[row].any())
        == bool(gradient(train_state, batch)[name][row].any())
        == tied
    )


def test_a_direction_depends_on_seed_step_number_and_name_alone(train_state_and_batch):
    one, same, other = (
        train_state_and_batch(gradient_method=name, seed=seed)[0].method.directions
        for name, seed in (("zo", 0), ("fmad", 0), ("zo", 2**32))
    )
    first, second = (f"model.layers.{block}.mlp.up_proj.weight" for block in (0, 1))
    assert torch.equal(one.part(1, 0, first), same.part(1, 0, first))
    others = [other.part(1, 0, first), one.part(1 + 2**32, 0, first), one.part(1, 1, first), one.part(1, 0, second)]
    assert torch.corrcoef(torch.stack([one.part(1, 0, first), *others]).flatten(1)).triu(1).abs().max() < 0.12


@pytest.mark.parametrize("name", ["fmad", "zo"])
def test_sgd_subtracts_the_clipped_estimate_with_few_gradients_at_a_time(train_state_and_batch, name):
    train_state, batch = train_state_and_batch(gradient_method=name, optimizer="sgd", directions=2)
    masters, method, held = train_state.weights.masters, train_state.method, []
    first, second = derivatives(method, batch)
    expected = {
        key: weight
        - 0.1 * 0.5 * (first * method.directions.part(1, 0, key) + second * method.directions.part(1, 1, key)) / 2
        for key, weight in masters.items()
    }
    train_state.optimizers.by_name["optimizer"].register_step_pre_hook(
        lambda *_: held.append(sum(weight.numel() for weight in masters.values() if weight.grad is not None))
    )
    method.apply(train_state.optimizers, 0.1, 0.5, 1)
    torch.testing.assert_close(dict(masters), expected)
    assert max(held) == max(weight.numel() for weight in masters.values())
    assert all(weight.grad is None for weight in masters.values())


def test_an_update_of_all_weights_at_once_makes_each_direction_once(train_state_and_batch, monkeypatch):
    train_state, batch = train_state_and_batch(gradient_method="zo", lora_rank=2)
    method, made = train_state.method, []
    derivatives(method, batch)
    estimate = method.estimate
    monkeypatch.setattr(method, "estimate", lambda name, step: made.append(name) or estimate(name, step))
    method.apply(train_state.optimizers, 0.1, 1 / method.reduce(1), 1)
    assert made == list(train_state.weights.masters)


class Product(torch.autograd.Function):
    """With a backward rule only."""

    @staticmethod
    def forward(ctx, left, right):
        return left * right


@pytest.mark.parametrize(
    ("module", "forward"),
    [
        ("model.norm", lambda module, hidden: Product.apply(hidden, torch.ones(()))),
        ("model.norm", lambda module, hidden: hidden + Product.apply(module.weight, torch.ones(()))),
        ("lm_head", lambda module, hidden: hidden.detach() @ module.weight.detach().T),
    ],
    ids=["no rule", "a weight's tangent dropped", "no tangent at all"],
)
def test_a_missing_tangent_is_refused(train_state_and_batch, module, forward):
    train_state, _ = train_state_and_batch(fast=False)
    module = train_state.objective.model.get_submodule(module)
    module.forward = lambda hidden: forward(module, hidden)
    settings = Settings(model="unused", data="unused", gradient_method="fmad")
    with pytest.raises(InputError, match=r"no forward-mode rule: .*\nUse zo"):
        make_method(train_state.objective, train_state.weights, settings, train_state.method.world)
