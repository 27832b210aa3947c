import pytest

from trainer.compat.transformers import (
    as_if_capturing,
    block_class_names,
    hide_fsdp_from_generate,
    is_gpt2_linear,
)

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1))


def test_a_model_names_its_blocks_and_gpt2_has_its_own_linear_layer(gpt2):
    block = gpt2.transformer.h[0]
    assert type(block).__name__ in block_class_names(gpt2)
    assert is_gpt2_linear(block.mlp.c_fc) and not is_gpt2_linear(block.ln_1)


def test_generate_does_not_see_fsdp(gpt2):
    from transformers.integrations.fsdp import is_fsdp_managed_module

    gpt2._is_fsdp_managed_module = True  # as `fully_shard` marks it
    assert is_fsdp_managed_module(gpt2)
    hide_fsdp_from_generate(gpt2)
    assert not is_fsdp_managed_module(gpt2)


def test_eager_runs_take_the_path_of_a_capture():
    from transformers.utils.import_utils import is_tracing

    with as_if_capturing():
        assert is_tracing()
    assert not is_tracing()
