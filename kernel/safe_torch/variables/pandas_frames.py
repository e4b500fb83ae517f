"""pandas objects, with their copy-on-write links.

Frames that shared memory still share it on arrival. pandas' own pickling forgets who shares with whom, so a write to
one frame would then show in the other.
"""

from typing import Any

from safe_torch.variables.packing import Packing


def reduce_sharers(packing: Packing, sharers: Any) -> Any:
    """Arrives empty; each frame and index signs up again."""
    return type(sharers), ()


def reduce_frame(packing: Packing, frame: Any) -> Any:
    make, arguments, state, *_ = frame.__reduce_ex__(2)
    sharers = [getattr(block, "refs", None) for block in frame._mgr.blocks]
    return make, arguments, (state, sharers), None, None, _set_frame_state


def _set_frame_state(frame: Any, state: tuple[Any, list[Any]]) -> None:
    frame.__setstate__(state[0])
    for block, sharers in zip(frame._mgr.blocks, state[1], strict=True):
        if sharers is not None:
            block.refs = sharers
            sharers.add_reference(block)


def reduce_index(packing: Packing, index: Any) -> Any:
    make, arguments, *_ = index.__reduce__()
    return make, arguments, vars(index).get("_references"), None, None, _set_index_sharers


def _set_index_sharers(index: Any, sharers: Any) -> None:
    index._references = sharers
    sharers.add_index_reference(index)
