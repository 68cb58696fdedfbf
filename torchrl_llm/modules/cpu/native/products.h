// A matrix product of any size. An "engine" packs the factors and multiplies tiles, and this cuts the work.
//
// A task packs a block of the right factor, which stays in the cache, and streams bands of the left one past it.
#pragma once
#include "tiles.h"

struct OnVectors {
  // A tile's size. Depths are padded to a multiple of `STEP`, and a packed entry takes so many bytes.
  static constexpr Index ROWS = 16, COLUMNS = TILE, STEP = 16, BYTES = 4;
  static constexpr Index DEPTH = 384, BLOCK_BYTES = 384 << 10;
  Strip band;

  void pack_left(const Tensor& left, Index top, Index rows, Index start, Index depth, float* to, Ahead&) {
    if (left.stride[1] == 1 && !left.is_bf16 && rows == ROWS) {
      band = {left.floats() + left.at(top, start), left.stride[0], 1};
    } else {
      pack(left.transposed(), start, depth, top, rows, to, ROWS);
      band = {to, 1, ROWS};
    }
  }

  void pack_right(const Tensor& right, Index start, Index depth, Index first, Index columns, float* to) {
    pack(right, start, depth, first, columns, to, stride_of(columns));
  }

  void multiply(const float* right, Index rows, Index depth, Index columns, float* sums, Ahead& ahead) {
    for (Index row = 0; row < rows; row += STRIP) {
      Strip strip{band.data + row * band.row_stride, band.row_stride, band.step};
      multiply_strip(strip, right, stride_of(columns), depth, columns, sums + row * COLUMNS, COLUMNS, false, ahead);
    }
  }

  static Index stride_of(Index columns) { return rounded_up(columns, LANES); }
};

// Write or add `[rows, columns]` sums, of which there are at most 48 x 48, to a block of `out`.
static void deliver(float* sums, Index stride, Tensor out, Index top, Index rows, Index first, Index columns,
                    bool adds) {
  alignas(64) float turned[48 * 48];
  if (out.stride[1] != 1) {
    pack({(char*)sums, false, {}, {1, stride}}, 0, columns, 0, rows, turned, 48);
    return deliver(turned, 48, {out.data, false, {}, {out.stride[1], 1}}, first, columns, top, rows, adds);
  }
  for (Index row = 0; row < rows; row++)
    for (Index column = 0; column < columns; column += LANES) {
      Index entry = out.at(top + row, first + column), left = columns - column;
      Vector own = load(sums + row * stride + column);
      out.write(entry, adds ? own + out.read(entry, left) : own, left);
    }
}

// `count` cut into equal parts of at most about `most`, in multiples of `step`.
INLINE Index even_part(Index count, Index most, Index step) {
  return rounded_up(parts_of(count, parts_of(count, larger(step, most / step * step))), step);
}

constexpr Index FEW_ROWS = 96, MOST_DEPTH = 2048;

template <class Engine> void multiply_with(Tensor left, Tensor right, Tensor out, bool adds) {
  constexpr Index ROWS = Engine::ROWS, COLUMNS = Engine::COLUMNS, CAPACITY = Engine::BLOCK_BYTES / Engine::BYTES;
  static_assert(Engine::BLOCK_BYTES + ROWS * MOST_DEPTH * Engine::BYTES <= 4 * ROOM);
  // With few rows, the weights become the left factor. They are then read once, in order, and never transposed.
  bool is_few = out.size[0] <= FEW_ROWS && right.stride[0] == 1;
  if (is_few) {
    Tensor states = left.transposed();
    left = right.transposed(), right = states, out = out.transposed();
  }
  Index height = out.size[0], width = out.size[1], inner = left.size[1];
  Index most = is_few ? smaller(MOST_DEPTH, CAPACITY / rounded_up(width, COLUMNS)) : Engine::DEPTH;
  Index depth = even_part(inner, most, Engine::STEP), wide = even_part(width, CAPACITY / depth, COLUMNS);
  Index across = parts_of(width, wide), down = is_few ? 2 * threads() : 1;
  while (across * down < 4 * threads() && across * down % threads()) down++;
  Index tall = even_part(height, smaller<Index>(parts_of(height, down) + ROWS - 1, 4096), ROWS);

  in_parallel(across * parts_of(height, tall), [&](Index task) {
    Engine engine;
    float *block = room(), *band = block + Engine::BLOCK_BYTES / 4;
    alignas(64) float sums[ROWS * COLUMNS];
    auto panel = [&](Index column) { return block + column * depth * Engine::BYTES / 4; };
    Index first = task % across * wide, columns = smaller(wide, width - first);
    Index begin = task / across * tall, end = smaller(begin + tall, height);
    for (Index start = 0; start < inner; start += depth) {
      Index deep = smaller(depth, inner - start);
      for (Index column = 0; column < columns; column += COLUMNS)
        engine.pack_right(right, start, deep, first + column, smaller(COLUMNS, columns - column), panel(column));
      Ahead next_block = Ahead::of(right, start + depth, depth, first, columns);
      for (Index top = begin; top < end; top += ROWS) {
        Index rows = smaller(ROWS, end - top);
        Ahead next_band = top + ROWS < end ? Ahead::of(left, top + ROWS, ROWS, start, deep)
                                           : Ahead::of(left, begin, ROWS, start + depth, depth);
        Ahead results = is_few ? Ahead{} : Ahead::of(out, top, rows, first, columns);
        engine.pack_left(left, top, rows, start, deep, band, is_few ? next_band : results);
        for (Index column = 0; column < columns; column += COLUMNS) {
          Index count = smaller(COLUMNS, columns - column);
          Ahead& ahead = results.rows > 0 ? results : next_band.rows > 0 || end - top > 8 * ROWS ? next_band : next_block;
          engine.multiply(panel(column), rows, deep, count, sums, ahead);
          deliver(sums, COLUMNS, out, top, rows, first + column, count, adds || start);
        }
      }
    }
  });
}

// `out` is in fp32. No size is 0, and each matrix has a stride of 1.
KERNEL void multiply(const Tensor& left, const Tensor& right, const Tensor& out, int adds) {
  multiply_with<OnVectors>(left, right, out, adds);
}
