"""The greedy token for half of the head's bytes.

An 8-bit copy of the head gives coarse logits. By Cauchy-Schwarz, each is within |x| times its row's rounding error of
the true one. That rules out all but a few rows, and only those are read from the head itself.
"""

from torch import Tensor

from fuselane.kernels.problems import Product
from fuselane.model.int4 import packed_bytes
from fuselane.model.linear import Linear
from fuselane.ops import backends
from fuselane.ops.layers import linear

LEAST_BYTES = 128 << 20  # with a smaller head, the added launches take much of what is saved


class Screen:
    def __init__(self, head: Linear):
        """`head` is a model's: a 16-bit matrix after a norm, with no other step."""
        assert isinstance(head.weight, Tensor)
        self._weight, self._norm, self._kernels = head.weight, head.norm, backends.load("portable", "screen")
        self.coarse, self.slack = self._kernels.coarsen(head.weight)

    @staticmethod
    def bytes_for(head: Linear) -> int | None:
        """About what a screen would take, or None if it could not run or would not gain."""
        weight = head.weight
        if not isinstance(weight, Tensor) or weight.itemsize != 2 or weight.nbytes < LEAST_BYTES:
            return None
        if "portable" not in backends.usable(weight.device):
            return None
        return 2 * packed_bytes(weight.shape[0], weight.shape[1], 128, weight.dtype)

    def choose(self, hidden: Tensor, out: Tensor) -> Tensor:
        """What `first_largest(head(hidden), out)` does, but for the order of fp32 sums."""
        x, lengths = self._kernels.normalize_twice(hidden, self._norm)
        return self._kernels.choose(self._weight, x, linear(Product(x, self.coarse)), lengths, self.slack, out)
