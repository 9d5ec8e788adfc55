"""Transfers of structures, and other libraries' arrays in transfers and kernels."""

import collections
import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW

pytestmark = pytest.mark.usefixtures("installed")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    pixels: object
    label: str = "cat"


class Encoding(collections.UserDict):
    words = None


class Foreign:
    """An array of a library that has only DLPack."""

    def __init__(self, array):
        self.__array = array

    def __dlpack__(self, **options):
        return self.__array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.__array.__dlpack_device__()


def structure(leaf):
    encoding = Encoding(ids=leaf(1))
    encoding.words = "kept"
    return {
        "encoding": encoding,
        "rows": [leaf(2), (leaf(3), None, 7)],
        "pair": Pair(Sample(leaf(4)), collections.OrderedDict(mask=leaf(5))),
    }


async def test_a_structure_comes_back_as_it_was():
    host = structure(lambda n: np.array([n]))
    x = await aiogpu.upload(host)
    assert isinstance(x["pair"].left.pixels, aiogpu.Array) and x["encoding"].words == "kept"
    assert type(host["encoding"]["ids"]) is np.ndarray
    back = await aiogpu.download(await aiogpu.copy(x))
    assert repr(back) == repr(host) and type(back["encoding"]) is Encoding


async def test_a_list_of_numbers_is_one_array():
    given = types.MappingProxyType({"ids": [[1, 2], (3, 4)], "texts": ["a"], "none": []})
    x = await aiogpu.upload(given)
    assert (x["ids"].shape, x["texts"], x["none"].shape) == ((2, 2), ["a"], (0,))
    assert (await aiogpu.upload([np.float32(1), np.float32(2)])).shape == (2,)
    assert await aiogpu.upload({}) == await aiogpu.download({}) == {}
    assert await aiogpu.download([]) == await aiogpu.copy([]) == []


async def test_a_structure_may_have_arrays_on_both_sides(xp):
    mixed = [xp.ones(1), np.zeros(1)]
    assert all(isinstance(x, aiogpu.Array) for x in await aiogpu.upload(mixed))
    assert np.concatenate(await aiogpu.download(mixed)).tolist() == [1, 0]


async def test_out_has_the_same_structure(xp):
    x, host = {"a": xp.zeros(2), "b": [xp.zeros(1)]}, {"a": np.zeros(2), "b": [np.zeros(1)]}
    made = await aiogpu.upload({"b": [np.full(1, 3.0)], "a": [1, 2]}, out=x)
    back = await aiogpu.download(x, out=host)
    assert made["a"] is x["a"] and back["a"] is host["a"]
    assert (*host["a"], *host["b"][0]) == (1, 2, 3)
    with pytest.raises(ValueError, match=r"same structure, with \['a', 'b'\], and has \['a'\]"):
        aiogpu.download(x, out={"a": host["a"]})
    with pytest.raises(TypeError, match="await it first"):
        aiogpu.download({"a": aiogpu.launch(int)})


@pytest.mark.parametrize("wrong", [np.zeros(3), np.zeros(2, int), Foreign(np.zeros(2, int))])
async def test_one_wrong_array_leaves_out_as_it_was(xp, wrong):
    first = np.zeros(2)
    with pytest.raises((TypeError, ValueError), match=r"download\(out=\) needs"):
        aiogpu.download([xp.ones(2), xp.ones(2)], out=[first, wrong])
    await aiogpu.synchronize()
    assert not first.any()


async def test_a_host_array_is_downloaded_into_another_librarys():
    out = np.zeros(2)
    await aiogpu.download([np.ones(2)], out=[Foreign(out)])
    assert out.all()


@pytest.mark.parametrize("inner", [dict, collections.OrderedDict, collections.UserDict])
async def test_a_mapping_that_wraps_another_is_left_as_it_was(inner):
    class Wrapper(collections.UserDict):
        __slots__ = ("data",)

        def __copy__(self):
            made = Wrapper()
            made.data = self.data
            return made

    host = Wrapper()
    host.data = inner(ids=np.ones(1))
    assert isinstance((await aiogpu.upload(host))["ids"], aiogpu.Array)
    assert type(host["ids"]) is np.ndarray


async def test_a_dict_whose_items_are_its_attributes(xp):
    class Items(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    given = Items(x=np.ones(2))
    made = await aiogpu.upload(given)
    assert made.x is made["x"] and isinstance(made.x, xp.ndarray)
    assert type(given.x) is np.ndarray


async def test_a_structure_is_one_launch(xp):
    def spoil(out):
        raise KeyError

    x, y = xp.ones(4), xp.ones(4)
    with Latch():
        both = aiogpu.download([x, y])
        assert not both.done()
    assert np.sum(await both) == 8
    aiogpu.launch(spoil, out=x)
    with pytest.raises(KeyError):
        await aiogpu.download([x, y])


async def test_dlpack_in_host_memory():
    for size in (4, 1 << 20):
        source = np.ones(size)
        delay(SLOW)
        queued = aiogpu.upload(Foreign(source))
        source[:] = 2  # the other library knows nothing of our flags
        x = await queued
        await aiogpu.download(x, out=Foreign(source))
        assert (source == 1).all()
    assert (await aiogpu.download(await aiogpu.copy(Foreign(np.arange(3))))).tolist() == [0, 1, 2]
    assert (await aiogpu.download(Foreign(np.arange(3)))).tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="cannot be shared through DLPack"):
        aiogpu.upload(Foreign(np.array(["text"])))


async def test_dlpack_in_device_memory(xp):
    x, y = xp.zeros(4), xp.zeros(4)
    delay(SLOW)
    x.fill(1.0)
    aiogpu.copy(Foreign(x), out=Foreign(y))
    aiogpu.upload(np.full(4, 2.0), out=Foreign(x))
    seen = await aiogpu.download([Foreign(x), Foreign(y), await aiogpu.upload(Foreign(y))])
    assert [array.sum() for array in seen] == [8, 4, 4]


async def test_a_finished_transfer_keeps_none_of_its_sources():
    source = np.ones(4)
    kept, queued = weakref.ref(source), aiogpu.upload({"a": Foreign(source), "b": source})
    del source
    await queued
    aiogpu.memory(), gc.collect()
    assert kept() is None


@aiogpu.kernel
def add(pair):
    i = aiogpu.lang.index()
    pair.left[i] += pair.right[i]


async def test_a_kernel_takes_dlpack(xp):
    x, y = xp.zeros(4), xp.zeros(4)
    await add(Pair(x, y))
    delay(SLOW)
    y.fill(1.0)
    for _ in range(40):
        add(Pair(Foreign(x), Foreign(y)))
    assert (await aiogpu.download(x)).tolist() == [40] * 4
    if aiogpu.backend() == "cuda":
        with pytest.raises(TypeError, match=r"in host memory.*upload"):
            add(Pair(x, Foreign(np.ones(4))))
