"""Whatever was done to a graph of objects, its changes turn a fresh one into its equal, links included."""

import copy
import marshal
import random

import pytest

from safe_torch.library_state import changes
from safe_torch.library_state.pairing import Pairing
from safe_torch.library_state.survey import Describer, survey


class Box:
    pass


def build(draw, size):
    """The root, and every object. Few distinct atoms, so that many objects look alike."""
    objects = [Box()]
    for _ in range(size):
        parts = [draw.choice([0, 1, *objects[-4:]]) for _ in range(draw.randrange(3))]
        new = draw.choice([Box(), dict(enumerate(parts)), {Box(): 1}, parts, tuple(parts)])
        put(draw, draw.choice(objects), new)
        objects.append(new)
    return objects[0], objects


def put(draw, holder, value):
    key = draw.choice("abcd")
    if isinstance(holder, list):
        holder.insert(draw.randint(0, len(holder)), value)
    elif not isinstance(holder, tuple):
        (vars(holder) if isinstance(holder, Box) else holder)[key] = value


def disturb(draw, objects):
    for _ in range(draw.randrange(8)):
        holder = draw.choice(objects)
        contents = vars(holder) if isinstance(holder, Box) else holder
        if draw.random() < 0.3 and contents and not isinstance(holder, tuple):
            del contents[0 if isinstance(holder, list) else next(iter(contents))]
        else:
            put(draw, holder, draw.choice([2, Box(), [], (draw.choice(objects),), draw.choice(objects)]))


def spelled_out(value, seen):
    """Objects are numbered as they are met, so equal results mean equal links too."""
    if isinstance(value, int | str):
        return value
    if isinstance(value, tuple):
        return tuple(spelled_out(part, seen) for part in value)
    if id(value) in seen:
        return "again", seen[id(value)]
    seen[id(value)] = len(seen)
    if isinstance(value, list):
        return [spelled_out(part, seen) for part in value]
    entries = vars(value) if isinstance(value, Box) else value
    keys = sorted(entries, key=lambda key: "" if isinstance(key, Box) else str(key))
    return type(value), [(spelled_out(key, seen), spelled_out(entries[key], seen)) for key in keys]


@pytest.mark.parametrize("first_seed", [0, 200])
def test_changes_make_the_fresh_graph_equal_to_the_old(first_seed):
    describer = Describer({})
    for seed in range(first_seed, first_seed + 200):
        (old, old_objects), (fresh, _) = (build(random.Random(seed), 25) for _ in range(2))
        disturb(random.Random(seed), old_objects)
        surveyed, pairing = [], Pairing(describer, int)
        pairing.pair_up({"root": old}, *marshal.loads(marshal.dumps(survey({"root": fresh}, describer, surveyed, int))))
        found = changes.changes_in(pairing)
        memo = {identity: surveyed[pair.number] for identity, pair in pairing.pairs.items()}
        for change in found:
            slot, value = copy.deepcopy((change.slot, change.value), memo)
            if isinstance(slot, tuple) and isinstance(slot[0], changes.Counterpart):
                slot = (surveyed[slot[0].number],)
            changes.write(surveyed[change.holder.number], [(slot, value)])
        assert spelled_out(fresh, {}) == spelled_out(old, {}), seed
