// Matrix products of any size, in three forms: for a handful of rows, for up to `FEW_ROWS`, and for many.
#pragma once
#include "tiles.h"

constexpr Index HANDFUL = 20, FEW_ROWS = 96;

// For a handful of rows, each result is a sum along the lanes. A tile has so many weights' rows and states.
constexpr Index STREAMS = LANES == 16 ? 6 : 3, STATES = 4;

// `weights` has the rows of one tile. `states` are whole vectors, and the result is `[STATES, STREAMS]`.
template <bool IS_BF16, bool PAIRS>
INLINE void dot_tile(const Tensor& given, const float* states, Index stride, Ahead ahead, float* results) {
  const Tensor weights{given.data, IS_BF16};
  const Index depth = given.size[1], apart = given.stride[0];
  Vector sums[rounded_up(STATES * STREAMS, LANES)] = {};
  auto step = [&](Index at, Index left) __attribute__((always_inline)) {
    Vector own[STREAMS];
    UNROLLED for (int row = 0; row < STREAMS; row++) own[row] = weights.read(row * apart + at, left);
    UNROLLED for (int state = 0; state < STATES; state++) {
      Vector entries = load(states + state * stride + at);
      UNROLLED for (int row = 0; row < STREAMS; row++) sums[state * STREAMS + row] =
          add_product<PAIRS>(sums[state * STREAMS + row], own[row], entries);
    }
  };
  if (depth % LANES) step(depth / LANES * LANES, depth % LANES);
  for (Index at = 0; at + LANES <= depth; at += LANES) {
    for (Index row = 0; row < ahead.rows; row++)
      __builtin_prefetch(ahead.data + row * ahead.stride + at * (IS_BF16 ? 2 : 4), 0, 2);
    step(at, LANES);
  }
  UNROLLED for (int first = 0; first < STATES * STREAMS; first += LANES)
      store(results + first, sums_of(sums + first));
}

// The rows of a tile lie far apart, since memory delivers several streams much faster than one.
template <bool PAIRS>
void multiply_handful(const Tensor& states, const Tensor& weight, const Tensor& out, bool adds) {
  Index rows = states.size[0], depth = states.size[1], stride = rounded_up(depth, LANES),
        height = weight.size[0];
  Index groups = parts_of(rows, STATES),
        size = even_part(height, smaller<Index>(768, height / threads() / 2 + STREAMS), STREAMS);
  in_parallel(parts_of(height, size), [&](Index task) {
    alignas(64) float results[rounded_up(STATES * STREAMS, LANES)];
    pack(states, 0, rows, 0, depth, room(), stride);
    memset(room() + rows * stride, 0, (groups * STATES - rows) * stride * sizeof(float));
    Index begin = task * size, count = smaller(size, height - begin), apart = count / STREAMS;
    // Rows that are left over have a tile each, in which all streams are the same.
    for (Index index = 0; index < apart + count % STREAMS; index++) {
      Index first = begin + (index < apart ? index : index + apart * (STREAMS - 1)),
            step = index < apart ? apart : 0;
      Tensor tile{weight.address(weight.at(first)), weight.is_bf16, {STREAMS, depth}, {weight.at(step), 1}};
      for (Index group = 0; group < groups; group++) {
        // Each group of states fetches its share of the next tile.
        Index share = group * STREAMS / groups, end = (group + 1) * STREAMS / groups;
        Ahead ahead{tile.address(tile.at(share) + weight.at(1)), end - share,
                    tile.address(tile.at(1)) - tile.data};
        const float* own = room() + group * STATES * stride;
        if (weight.is_bf16)
          dot_tile<true, false>(tile, own, stride, ahead, results);
        else
          dot_tile<false, PAIRS>(tile, own, stride, ahead, results);
        for (Index state = 0; state < smaller(STATES, rows - group * STATES); state++)
          for (Index row = 0; row < (step ? STREAMS : 1); row++) {
            float& to = out.floats()[out.at(group * STATES + state, first + row * step)];
            to = results[state * STREAMS + row] + (adds ? to : 0);
          }
      }
    }
  });
}

// For more rows, a task packs a block of the right factor, which stays in the cache, and streams bands of the
// left one past it.
constexpr Index BAND = 16, DEPTH = 384, MOST_DEPTH = 2048, BLOCK = 96 << 10;
static_assert(BLOCK + BAND * MOST_DEPTH <= ROOM);

// Write or add `[rows, columns]` sums, which lie in rows of `TILE`, to a block of `out`.
static void deliver(float* sums, Tensor out, Index top, Index rows, Index first, Index columns, bool adds) {
  alignas(64) float turned[TILE * BAND];
  Index stride = TILE;
  if (out.stride[1] != 1) {
    pack({(char*)sums, false, {}, {1, TILE}}, 0, columns, 0, rows, turned, BAND);
    sums = turned, stride = BAND, out = out.transposed();
    swap(top, first), swap(rows, columns);
  }
  for (Index row = 0; row < rows; row++)
    for (Index column = 0; column < columns; column += LANES) {
      Index entry = out.at(top + row, first + column), left = columns - column;
      Vector own = load(sums + row * stride + column);
      out.write(entry, adds ? own + out.read(entry, left) : own, left);
    }
}

