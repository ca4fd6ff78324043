import numpy as np
import pytest

from packing.prepare import SourceOptions, prepare_source
from packing.store.views import split_documents


@pytest.mark.parametrize("layout", ["input_ids", "pack_samples"])
@pytest.mark.parametrize("positions", [2, 3, 8])
def test_pieces_cover_their_document_and_something_predicts_its_end(layout, positions):
    store = prepare_source([{"text": "x" * size} for size in range(1, 30)], SourceOptions(layout=layout))
    view = split_documents(store, positions)
    assert view.lengths.max() == positions
    assert np.bincount(view.rows, view.lengths).tolist() == store.lengths.tolist()
    assert (view.stops - view.starts)[view.stops == store.column("lengths")[view.rows]].min() == 2
    follows = view.rows[1:] == view.rows[:-1]
    assert set((view.stops[:-1] - view.starts[1:])[follows]) == {layout == "pack_samples"}
