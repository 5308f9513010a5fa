// What generated kernels are written in terms of. It needs no header, so NVRTC alone compiles it.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define INLINE static __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < WIDTH; lane++)
#define EACH_OF(count) _Pragma("unroll") for (int turn = 0; turn < count; turn++)
#define SEVERAL_AT_ONCE _Pragma("unroll 4")  // lets a loop's loads wait for memory together

template <int PLACES, int NUMBERS> struct Arguments {
    void* places[PLACES];
    i64 numbers[NUMBERS];
};

// Where one launch does the work of COUNT, the arguments of the one that a block belongs to, and its number in that.
// The last COUNT numbers are their first blocks.
struct Share {
    void* const* places;
    const i64* numbers;
    u32 block;
};

template <int COUNT, int PLACES, int NUMBERS, typename All> INLINE Share share_of(const All& all, u32 block) {
    int low = 0, high = COUNT;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (all.numbers[COUNT * NUMBERS + middle] <= block) low = middle;
        else high = middle;
    }
    return {all.places + low * PLACES, all.numbers + low * NUMBERS, block - u32(all.numbers[COUNT * NUMBERS + low])};
}

// Adjacent elements, which move in accesses of up to 16 bytes.
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};

// Elements. Booleans are bytes in memory, and half precision is float in registers.

struct b8 { u8 bits; };
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

