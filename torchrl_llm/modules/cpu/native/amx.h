// Products on Intel's matrix units (AMX), which multiply bf16 factors and sum in fp32.
//
// An fp32 number is exactly the sum of three bf16 parts. Of the nine products of two numbers' parts, the six
// largest are summed. The others are below 2^-24 of the whole, which is fp32's own rounding.
#pragma once
#include "products.h"
#if defined(__AMX_BF16__) && defined(__AVX512F__)

// Tile registers 0 to 3 hold the 32 x 32 sums, 4 and 5 the left factor, and 6 and 7 the right one.
#define LOAD(tile, from) asm volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"(64L) : "memory")
#define STORE(tile, to) asm volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"(128L) : "memory")
#define ADD(sums, left, right) asm volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)

template <int PARTS> struct OnMatrixUnits {
  static constexpr Index ROWS = 32, COLUMNS = 32, STEP = 32, BYTES = 2 * PARTS;
  static constexpr Index DEPTH = 384, BLOCK_BYTES = 1000 << 10;
  // A register holds 16 x 16 pairs. For each step of the depth, there are two registers' worth of each part.
  static constexpr Index HALF = 256, PART = 2 * HALF;
  const float* band;

  OnMatrixUnits() {
    alignas(64) uint8_t shapes[64] = {1};
    for (int tile = 0; tile < 8; tile++) shapes[16 + 2 * tile] = 64, shapes[48 + tile] = 16;
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }

  ~OnMatrixUnits() { asm volatile("tilerelease"); }

  // Entries k and k + 16 of the depth make a pair, in both factors.
  static INLINE void split(Vector low, Vector high, float* to) {
    UNROLLED for (int part = 0; part < PARTS; part++) {
      uint32_t half = part == PARTS - 1 ? 0 : 0x8000;  // Nothing is left to round in the last part.
      Bits of_low = ((Bits)low + half) & 0xffff0000, of_high = ((Bits)high + half) & 0xffff0000;
      store(to + part * PART, (Vector)(of_low >> 16 | of_high));
      low -= (Vector)of_low, high -= (Vector)of_high;
    }
  }

  // Up to 32 x 32 entries as floats, in place if they are whole rows of floats, and else copied with zeros.
  static INLINE Strip square(const Tensor& matrix, Index top, Index rows, Index first, Index columns, float* copy) {
    bool is_whole = rows >= 32 && columns >= 32;
    if (is_whole && matrix.stride[1] == 1 && !matrix.is_bf16)
      return {matrix.floats() + matrix.at(top, first), matrix.stride[0]};
    if (!is_whole) memset(copy, 0, 32 * 32 * sizeof(float));
    pack(matrix, top, smaller(rows, STEP), first, smaller(columns, STEP), copy, 32);
    return {copy, 32};
  }

  void pack_left(const Tensor& left, Index top, Index rows, Index start, Index depth, float* to, Ahead& given) {
    alignas(64) float copy[32 * 32];
    Ahead ahead = given;
    band = to;
    for (Index done = 0; done < depth; done += STEP, to += PARTS * PART) {
      Strip from = square(left, top, rows, start + done, depth - done, copy);
      for (Index row = 0; row < 32; row++, from.data += from.row_stride) {
        ahead.fetch();
        split(load(from.data), load(from.data + 16), to + 16 * row);
      }
    }
    given = ahead;
  }

  void pack_right(const Tensor& right, Index start, Index depth, Index first, Index columns, float* to) {
    alignas(64) float copy[32 * 32];
    for (Index done = 0; done < depth; done += STEP, to += PARTS * PART) {
      Strip from = square(right, start + done, depth - done, first, columns, copy);
      for (Index row = 0; row < 16; row++, from.data += from.row_stride)
        for (Index half = 0; half < (columns > 16 ? 2 : 1); half++) {
          const float* low = from.data + 16 * half;
          split(load(low), load(low + 16 * from.row_stride), to + half * HALF + 16 * row);
        }
    }
  }

  void multiply(const float* right, Index, Index depth, Index columns, float* sums, Ahead& given) {
    bool is_wide = columns > 16;
    const float* left = band;
    Ahead ahead = given;
    // A part of -1 is the one that is loaded already.
    auto add = [&](int of_left, int of_right) __attribute__((always_inline)) {
      if (of_left >= 0) LOAD(4, left + of_left * PART);
      if (of_right >= 0) LOAD(6, right + of_right * PART);
      ADD(0, 4, 6);
      if (is_wide) {
        if (of_right >= 0) LOAD(7, right + of_right * PART + HALF);
        ADD(1, 4, 7);
      }
      if (of_left >= 0) LOAD(5, left + of_left * PART + HALF);
      ADD(2, 5, 6);
      if (is_wide) ADD(3, 5, 7);
      UNROLLED for (int line = 0; line < 6; line++) ahead.fetch();
    };
    asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
    for (; depth > 0; depth -= STEP, left += PARTS * PART, right += PARTS * PART) {
      if (PARTS == 1) add(0, 0);
      else add(2, 0), add(1, -1), add(-1, 1), add(0, -1), add(-1, 2), add(-1, 0);
    }
    STORE(0, sums);
    STORE(1, sums + 16);
    STORE(2, sums + 16 * COLUMNS);
    STORE(3, sums + 16 * COLUMNS + 16);
    given = ahead;
  }
};

KERNEL void multiply_on_amx(const Tensor& left, const Tensor& right, const Tensor& out, int adds) {
  if (left.is_bf16 && right.is_bf16) multiply_with<OnMatrixUnits<1>>(left, right, out, adds);
  else multiply_with<OnMatrixUnits<3>>(left, right, out, adds);
}
#endif
