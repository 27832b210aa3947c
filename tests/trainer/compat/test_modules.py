import torch
from torch import nn

from trainer.compat import modules


def test_the_table_of_buffers_is_the_modules_own():
    module = nn.Module()
    module.register_buffer("unset", None)
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    assert list(modules.buffers_of(module)) == ["unset", "cache"]
    assert modules.is_persistent(module, "unset") and not modules.is_persistent(module, "cache")
    modules.buffers_of(module)["unset"] = value = torch.ones(1)
    assert module.unset is value


def test_extra_state_has_its_key():
    class WithState(nn.Module):
        def get_extra_state(self):
            return 1

    assert list(WithState().state_dict()) == [modules.EXTRA_STATE]


def test_parameters_buffers_and_children_are_attributes():
    module = nn.BatchNorm1d(1)
    module.child = nn.ReLU()
    attributes = modules.attributes_of(module)
    assert all(
        attributes[name] is getattr(module, name) for name in ("weight", "running_var", "child", "eps")
    )


def test_forward_hooks_can_be_replaced():
    module, calls = nn.Identity(), []
    module.register_forward_pre_hook(print)
    module.register_forward_hook(print)
    for place, table in enumerate(modules.forward_hooks(module)):
        table.update(dict.fromkeys(table, lambda *_, place=place: calls.append(place)))
    module(1)
    assert calls == [0, 1]


def test_all_convolutions_have_one_base():
    assert all(issubclass(kind, modules.Convolution) for kind in (nn.Conv1d, nn.Conv3d, nn.ConvTranspose2d))


def test_an_rnn_computes_with_weights_that_were_swapped():
    rnn = nn.RNN(2, 2, bias=False)
    with modules.rnn_weights_released(rnn):
        torch.utils.swap_tensors(rnn.weight_ih_l0, nn.Parameter(torch.zeros(2, 2)))
    assert not rnn(torch.ones(1, 2))[0].any()