// With `PAIRS`, a factor that is still in bf16 is paired as it is packed, and `start` and `depth` count
// pairs.
template <bool PAIRS>
INLINE auto packer(const Tensor& factor) {
  return PAIRS && factor.is_bf16 ? pack_pairs : pack;
}

// A band of the left factor, in place if it is whole rows of floats.
template <bool PAIRS>
INLINE Strip band_of(const Tensor& left, Index top, Index rows, Index start, Index depth, float* copy) {
  if (left.stride[1] != 1)
    return packer<PAIRS>(left)(left.transposed(), start, depth, top, rows, copy, BAND), Strip{copy, 1, BAND};
  if (!left.is_bf16 && rows == BAND) return {left.floats() + left.at(top, start), left.stride[0], 1};
  Index stride = rounded_up(depth, LANES);
  memset(copy + rows * stride, 0, (BAND - rows) * stride * sizeof(float));
  return pack(left, top, rows, start, depth, copy, stride), Strip{copy, stride, 1};
}

template <bool PAIRS>
void multiply_blocks(const Tensor left, const Tensor right, const Tensor out, bool adds, bool is_few) {
  Index height = out.size[0], width = out.size[1], unit = 1 + (PAIRS && left.is_bf16),
        inner = parts_of(left.size[1], unit);
  Index depth = even_part(inner, is_few ? smaller(MOST_DEPTH, BLOCK / rounded_up(width, TILE)) : DEPTH, 16);
  Index wide = even_part(width, BLOCK / depth, TILE), across = parts_of(width, wide),
        down = is_few ? 2 * threads() : 1;
  while (across * down < 4 * threads() && across * down % threads()) down++;
  Index tall = even_part(height, smaller<Index>(parts_of(height, down) + BAND - 1, 4096), BAND);

  in_parallel(across * parts_of(height, tall), [&](Index task) {
    alignas(64) float sums[BAND * TILE];
    float* block = room();
    Index first = task % across * wide, columns = smaller(wide, width - first);
    Index begin = task / across * tall, end = smaller(begin + tall, height);
    for (Index start = 0; start < inner; start += depth) {
      Index deep = smaller(depth, inner - start);
      for (Index column = 0; column < columns; column += TILE) {
        Index count = smaller(TILE, columns - column);
        packer<PAIRS>(right)(right, start, deep, first + column, count, block + column * deep,
                             rounded_up(count, LANES));
      }
      for (Index top = begin; top < end; top += BAND) {
        Index rows = smaller(BAND, end - top);
        Ahead next = top + BAND < end ? Ahead::of(left, top + BAND, BAND, unit * start, unit * deep)
                                      : Ahead::of(left, begin, BAND, unit * (start + depth), unit * depth);
        Ahead results = is_few ? Ahead{} : Ahead::of(out, top, rows, first, columns);
        Strip band = band_of<PAIRS>(left, top, rows, start, deep, block + BLOCK);
        for (Index column = 0; column < columns; column += TILE) {
          Index count = smaller(TILE, columns - column);
          for (Index row = 0; row < rows; row += STRIP)
            multiply_strip<PAIRS>({band.data + row * band.row_stride, band.row_stride, band.step},
                                  block + column * deep, rounded_up(count, LANES), deep, count,
                                  sums + row * TILE, TILE, false, results.rows > 0 ? results : next);
          deliver(sums, out, top, rows, first + column, count, adds || start);
        }
      }
    }
  });
}

template <bool PAIRS>
void multiply_any(const Tensor& left, const Tensor& weight, const Tensor& out, bool adds) {
  Index rows = left.size[0];
  if (rows > FEW_ROWS || weight.stride[1] != 1 || (PAIRS && left.is_bf16))
    return multiply_blocks<PAIRS>(left, weight.transposed(), out, adds, false);
  if (rows <= HANDFUL && HANDFUL * rounded_up(left.size[1], LANES) <= ROOM)
    return multiply_handful<PAIRS>(left, weight, out, adds);
  // As the left factor, the weights are read once, in place.
  multiply_blocks<PAIRS>(weight, left.transposed(), out.transposed(), adds, true);
}

INLINE bool can_be_paired(const Tensor& factor) {
  return factor.is_bf16 && (factor.stride[1] != 1 || (factor.size[1] | factor.stride[0]) % 2 == 0);
}

// Contiguous rows already are pairs, and so can be taken for floats.
INLINE Tensor paired(const Tensor& factor) {
  if (factor.stride[1] != 1) return factor;
  return {factor.data, false, {factor.size[0], factor.size[1] / 2}, {factor.stride[0] / 2, 1}};
}

// Write or add `left` x `weight` transposed. `out` is in fp32. No size is 0, and each matrix has a stride
// of 1.
KERNEL void multiply(const Tensor& left, const Tensor& weight, const Tensor& out, int adds) {
  if (HAS_PAIRS && can_be_paired(left) && can_be_paired(weight))
    return multiply_any<HAS_PAIRS>(paired(left), paired(weight), out, adds);
  multiply_any<false>(left, weight, out, adds);
}
