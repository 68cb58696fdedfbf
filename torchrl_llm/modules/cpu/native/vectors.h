// What all kernels share: tensors as Python describes them, vectors of floats, and torch's threads.
//
// Vectors are the compiler's own, so one source serves AVX-512, AVX2, SSE and NEON. A tensor may be in bf16,
// but all sums are in fp32.
#pragma once
#include <stdint.h>
#include <string.h>

#define KERNEL extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define EACH_LANE(F) \
  F(0), F(1), F(2), F(3), F(4), F(5), F(6), F(7), F(8), F(9), F(10), F(11), F(12), F(13), F(14), F(15)
#elif defined(__AVX__)
#define LANES 8
#define EACH_LANE(F) F(0), F(1), F(2), F(3), F(4), F(5), F(6), F(7)
#else
#define LANES 4
#define EACH_LANE(F) F(0), F(1), F(2), F(3)
#endif

typedef int64_t Index;
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

constexpr float INFINITE = __builtin_inff();

template <class T>
INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}
template <class T>
INLINE T larger(T a, T b) {
  return a > b ? a : b;
}
constexpr Index parts_of(Index count, Index size) { return (count + size - 1) / size; }
constexpr Index rounded_up(Index count, Index size) { return parts_of(count, size) * size; }

// The size of equal parts of `count`, in multiples of `step`, that are at most `most` or one step.
INLINE Index even_part(Index count, Index most, Index step) {
  return rounded_up(parts_of(count, parts_of(count, larger(step, most / step * step))), step);
}

INLINE void swap(Index& a, Index& b) {
  Index first = a;
  a = b, b = first;
}

#define SAME(lane) value
INLINE Vector all(float value) { return Vector{EACH_LANE(SAME)}; }

INLINE Vector load(const float* from) {
  Vector values;
  memcpy(&values, from, sizeof values);
  return values;
}

INLINE void store(float* to, Vector values) { memcpy(to, &values, sizeof values); }

// Some CPUs multiply bf16 numbers two to a lane, at twice the rate. Such a pair is moved around as one float.
#if defined(__AVX512BF16__)
constexpr bool HAS_PAIRS = true;
INLINE Vector add_pairs(Vector sums, Vector a, Vector b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool HAS_PAIRS = false;
Vector add_pairs(Vector sums, Vector a, Vector b);
#endif

template <bool PAIRS>
INLINE Vector add_product(Vector sums, Vector a, Vector b) {
  if constexpr (PAIRS) return add_pairs(sums, a, b);
  return sums + a * b;
}

// To the nearest bf16 number, with ties to even.
INLINE Vector rounded_to_bf16(Vector values) {
  Bits bits = (Bits)values;
  return values == values ? (Vector)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000)
                          : all(__builtin_nanf(""));
}

// Within two units of the last place. It is 0 below -87, and stops growing at 88. NaN stays NaN.
INLINE Vector exponential(Vector given) {
  const float shift = 0x1.8p23f;  // Adding this rounds to an integer, which lands in the lowest bits.
  Vector x = given > 88.0f ? all(88) : given;
  Vector shifted = x * 1.44269504f + shift, twos = shifted - shift;
  Vector rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // The logarithm of 2, in two parts.
  Vector series = all(1 / 5040.0f);
  const float factors[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
  UNROLLED for (float factor : factors) series = series * rest + factor;
  return given < -87.0f ? Vector{} : series * (Vector)(((Bits)shifted + 127) << 23);
}

// The lanes of the first or the second halves of two vectors, by turns.
#define FIRST(lane) lane / 2 + lane % 2 * LANES
#define SECOND(lane) FIRST(lane) + LANES / 2
#if defined(__clang__)
#define INTERLEAVE(a, b, HALF) __builtin_shufflevector(a, b, EACH_LANE(HALF))
#else
#define INTERLEAVE(a, b, HALF) __builtin_shuffle(a, b, Integers{EACH_LANE(HALF)})
#endif

INLINE float sum(Vector values) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) values =
      INTERLEAVE(values, values, FIRST) + INTERLEAVE(values, values, SECOND);
  return values[0];
}

INLINE float largest(Vector values) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) values =
      larger(INTERLEAVE(values, values, FIRST), INTERLEAVE(values, values, SECOND));
  return values[0];
}

// Lane i of the result is the sum of vector i. The vectors are used up.
INLINE Vector sums_of(Vector* square) {
  UNROLLED for (int round = 1; round <= __builtin_ctz(LANES); round++)
      UNROLLED for (int row = 0, half = LANES >> round; row < half; row++) {
    Vector a = square[row], b = square[row + half];
    square[row] = INTERLEAVE(a, b, FIRST) + INTERLEAVE(a, b, SECOND);
  }
  return square[0];
}

