"""The keys under which a model's `state_dict` has its parameters."""

from torch import nn


def parameters_by_key(model: nn.Module) -> dict[str, nn.Parameter]:
    """A key is usually the parameter's name, but a wrapper such as `checkpoint_wrapper` leaves itself out."""
    named, keys = dict(model.named_parameters(remove_duplicate=False)), model.state_dict().keys()
    if named.keys() <= keys:
        return named
    renamed = model.state_dict(keep_vars=True).items()
    return {name: one for name, one in named.items() if name in keys} | {
        key: one for key, one in renamed if isinstance(one, nn.Parameter)
    }