#ifdef __CUDA_ARCH__
INLINE float float_of_half(unsigned short bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
INLINE unsigned short half_of_float(float x) { unsigned short bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
#endif

template <typename T> INLINE T decode(T x) { return x; }
INLINE bool decode(b8 x) { return x.bits != 0; }
INLINE float decode(f16 x) { return float_of_half(x.bits); }
INLINE float decode(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

template <typename T> INLINE void encode(T& place, T x) { place = x; }
INLINE void encode(b8& place, bool x) { place.bits = x; }
INLINE void encode(f16& place, float x) { place.bits = half_of_float(x); }
INLINE void encode(bf16& place, float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(place.bits) : "f"(x));
#else
    u32 bits = __float_as_uint(x);
    place.bits = x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

template <typename Half> INLINE float rounded(float x) { Half narrow; encode(narrow, x); return decode(narrow); }
template <typename T> INLINE T from_word(i64 word) { T x; memcpy(&x, &word, sizeof x); return x; }

// The functions of the loop IR that are more than one operator. Integers wrap, and nothing traps.

template <typename T> INLINE T greater(T x, T y) { return x != x || x > y ? x : y; }
template <typename T> INLINE T greatest_so_far(T x, T y) { return greater(x, y); }
#if __CUDA_ARCH__ >= 800
// One instruction for three. Between zeros of both signs it may choose otherwise, as a reduction's order may anyway.
INLINE float greatest_so_far(float x, float y) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
#endif
template <typename T> INLINE T lesser(T x, T y) { return x != x || x < y ? x : y; }
template <typename T> INLINE bool is_minus_one(T x) { return x < 0 && x == T(-1); }
template <typename T> INLINE T quotient(T x, T y) { return y == 0 ? T(0) : is_minus_one(y) ? T(0 - u64(x)) : T(x / y); }
template <typename T> INLINE T remainder_of(T x, T y) { return y == 0 || is_minus_one(y) ? T(0) : T(x % y); }
template <typename T> INLINE T shift_left(T x, T y) { return u64(y) < 8 * sizeof(T) ? T(u64(x) << y) : T(0); }
template <typename T> INLINE T shift_right(T x, T y) { return u64(y) < 8 * sizeof(T) ? T(x >> y) : T(x < 0 ? -1 : 0); }

template <typename T, typename Float> INLINE T truncated(Float x) {
    const u64 limit = u64(1) << (8 * sizeof(T) - 1);
    return x > -Float(limit) && x < Float(limit) ? T(i64(x)) : T(limit);
}

INLINE i64 philox(i64 seed, i64 counter) {
    u32 key = u32(seed), left = u32(counter), right = u32(u64(counter) >> 32);
    for (int round = 0; round < PHILOX_ROUNDS; round++) {
        u64 wide = u64(left) * PHILOX_MULTIPLIER;
        left = u32(wide >> 32) ^ key ^ right;
        right = u32(wide);
        key += PHILOX_INCREMENT;
    }
    return i64(u64(right) << 32 | left);
}

// Checks. The first failure stays on record until the host has read it, and no state is written meanwhile.

struct Status {
    u64 check;
    i64 value;
    i64 call_failed;
    volatile i64* alarm;  // in the host's memory, where a call can look at it for free
};

INLINE void fail(Status* status, i64 check, i64 value) {
    status->call_failed = 1;
    if (atomicCAS(&status->check, u64(0), u64(check)) == 0) {
        status->value = value;
        *status->alarm = 1;
    }
}

// Copies between a call's buffers and their places in the scratch memory. Each block takes BYTES of one row.

struct CopyRow {
    u8* address;
    i64 offset, bytes, first_block;
};

// Moves whole units, and gives the number of bytes that they make.
template <typename Unit> INLINE int copy_units(u8* target, const u8* source, int bytes) {
    const int units = bytes / sizeof(Unit);
    for (int unit = threadIdx.x; unit < units; unit += BLOCK) ((Unit*)target)[unit] = ((const Unit*)source)[unit];
    return units * sizeof(Unit);
}

template <int BYTES> INLINE void copy_rows(const CopyRow* rows, int count, u8* scratch, bool inward) {
    int low = 0, high = count;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (rows[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    const CopyRow row = rows[low];
    const i64 start = (blockIdx.x - row.first_block) * BYTES;
    u8* const target = (inward ? scratch + row.offset : row.address) + start;
    const u8* const source = (inward ? row.address : scratch + row.offset) + start;
    const int bytes = lesser(row.bytes - start, i64(BYTES)), skew = (u64(target) | u64(source)) % 16;
    const int done = skew == 0     ? copy_units<Pack<u32, 4>>(target, source, bytes)
                     : skew % 4 == 0 ? copy_units<u32>(target, source, bytes)
                                     : 0;
    copy_units<u8>(target + done, source + done, bytes - done);
}

// Work among threads.

template <typename T> INLINE void add_atomically(T* place, T x) { atomicAdd(place, x); }
INLINE void add_atomically(i64* place, i64 x) { atomicAdd((u64*)place, u64(x)); }

template <typename T, int N> INLINE void add_atomically(T* place, const Pack<T, N>& x) {
    for (int lane = 0; lane < N; lane++) add_atomically(place + lane, x.at[lane]);
}

#if __CUDA_ARCH__ >= 900
INLINE void add_atomically(float* place, const Pack<float, 4>& x) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :: "l"(__cvta_generic_to_global(place)), "f"(x.at[0]), "f"(x.at[1]), "f"(x.at[2]), "f"(x.at[3]) : "memory");
}
#endif

// Shared memory is scarce, so all reductions of one type take turns with the same.
template <typename T, int THREADS> INLINE T* one_for_each_thread() { __shared__ T values[THREADS]; return values; }

template <int TEAM, int SPACING, typename T, typename Combine> INLINE T within_warp(T x, Combine combine) {
    _Pragma("unroll") for (int distance = SPACING; distance < WARP && distance < TEAM * SPACING; distance *= 2) {
        T other = T(__shfl_xor_sync(0xFFFFFFFF, +x, distance));
        x = threadIdx.x & distance ? combine(other, x) : combine(x, other);
    }
    return x;
}

// Combines, in a fixed order, the values of TEAM threads that lie SPACING apart. Teams lie within a warp or fill whole
// ones, and every thread of the block must come here. Unless it is FOR_ALL, only a team's first thread gets the result.
template <int TEAM, int SPACING, int THREADS, bool FOR_ALL, typename T, typename Combine>
INLINE T across_team(T x, Combine combine) {
    constexpr int SPAN = TEAM * SPACING, STEP = SPACING > WARP ? SPACING : WARP;
    x = within_warp<TEAM, SPACING>(x, combine);
    if constexpr (SPAN > WARP) {
        T* partial = one_for_each_thread<T, THREADS>() + threadIdx.x / SPAN * SPAN + threadIdx.x % SPACING;
        const int own = threadIdx.x % SPAN / STEP;
        if (threadIdx.x % STEP < SPACING) partial[own * SPACING] = x;
        __syncthreads();
        if constexpr (SPACING == 1 && TEAM == WARP * WARP) {
            x = within_warp<WARP, 1>(partial[threadIdx.x % WARP], combine);
        } else if (FOR_ALL || own == 0) {
            x = partial[0];
            for (int other = 1; other < SPAN / STEP; other++) x = combine(x, partial[other * SPACING]);
        }
        __syncthreads();
    }
    return x;
}

// One round of a stable merge sort of each row's indices: every index finds its place among the neighbouring run.
// Of each row's places, the target holds `count` from `first`.
template <typename T, bool DESCENDING>
INLINE void merge_runs(const T* keys, const i64* source, i64* target, i64 total, i64 length, i64 run, i64 first,
                       i64 count) {
    const i64 point = i64(blockIdx.x) * BLOCK + threadIdx.x;
    if (point >= total) return;
    const i64 place = point % length, row = point - place, own = place / run * run, other = ((place / run) ^ 1) * run;
    const i64 index = run == 1 ? place : source[point];
    const auto key = decode(keys[row + index]);
    const auto precedes = [](decltype(key) x, decltype(key) y) {
        return DESCENDING ? y < x || (x != x && y == y) : x < y || (y != y && x == x);
    };
    i64 low = other, high = lesser(other + run, length);
    while (low < high) {
        const i64 middle = (low + high) / 2;
        const auto rival = decode(keys[row + (run == 1 ? middle : source[row + middle])]);
        if (other < own ? !precedes(key, rival) : precedes(rival, key)) low = middle + 1;
        else high = middle;
    }
    const i64 rank = lesser(own, other) + (place - own) + (low - other) - first;
    if (rank >= 0 && rank < count) target[row / length * count + rank] = index;
}

// One stage of a counting sort that only makes equal keys adjacent, so no stage cares in which order its threads come.
// `counts` first says how often each key occurs, and then where its next place is. One more says how much is allotted.
template <int STAGE, int ALLOTTED> INLINE void group(const i64* keys, i32* order, i32* counts, i64 length, i64 targets) {
    const i64 point = i64(blockIdx.x) * BLOCK + threadIdx.x;
    if (STAGE == 0 && point <= targets) counts[point] = 0;
    if (STAGE == 1 && point < length) atomicAdd(counts + keys[point], 1);
    if (STAGE == 2 && point * ALLOTTED < targets) {
        const i64 first = point * ALLOTTED, end = lesser(first + ALLOTTED, targets);
        i32 total = 0;
        for (i64 key = first; key < end; key++) total += counts[key];
        i32 place = atomicAdd(counts + targets, total);
        for (i64 key = first; key < end; key++) {
            const i32 count = counts[key];
            counts[key] = place;
            place += count;
        }
    }
    if (STAGE == 3 && point < length) order[atomicAdd(counts + keys[point], 1)] = point;
}

// A tiled product of [batch, rows, depth] and [batch, depth, columns] at any strides, into row-major memory.
struct Product {
    i64 rows, depth, columns, left[3], right[3];
};

INLINE u64 multiply_add(u64 x, u64 y, u64 total) { return x * y + total; }
INLINE float multiply_add(float x, float y, float total) { return fmaf(x, y, total); }
INLINE double multiply_add(double x, double y, double total) { return fma(x, y, total); }

template <typename T, typename Sum, typename Out>
INLINE void multiply(const T* left, const T* right, Out* out, const Product p) {
    __shared__ Sum left_tile[TILE][TILE], right_tile[TILE][TILE];
    const i64 across = (p.columns + TILE - 1) / TILE, down = (p.rows + TILE - 1) / TILE;
    const int y = threadIdx.x / TILE, x = threadIdx.x % TILE;
    const i64 batch = blockIdx.x / (across * down);
    const i64 row = blockIdx.x / across % down * TILE + y, column = blockIdx.x % across * TILE + x;
    left += batch * p.left[0] + row * p.left[1];
    right += batch * p.right[0] + column * p.right[2];
    Sum total = 0;
    for (i64 start = 0; start < p.depth; start += TILE) {
        left_tile[y][x] = row < p.rows && start + x < p.depth ? Sum(decode(left[(start + x) * p.left[2]])) : Sum(0);
        right_tile[y][x] = column < p.columns && start + y < p.depth ? Sum(decode(right[(start + y) * p.right[1]])) : Sum(0);
        __syncthreads();
        Sum part = 0;
        for (int step = 0; step < TILE; step++) part = multiply_add(left_tile[y][step], right_tile[step][x], part);
        total += part;
        __syncthreads();
    }
    if (row < p.rows && column < p.columns) encode(out[(batch * p.rows + row) * p.columns + column], decltype(decode(*out))(total));
}
