"""Tiny tied weights that are treated as large ones are on a GPU."""

import contextlib
from unittest import mock

from transformer_engine_torch._functional import embedding, loss


@contextlib.contextmanager
def adding_rows():
    """It gives the mock that counts the embeddings that added their rows in place."""
    with (
        mock.patch.object(embedding, "is_worthwhile", return_value=True),
        mock.patch.object(loss, "is_worthwhile", return_value=True),
        mock.patch.object(
            embedding, "add_embedding_gradient", wraps=embedding.add_embedding_gradient
        ) as added,
    ):
        yield added
