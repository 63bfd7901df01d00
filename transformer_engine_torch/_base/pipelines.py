"""A workaround for the zero-bubble schedules of older versions of torch.

To get a node's weight gradients, those add up the gradients of all its outputs, and call the sum that of the
first. So while `hasattr(*SUMMING_SCHEDULES)`, a node with parameters has one differentiable output.
"""

import torch

# 2.16 is the first version that is known to keep the outputs apart. Importing the schedules sets this
# attribute. To ask `sys.modules` instead would make a compiler guard each of its thousands of entries.
SUMMING_SCHEDULES = torch.distributed, "pipelining" if torch.__version__ < "2.16" else ""
