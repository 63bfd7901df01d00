"""Staying right under the zero-bubble schedules of older versions of torch.

To get a node's weight gradients, those add up the gradients of all its outputs, and call the sum that of the
first. So while `SUMMING_SCHEDULES in sys.modules`, a node with parameters has one differentiable output.
"""

import torch

# The first version that is known to keep the outputs apart. No module is named "".
SUMMING_SCHEDULES = "torch.distributed.pipelining" if torch.__version__ < "2.16" else ""
