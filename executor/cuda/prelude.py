"""The CUDA C++ that starts every kernel. It includes no header, so NVRTC alone compiles it, and quickly."""

THREADS = 256
"""The size of every block."""
PARTIAL_BYTES = 16
"""The room for one block's share of one reduction."""

PRELUDE = (
    f"#define THREADS {THREADS}\n#define PARTIAL_BYTES {PARTIAL_BYTES}\n"
    + r"""
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
#define INLINE __device__ __forceinline__

#ifdef __CUDACC__
INLINE float from_half(u16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE u16 to_half(float x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE u16 to_half(double x) { u16 y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(x)); return y; }
#endif

template <class To, class From> INLINE To bit_cast(From x) { To y; memcpy(&y, &x, sizeof y); return y; }

INLINE float from_bfloat(u16 x) { return bit_cast<float>((u32)x << 16); }
INLINE u16 to_bfloat(float x) {
  u32 bits = bit_cast<u32>(x);
  return (x != x ? bits | 1 << 22 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE u16 to_bfloat(double x) {  // the float keeps a trace of the lost bits, so that rounding it again is exact
  u64 bits = bit_cast<u64>(x), lost = (1 << 29) - 1;
  return to_bfloat((float)bit_cast<double>(bits & lost ? (bits & ~lost) | (lost + 1) : bits));
}

// Loops, fastest first, and where they put each of N operands.
template <int R, int N> struct Space {
  i64 count, rank;
  struct { i64 size; u64 inverse; i64 stride[N]; } loop[R];

  INLINE void locate(const i64 (&from)[N], i64 i, i64 (&to)[N]) const {
#pragma unroll
    for (int n = 0; n < N; ++n) to[n] = from[n];
#pragma unroll
    for (int a = 0; a < R; ++a) {
      i64 position = i;
      if (a + 1 < rank) {  // inverse is 2^64 / size, rounded up: the quotient is exact or one too large
        i = __umul64hi(position, loop[a].inverse);
        position -= i * loop[a].size;
        if (position < 0) { position += loop[a].size; --i; }
      }
#pragma unroll
      for (int n = 0; n < N; ++n) to[n] += position * loop[a].stride[n];
      if (a + 1 >= rank) break;
    }
  }
};

// The value that the thread with the number `threadIdx.x ^ distance` holds. All threads of a block must call it.
template <class T> INLINE T exchange(T value, int distance) {
  constexpr int WORDS = (sizeof(T) + 3) / 4;
  __shared__ u32 board[WORDS][THREADS];
  u32 words[WORDS] = {};
  memcpy(words, &value, sizeof value);
  if (distance < 32) {
    for (int w = 0; w < WORDS; ++w) words[w] = __shfl_xor_sync(0xffffffff, words[w], distance);
  } else {
    for (int w = 0; w < WORDS; ++w) board[w][threadIdx.x] = words[w];
    __syncthreads();
    for (int w = 0; w < WORDS; ++w) words[w] = board[w][threadIdx.x ^ distance];
    __syncthreads();
  }
  memcpy(&value, words, sizeof value);
  return value;
}

template <class T> struct Found { T value; i64 index; };

// Whether a is the better of the two: NaN wins, then `beats`, then the first. An index of -1 stands for nothing.
template <class T> INLINE bool better(Found<T> a, Found<T> b, bool beats) {
  if (a.index < 0 || b.index < 0) return b.index < 0;
  const bool a_nan = a.value != a.value, b_nan = b.value != b.value;
  if (a_nan != b_nan) return a_nan;
  return a_nan || a.value == b.value ? a.index < b.index : beats;
}

template <class U> INLINE U power(U x, u64 n) {
  U y = 1;
  for (; n; n >>= 1, x *= x) if (n & 1) y *= x;
  return y;
}

// Replaces the T at `address` by `change` of it, atomically. W is the word that holds it: u32 or u64.
template <class T, class W, class F> INLINE void update(i64 address, F change) {
  W* word = (W*)(address & -(i64)sizeof(W));
  const int shift = 8 * (address & (sizeof(W) - 1));
  const W mask = ~(W)0 >> 8 * (sizeof(W) - sizeof(T));
  for (W seen = *word;;) {
    const T changed = change(bit_cast<T>(seen >> shift));
    W bits = 0;
    memcpy(&bits, &changed, sizeof changed);
    const W found = atomicCAS(word, seen, seen & ~(mask << shift) | bits << shift);
    if (found == seen) return;
    seen = found;
  }
}

// Tells the host of an index out of range, unless an earlier op has: see `Mailbox`.
INLINE void report(i64 mailbox, i64 site, int axis, i64 index, i64 size) {
  volatile i64* box = (volatile i64*)mailbox;
  if (box[0] == 0 || box[0] == site) { box[1 + 2 * axis] = index; box[2 + 2 * axis] = size + 1; box[0] = site; }
}
"""
)
