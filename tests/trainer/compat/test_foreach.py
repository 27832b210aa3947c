import torch
from torch.overrides import TorchFunctionMode

from trainer.compat import foreach


def test_each_operation_does_to_a_list_what_its_namesake_does_to_a_tensor():
    tensors, others = [torch.zeros(2)], [torch.tensor([3.0, 4.0])]
    foreach.copy_(tensors, others)
    foreach.add_(tensors, others)
    foreach.mul_(tensors, torch.tensor(2.0))
    foreach.lerp_(tensors, others, 1 / 3)
    torch.testing.assert_close(foreach.sub(tensors, others), [torch.tensor([6.0, 8.0])])
    torch.testing.assert_close(foreach.norm(others, 2, torch.float64), [torch.tensor(5.0).double()])
    foreach.zero_(tensors)
    assert not tensors[0].any()


def test_a_function_mode_sees_the_prefix():
    class Naming(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func.__name__

    tensors = [torch.zeros(1)]
    with Naming():
        assert foreach.sub(tensors, tensors) == f"{foreach.PREFIX}sub"
