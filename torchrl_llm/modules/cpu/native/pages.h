// A decode step's attention: each row's one query over its pages, which are read where they lie in the pool.
#pragma once
#include "tiles.h"

constexpr Index PAGE = 64;

// A page of one row: its place in the pool, its first position, and the position at which the row leaves it.
struct Span {
  int32_t place, start, end;
};

// `[PAGE, stride]` floats, of which the rows from `first` to `end` are right.
INLINE const float* page_of(const Tensor& pool, Index place, Index head, Index first, Index end, Index stride,
                            float* copy) {
  if (!pool.is_bf16 && pool.size[3] == stride) return pool.floats() + pool.at(place, head);
  Tensor page{pool.address(pool.at(place, head)), pool.is_bf16, {}, {pool.stride[2], 1}};
  pack(page, first, end - first, 0, pool.size[3], copy + first * stride, stride);
  return copy;
}

// The scores of a query, with -inf for what it does not see. Returns the highest.
INLINE float score_page(const float* query, const float* keys, Index width, Index first, Index end,
                        float* scores, const char* ahead) {
#define OWN(lane) lane
  const Integers lanes{EACH_LANE(OWN)};
  Vector tops = all(-INFINITE);
  for (Index key = first / LANES * LANES; key < end; key += LANES) {
    Vector products[LANES] = {};
    for (Index at = 0; at < width; at += LANES) {
      Vector own = load(query + at);
      UNROLLED for (int lane = 0; lane < LANES; lane++) products[lane] +=
          own * load(keys + (key + lane) * width + at);
      if (ahead)
        UNROLLED for (int line = 0; line < LANES * LANES / 16; line++) __builtin_prefetch(ahead, 0, 2),
            ahead += 64;
    }
    Integers margin = (lanes + int32_t(key - first)) | (int32_t(end - 1 - key) - lanes);
    Vector found = margin < 0 ? all(-INFINITE) : sums_of(products);
    store(scores + key, found), tops = larger(found, tops);
  }
  return largest(tops);
}

template <int VECTORS>
INLINE void add_values(const float* weights, const float* values, Index width, Index first, Index end,
                       float fading, float* sums, const char*& ahead) {
  Vector own[VECTORS] = {};
  for (Index key = first; key < end; key++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) own[v] +=
        weights[key] * load(values + key * width + v * LANES);
    if (ahead)
      UNROLLED for (int line = 0; line < VECTORS * LANES / 16; line++) __builtin_prefetch(ahead, 0, 2),
          ahead += 64;
  }
  UNROLLED for (int v = 0; v < VECTORS; v++)
      store(sums + v * LANES, load(sums + v * LANES) * fading + own[v]);
}

// The rows' new keys and values are written to the pool first. `spans` is `[rows, most pages, 3]`, and `seen`
// has each row's first visible position and its own.
KERNEL void attend_to_pages(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& keys,
                            const Tensor& values, const Tensor& spans, const Tensor& seen, float scale,
                            const Tensor& out) {
  Index rows = seen.size[0], group = query.size[1] / key.size[1];
  Index width = rounded_up(key.size[2], LANES), value_width = rounded_up(value.size[2], LANES);
  // Neighbouring rows mostly share pages, so a task takes a few, and finds those in the cache.
  Index size = larger<Index>(1, smaller<Index>(4, rows * key.size[1] / (4 * threads()))),
        parts = parts_of(rows, size);
  in_parallel(key.size[1] * parts, [&](Index task) {
    Index head = task / parts;
    float *key_copy = room(), *value_copy = key_copy + PAGE * width,
          *scores = value_copy + PAGE * value_width;
    float *queries = scores + group * PAGE, *sums = queries + group * width;
    float *totals = sums + group * value_width, *tops = totals + group, *fadings = tops + group;
    for (Index row = task % parts * size; row < smaller(rows, (task % parts + 1) * size); row++) {
      const Span* span = (Span*)spans.integers() + spans.at(row) / 3;
      Index first_seen = seen.integers()[2 * row], position = seen.integers()[2 * row + 1];
      pack({query.address(query.at(row, head * group)), query.is_bf16, {}, {query.stride[1], 1}}, 0, group, 0,
           key.size[2], queries, width);
      for (Index at = 0; at < group * width; at += LANES) store(queries + at, load(queries + at) * scale);
      memset(sums, 0, group * (value_width + 1) * sizeof(float));
      for (Index own = 0; own < group; own++) tops[own] = -3e38f;

      for (bool is_last = false; !is_last; span++) {
        Index first = larger<Index>(first_seen - span->start, 0),
              end = smaller<Index>(span->end, position + 1) - span->start;
        if ((is_last = position < span->end)) {
          memcpy(keys.address(keys.at(span->place, head, end - 1)), key.address(key.at(row, head)),
                 key.address(key.size[2]) - key.data);
          memcpy(values.address(values.at(span->place, head, end - 1)), value.address(value.at(row, head)),
                 value.address(value.size[2]) - value.data);
        }
        if (first >= end) continue;
        const float* page = page_of(keys, span->place, head, first, end, width, key_copy);
        for (Index own = 0; own < group; own++) {
          const char* ahead = own ? nullptr : values.address(values.at(span->place, head, first));
          float* weights = scores + own * PAGE;
          float top =
              larger(score_page(queries + own * width, page, width, first, end, weights, ahead), tops[own]);
          Vector total = {};
          for (Index at = first / LANES * LANES; at < end; at += LANES) {
            Vector weight = exponential(load(weights + at) - top);
            store(weights + at, weight), total += weight;
          }
          fadings[own] = exponential(all(tops[own] - top))[0];
          totals[own] = totals[own] * fadings[own] + sum(total), tops[own] = top;
        }
        page = page_of(values, span->place, head, first, end, value_width, value_copy);
        for (Index own = 0; own < group; own++) {
          const char* ahead = own || is_last ? nullptr : keys.address(keys.at(span[1].place, head));
          float *weights = scores + own * PAGE, *to = sums + own * value_width;
          Index at = 0;
          for (; at + 4 * LANES <= value_width; at += 4 * LANES)
            add_values<4>(weights, page + at, value_width, first, end, fadings[own], to + at, ahead);
          for (; at < value_width; at += LANES)
            add_values<1>(weights, page + at, value_width, first, end, fadings[own], to + at, ahead);
        }
      }
      for (Index own = 0; own < group; own++)
        for (Index at = 0, left = value.size[2]; left > 0; at += LANES, left -= LANES)
          out.write(out.at(row, head * group + own, at), load(sums + own * value_width + at) / totals[own],
                    left);
    }
  });
}
