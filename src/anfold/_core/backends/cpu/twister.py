"""Draws a mask of bools from a Mersenne Twister (MT19937) that another library owns, in vector code.

The twister is a sequence of 32-bit words, each made from three earlier ones. Its state is the latest block of 624 words
and how many of them are used up. A word is scrambled ("tempered") when it is drawn. An element of the mask takes two
words, the first as the high half, and is true if the low 53 bits, read as a fraction, are below the share to keep.

One thread does it all. Most of the time goes into making the words, which every further thread would have to repeat.
"""

import ctypes
import functools
import math

from anfold._core.backends.cpu.builder import I8, I32, I64, POINTER, VOID, Function, Module, Register, Variable
from anfold._core.backends.cpu.machine_code import Library, load_modules, new_module
from anfold._core.backends.cpu.target import host
from anfold._core.runtime.backend import Twister

BLOCK = 624  # words
MIDDLE = 397  # a new word depends on the oldest word of the block, on the next, and on the one this far after it
TWIST = 0x9908B0DF
FRACTION_BITS = 53
LANES = 16  # which divides a block
BLOCKS_AT_ONCE = 6  # are made before they are drawn from, and stay in the first cache meanwhile
WORDS = I32.times(LANES)


def draw_mask(twister: Twister, address: int, count: int, keep: float) -> None:
    """Write `count` bools at `address`, each true with probability `keep`, and advance the twister.

    The lock is taken and released within one native call, so neither another thread nor Ctrl-C can come between.
    """
    _DRAW(_library().addresses[0])(*twister, address, count, math.ceil(keep * 2**FRACTION_BITS))


_DRAW = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)


@functools.cache
def _library() -> Library:
    return load_modules(["twister"], _generate, ["draw"])[0]


def _generate(_: str) -> Module:
    module = new_module(host)
    function = module.function("draw", VOID, [*[POINTER] * 5, I64, I64])
    lock, block, used, left, mask, count, limit = function.parameters
    words = function.reserve(I32, (1 + BLOCKS_AT_ONCE) * BLOCK + 2 * LANES)  # the last draw may read past the blocks
    function.call("pthread_mutex_lock", I32, lock)
    _copy_block(block, words)
    position, done = Variable(BLOCK + 1 - left.load(I32).convert("sext", I64)), Variable(function.word(0))
    with function.when(count > 0):
        with function.repeat() as again:
            wanted = count - done.get()
            new_words = ((position.get() + wanted * 2 - 1) // BLOCK).at_most(BLOCKS_AT_ONCE) * BLOCK
            _extend(function, words, new_words)
            drawn = ((new_words + BLOCK - position.get()) // 2).at_most(wanted)
            _compare(function, words.at(I32, position.get()), mask.at(I8, done.get()), drawn, limit)
            _copy_block(words.at(I32, new_words), words)
            position.set(position.get() + drawn * 2 - new_words)
            done.set(done.get() + drawn)
            again.set(done.get() < count)
        _copy_block(words, block)
        used.store(position.get().convert("trunc", I32))
        left.store((BLOCK + 1 - position.get()).convert("trunc", I32))
    function.call("pthread_mutex_unlock", I32, lock)
    return module


def _copy_block(source: Register, target: Register) -> None:
    with source.function.loop(0, BLOCK, LANES) as start:
        target.at(I32, start).store(source.at(I32, start).load(WORDS))


def _extend(function: Function, words: Register, count: Register) -> None:
    """Continue the block at `words` by `count` words."""

    def vector_at(start: Register, offset: int) -> Register:
        # Loading across two vectors that were just stored would stall, so this loads both and picks the lanes.
        whole, rest = divmod(offset, LANES)
        low, high = (words.at(I32, start + (whole + step) * LANES).load(WORDS) for step in range(2))
        return low.shuffle(high, range(rest, rest + LANES))

    with function.loop(0, count, LANES) as start:
        following = vector_at(start, 1)
        joined = (vector_at(start, 0) & 0x80000000) | (following & 0x7FFFFFFF)
        even = vector_at(start, MIDDLE) ^ joined.shift_down(1)
        words.at(I32, start + BLOCK).store((following & 1).ne(0).select(even ^ TWIST, even))


def _compare(function: Function, words: Register, mask: Register, count: Register, limit: Register) -> None:
    """Write `count` elements of the mask, from twice as many words."""

    def kept(start: Register) -> Register:
        word = words.at(I32, start * 2).load(I32.times(2 * LANES))
        word = word ^ word.shift_down(11)
        word = word ^ ((word << 7) & 0x9D2C5680)
        word = word ^ ((word << 15) & 0xEFC60000)
        word = word ^ word.shift_down(18)
        swapped = word.shuffle(word, [lane ^ 1 for lane in range(2 * LANES)])  # memory holds a number's low half first
        numbers = function.emit(I64.times(LANES), f"bitcast {swapped} to {I64.times(LANES)}")
        return ((numbers & ((1 << FRACTION_BITS) - 1)) < limit).convert("zext", I8)

    whole = count & -LANES
    with function.loop(0, whole, LANES) as start:
        mask.at(I8, start).store(kept(start))
    mask.at(I8, whole).store_first(count - whole, kept(whole))
