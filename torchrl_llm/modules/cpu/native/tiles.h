// The pieces of a matrix product on vectors. Attention is made of them too.
#pragma once
#include "vectors.h"

// A tile of the result is summed in registers: so many rows, by up to so many vectors.
constexpr Index STRIP = LANES == 16 ? 8 : 4, TILE_VECTORS = 3, TILE = TILE_VECTORS * LANES;

// `STRIP` rows of a left factor. Their entries are read one by one, so they may lie in any order.
struct Strip {
  const float* data;
  Index row_stride, step;
};

// A block of a matrix to fetch from memory, two lines at a time, while an earlier block is multiplied.
struct Ahead {
  const char* data = nullptr;
  Index rows = 0, stride = 0, bytes = 0, done = 0;

  static Ahead of(const Tensor& matrix, Index top, Index height, Index first, Index width) {
    height = smaller(height, matrix.size[0] - top), width = smaller(width, matrix.size[1] - first);
    if (height <= 0 || width <= 0) return {};
    Index size = matrix.address(1) - matrix.data;
    const char* data = matrix.address(matrix.at(top, first));
    if (matrix.stride[1] == 1) return {data, height, matrix.stride[0] * size, width * size};
    return {data, width, matrix.stride[1] * size, height * size};
  }

  INLINE void fetch() {
    __builtin_prefetch(data + done, 0, 2), __builtin_prefetch(data + done + 64, 0, 2);
    if ((done += 128) >= bytes) done = 0, data += stride, rows--;
  }
};

template <int VECTORS, bool PAIRS>
INLINE void multiply_tile(Strip left, const float* right, Index right_stride, Index depth, float* out,
                          Index out_stride, bool adds, Ahead& given) {
  Vector sums[STRIP][VECTORS] = {};
  Ahead ahead = given;
  auto step = [&]() __attribute__((always_inline)) {
    Vector columns[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) columns[v] = load(right + v * LANES);
    UNROLLED for (int row = 0; row < STRIP; row++) {
      Vector entry = all(left.data[row * left.row_stride]);
      UNROLLED for (int v = 0; v < VECTORS; v++) sums[row][v] =
          add_product<PAIRS>(sums[row][v], entry, columns[v]);
    }
    left.data += left.step, right += right_stride;
  };
  for (; depth >= 4; depth -= 4) {
    if (ahead.rows > 0) ahead.fetch();
    step(), step(), step(), step();
  }
  given = ahead;
  for (; depth > 0; depth--) step();
  UNROLLED for (int row = 0; row < STRIP; row++) UNROLLED for (int v = 0; v < VECTORS; v++) {
    float* to = out + row * out_stride + v * LANES;
    store(to, adds ? sums[row][v] + load(to) : sums[row][v]);
  }
}

// The common strides are made constants, which spares a fifth of the instructions.
template <int VECTORS, bool PAIRS>
__attribute__((noinline)) void multiply_any_tile(Strip left, const float* right, Index right_stride,
                                                 Index depth, float* out, Index out_stride, bool adds,
                                                 Ahead& ahead) {
  constexpr Index PACKED = VECTORS * LANES;
  if (right_stride == PACKED && left.step == 1)
    multiply_tile<VECTORS, PAIRS>({left.data, left.row_stride, 1}, right, PACKED, depth, out, out_stride,
                                  adds, ahead);
  else if (right_stride == PACKED && left.row_stride == 1 && left.step == 16)
    multiply_tile<VECTORS, PAIRS>({left.data, 1, 16}, right, PACKED, depth, out, out_stride, adds, ahead);
  else
    multiply_tile<VECTORS, PAIRS>(left, right, right_stride, depth, out, out_stride, adds, ahead);
}

// Write or add `[STRIP, depth]` x `[depth, columns]` to `out`. `columns` is rounded up to whole vectors.
template <bool PAIRS = false>
INLINE void multiply_strip(Strip left, const float* right, Index right_stride, Index depth, Index columns,
                           float* out, Index out_stride, bool adds, Ahead& ahead) {
  for (Index vectors; columns > 0;
       columns -= vectors * LANES, right += vectors * LANES, out += vectors * LANES) {
    // Two tiles of two vectors are faster than one of three and one of one.
    vectors = parts_of(columns, LANES) == 4 ? 2 : smaller(TILE_VECTORS, parts_of(columns, LANES));
    auto multiply = vectors == 3   ? multiply_any_tile<3, PAIRS>
                    : vectors == 2 ? multiply_any_tile<2, PAIRS>
                                   : multiply_any_tile<1, PAIRS>;
    multiply(left, right, right_stride, depth, out, out_stride, adds, ahead);
  }
}

// Copy a block of a matrix, one of whose strides is 1, to rows of floats. Zeros fill up their last vector.
static void pack(const Tensor matrix, Index top, Index rows, Index first, Index columns, float* to,
                 Index stride) {
  if (matrix.stride[1] == 1) {
    for (Index row = 0; row < rows; row++)
      for (Index column = 0; column < columns; column += LANES)
        store(to + row * stride + column,
              matrix.read(matrix.at(top + row, first + column), columns - column));
    return;
  }
  for (Index column = 0; column < columns; column += LANES)
    for (Index row = 0; row < rows; row += LANES) {
      Vector square[LANES];
      if (!matrix.is_bf16 && row + LANES <= rows && column + LANES <= columns) {
        const float* from = matrix.floats() + matrix.at(top + row, first + column);
        UNROLLED for (int lane = 0; lane < LANES; lane++) square[lane] = load(from + lane * matrix.stride[1]);
        transpose(square);
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            store(to + (row + lane) * stride + column, square[lane]);
        continue;
      }
      for (int lane = 0; lane < LANES; lane++)
        square[lane] = matrix.read(matrix.at(top + row, first + column + lane),
                                   column + lane < columns ? rows - row : 0);
      transpose(square);
      for (int lane = 0; lane < smaller<Index>(LANES, rows - row); lane++)
        store(to + (row + lane) * stride + column, square[lane]);
    }
}

// The same for a matrix in bf16 whose rows are contiguous, with each two rows paired. `top` and `rows` count
// pairs.
static void pack_pairs(const Tensor matrix, Index top, Index rows, Index first, Index columns, float* to,
                       Index stride) {
  for (Index row = 0; row < rows; row++) {
    Index even = 2 * (top + row);
    for (Index column = 0; column < columns; column += LANES) {
      Index entry = matrix.at(even, first + column), left = columns - column;
      Bits odd = even + 1 < matrix.size[0] ? (Bits)matrix.read(entry + matrix.at(1), left) : Bits{};
      store(to + row * stride + column, (Vector)((Bits)matrix.read(entry, left) >> 16 | odd));
    }
  }
}
