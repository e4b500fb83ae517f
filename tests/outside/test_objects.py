"""The heap walker."""

import collections
import random

import numpy as np

from safe_torch.base.objects import Ancestry, attributes_of, holders, instances_of, is_a, walk


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_no_code_of_an_object_or_its_class_is_run():
    calls = []

    def trap(*arguments):
        calls.append(arguments)
        raise AssertionError

    traps = dict.fromkeys(["__getattribute__", "__eq__", "__iter__", "__len__", "__bool__", "values", "keys"], trap)
    meta = type("Meta", (type,), {"__getattribute__": trap, "__eq__": trap, "__hash__": type.__hash__})
    prize, roots = Box(), {}
    for base, contents in ((dict, dict.fromkeys(range(999), prize)), (list, [prize] * 999), (list, [prize])):
        roots[len(roots)] = meta("Hostile", (base,), {**traps, "__dict__": property(trap)})(contents)

    assert holders(roots, [prize]) == [0, 1, 2]
    assert not is_a(roots[0], "collections", "OrderedDict") and is_a(roots[0], "builtins", "dict")
    assert attributes_of(roots[0]) == {}
    assert not calls


def test_what_is_found_is_what_can_be_reached_at_its_least_depth():
    chance = random.Random(0)
    for _ in range(50):
        nodes = [[] for _ in range(30)]
        for node in nodes:
            node += chance.sample(nodes, chance.randrange(3))
        roots = dict(enumerate(nodes[:4]))
        expected = {}
        for root, value in roots.items():
            queue = collections.deque([(value, 0)])
            while queue:
                node, depth = queue.popleft()
                if (root, id(node)) not in expected:
                    expected[root, id(node)] = depth
                    queue += [(part, depth + 1) for part in node]

        assert {(root, id(item)): depth for root, item, depth in walk(roots, separately=True)} == expected
        ancestry = Ancestry()
        once = [id(found.item) for found in walk(roots, on_reference=ancestry.note)]
        assert sorted(once) == sorted({identity for _, identity in expected})
        assert {(root, each) for root, held in ancestry.holdings(roots, once).items() for each in held} == {*expected}


def test_a_huge_variable_does_not_use_up_the_limit_and_roots_come_however_late():
    prize = Box()
    roots = {"huge": [[n] for n in range(50_000)], "small": Box(a=np.array([{"b": (lambda: prize)}]))}

    found = list(walk(roots, limit=2000))

    assert len(found) < 2010 and any(each.item is prize for each in found)
    assert [each.root for each in walk(roots, seconds=0)] == ["huge", "small"]
    assert not holders(roots, [prize], depth=2)
    assert not holders(roots, [prize], closed={id(roots["small"].a)})


def test_an_array_of_objects_is_entered_only_if_numpy_made_its_pointers(tmp_path):
    (tmp_path / "wild").write_bytes(b"\1" * 16)
    prize = Box()
    roots = {"wild": np.memmap(tmp_path / "wild", dtype=object), "view": np.array([prize, None])[:1]}

    assert holders(roots, [prize]) == ["view"]


def test_instances_of_subclasses_are_found():
    base = type("Base", (), {})
    items = [base(), type("Child", (base,), {})()]

    assert sorted(map(id, instances_of(base))) == sorted(map(id, items))