INLINE void transpose(Vector (&square)[LANES]) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
    Vector next[LANES];
    UNROLLED for (int row = 0; row < LANES / 2; row++) {
      next[2 * row] = INTERLEAVE(square[row], square[row + LANES / 2], FIRST);
      next[2 * row + 1] = INTERLEAVE(square[row], square[row + LANES / 2], SECOND);
    }
    UNROLLED for (int row = 0; row < LANES; row++) square[row] = next[row];
  }
}

// Up to four dimensions, with strides in entries. library.py fills it in.
struct Tensor {
  char* data;
  Index is_bf16, size[4], stride[4];

  Index at(Index a, Index b = 0, Index c = 0) const { return a * stride[0] + b * stride[1] + c * stride[2]; }
  char* address(Index entry) const { return data + entry * (is_bf16 ? 2 : 4); }
  float* floats() const { return (float*)data; }
  int32_t* integers() const { return (int32_t*)data; }

  // Consecutive entries. If fewer than a vector's are `left`, the other lanes are 0.
  INLINE Vector read(Index entry, Index left = LANES) const {
    if (__builtin_expect(left < LANES, 0)) return read_few(entry, left);
    if (!is_bf16) return load(floats() + entry);
    Halves halves;
    memcpy(&halves, address(entry), sizeof halves);
#if LANES == 16  // GCC would make four instructions of this one.
    return (Vector)((Bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#else
    return (Vector)(__builtin_convertvector(halves, Bits) << 16);
#endif
  }

  INLINE void write(Index entry, Vector values, Index left = LANES) const {
    if (__builtin_expect(left < LANES, 0)) return write_few(entry, values, left);
    if (!is_bf16) return store(floats() + entry, values);
    Halves halves = __builtin_convertvector((Bits)rounded_to_bf16(values) >> 16, Halves);
    memcpy(address(entry), &halves, sizeof halves);
  }

  // What these values would be after they had been written and read again.
  INLINE Vector rounded(Vector values) const { return is_bf16 ? rounded_to_bf16(values) : values; }

  Tensor transposed() const { return {data, is_bf16, {size[1], size[0]}, {stride[1], stride[0]}}; }

 private:
  __attribute__((noinline)) Vector read_few(Index entry, Index count) const {
    char copy[sizeof(Vector)] = {};
    if (count > 0) memcpy(copy, address(entry), address(count) - data);
    return Tensor{copy, is_bf16}.read(0);
  }

  __attribute__((noinline)) void write_few(Index entry, Vector values, Index count) const {
    char copy[sizeof(Vector)];
    Tensor{copy, is_bf16}.write(0, values);
    if (count > 0) memcpy(address(entry), copy, address(count) - data);
  }
};

// From torch's stable C interface, so the kernels run on torch's own threads.
static int32_t (*parallel_for)(Index begin, Index end, Index grain, void (*)(Index, Index, void*), void*);
static int32_t (*count_threads)(uint32_t*);

KERNEL void use_threads(void* torch_parallel_for, void* torch_get_num_threads) {
  parallel_for = (decltype(parallel_for))torch_parallel_for;
  count_threads = (decltype(count_threads))torch_get_num_threads;
}

inline Index threads() {
  uint32_t count = 1;
  count_threads(&count);
  return count;
}

// Working memory of the calling thread, in floats.
constexpr Index ROOM = 3 << 17;
inline float* room() {
  alignas(64) static thread_local float floats[ROOM];
  return floats;
}

// Call `work(task)` for each task. A thread that is done takes the next, since cores differ in speed.
template <class Work>
void in_parallel(Index tasks, const Work& work) {
  struct Shared {
    const Work& work;
    Index tasks, next;
  } shared{work, tasks, 0};
  auto serve = [](Index, Index, void* context) {
    Shared& own = *(Shared*)context;
    for (Index task; (task = __atomic_fetch_add(&own.next, 1, __ATOMIC_RELAXED)) < own.tasks;) own.work(task);
  };
  parallel_for(0, smaller(tasks, threads()), 1, serve, &shared);
}

// Call `work(row)` for each row, in tasks that are worth a thread's while.
template <class Work>
void for_each_row(Index rows, Index width, const Work& work) {
  Index size = parts_of(1 << 14, larger<Index>(width, 1));
  in_parallel(parts_of(rows, size), [&](Index task) {
    for (Index row = task * size; row < smaller(rows, (task + 1) * size); row++) work(row);
  });
}
