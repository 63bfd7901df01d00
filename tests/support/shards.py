"""For tests whose tensors may be sharded. Not in ranks.py, which every run imports."""

from torch.distributed.tensor import DTensor


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
