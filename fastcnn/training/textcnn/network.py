"""A TextCNN under training. `native` is the fast one for CPUs, and `on_torch` runs anywhere."""

from abc import abstractmethod

from fastcnn.training.learner import Network


class TextCNNNetwork(Network):
    """`read` gathers a small table of just the batch's vectors, which the passes then work on.

    A pair's vector is its first token's plus its own row, which starts at zero, so a rare pair is
    no worse than its token. With two channels, every vector also has a part that never changes.
    """

    @abstractmethod
    def move_against(self, size: float) -> None:
        """Move the small table by `size` in all, the way that raises the last pass's loss most."""
