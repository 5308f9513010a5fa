"""Tiny models of `transformers`, built from their configurations, and a few of PyTorch's operator samples."""

import operator_samples
import pytest
import torch
import transformers
from routes import by_every_route, gradients, one_program, under, under_jit


def language_model(**options):
    sizes = dict(vocab_size=11, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_key_value_heads=1)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes, **options))


def fine_tuning(step, forward, model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-2, fused=True)
    loss = forward(lambda ids, mask: model(input_ids=ids, attention_mask=mask, labels=ids).loss)

    @step
    def train(ids, mask):
        optimizer.zero_grad()
        value = loss(ids, mask)
        value.backward()
        optimizer.step()
        return value

    for _ in range(2):
        yield train(torch.randint(11, (2, 4)), torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]]))
    yield model.state_dict(), gradients(model)


@by_every_route
def test_fine_tuning(step, forward):
    return fine_tuning(step, forward, language_model(use_cache=False))


@under(one_program)
def test_a_step_is_one_program(jit):
    return fine_tuning(jit, lambda loss: loss, language_model(use_cache=False))


@under_jit
def test_gradient_checkpointing(jit):
    model = language_model(use_cache=False)
    model.gradient_checkpointing_enable()
    return fine_tuning(jit, lambda loss: loss, model)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@under_jit
def test_generating_with_a_growing_cache(jit, context):
    model, prompt = language_model(eos_token_id=None).eval(), torch.tensor([[3, 4]])
    with context():
        yield jit(lambda: model.generate(prompt, max_new_tokens=3))()
        model.forward = jit(model.forward)
        yield model.generate(prompt, max_new_tokens=3)


def test_operator_samples():
    listed = operator_samples.listed_as_right()
    chosen = [op for op in operator_samples.operators() if op.full_name in listed][::20]
    verdicts = {op.full_name: operator_samples.judge_in_pytorch(op, count=2) for op in chosen}
    assert len(chosen) > 10 and not {name: each for name, each in verdicts.items() if each.word != "right"}
