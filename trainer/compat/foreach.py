"""torch's operations on lists of tensors. Each launches one kernel for a whole list."""

import torch

add_ = torch._foreach_add_
copy_ = torch._foreach_copy_
lerp_ = torch._foreach_lerp_
mul_ = torch._foreach_mul_
norm = torch._foreach_norm
sub = torch._foreach_sub
zero_ = torch._foreach_zero_
PREFIX = "_foreach_"
"""A torch function mode sees these operations under names that begin so."""
