// A decode step's attention: each row's one query over its pages, which are read where they lie in the pool.
//
// A task takes one key head of a few neighbouring rows. Those of a group share their prompt's pages, and
// their queries then make a matrix product with each. On a row's own pages, each query goes alone.
#pragma once
#include "tiles.h"

constexpr Index PAGE = 64, MOST_ROWS = 8;

// A page of one row: its place in the pool, its first position, and the position at which the row leaves it.
struct Span {
  int32_t place, start, end;
};

// The entries of a page that a row sees.
struct Visit {
  Index place, first, end;
  bool operator==(const Visit& other) const {
    return place == other.place && first == other.first && end == other.end;
  }
};

// Fetch so many floats' worth of memory, and go on past it.
INLINE void fetch(const char*& ahead, int floats) {
  if (ahead)
    UNROLLED for (int line = 0; line < floats / 16; line++) __builtin_prefetch(ahead, 0, 2), ahead += 64;
}

INLINE void score_alone(const float* query, const float* keys, Index width, Visit visit, float* scores,
                        const char* ahead) {
  for (Index key = visit.first / LANES * LANES; key < visit.end; key += LANES) {
    Vector products[LANES] = {};
    for (Index at = 0; at < width; at += LANES) {
      Vector own = load(query + at);
      UNROLLED for (int lane = 0; lane < LANES; lane++) products[lane] +=
          own * load(keys + (key + lane) * width + at);
      fetch(ahead, LANES * LANES);
    }
    store(scores + key, sums_of(products));
  }
}

template <int VECTORS>
INLINE void weigh_alone(const float* weights, const float* values, Index width, Visit visit, float* sums,
                        const char*& ahead) {
  Vector own[VECTORS] = {};
  for (Index key = visit.first; key < visit.end; key++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) own[v] +=
        weights[key] * load(values + key * width + v * LANES);
    fetch(ahead, VECTORS * LANES);
  }
  UNROLLED for (int v = 0; v < VECTORS; v++) store(sums + v * LANES, own[v]);
}

// The softmax of some queries so far. Each has its highest score, its sum of weights, and its weighted
// values.
class Queries {
 public:
  Queries(const Tensor& keys, const Tensor& values, Index head, Index count)
      : keys(keys),
        values(values),
        head(head),
        width(rounded_up(keys.size[3], LANES)),
        value_width(rounded_up(values.size[3], LANES)),
        count(count) {
    memset(sums, 0, count * value_width * sizeof(float));
    for (Index query = 0; query < count; query++) totals[query] = 0, tops[query] = -3e38f;
  }

  // Have some of the queries attend to a page. `next` is the place that they visit afterwards.
  void attend(Index begin, Index end, Visit visit, Index next) {
    const char *of_values = values.address(values.at(visit.place, head, visit.first)),
               *of_keys = keys.address(keys.at(next, head));
    bool is_shared = end - begin >= 8;
    if (is_shared) pack(page(keys, visit).transposed(), 0, keys.size[3], 0, visit.end, key_copy, PAGE);
    const float* own_keys = is_shared ? key_copy : as_floats(keys, visit, width, key_copy);
    const float* own_values = nullptr;
    Ahead ahead{of_values, is_shared, 0, values.address(values.at(0, 0, PAGE)) - values.data};
    Ahead later{of_keys, is_shared, 0, keys.address(keys.at(0, 0, PAGE)) - keys.data};
    for (Index query = begin; query < end; query += STRIP) {
      Index size = smaller(STRIP, end - query);
      const float* given = vectors + query * width;
      if (is_shared)
        multiply_strip({given, width, 1}, own_keys, PAGE, keys.size[3], visit.end, scores, PAGE, false,
                       ahead);
      for (Index own = 0; own < size; own++) {
        if (!is_shared)
          score_alone(given + own * width, own_keys, width, visit, scores + own * PAGE, of_values);
        of_values = nullptr, fadings[own] = to_weights(query + own, scores + own * PAGE, visit);
      }
      if (!own_values) own_values = as_floats(values, visit, value_width, value_copy);
      if (is_shared)
        multiply_strip({scores + visit.first, PAGE, 1}, own_values + visit.first * value_width, value_width,
                       visit.end - visit.first, value_width, weighted, value_width, false, later);
      for (Index own = 0; own < size; own++) {
        float *from = weighted + own * value_width, *to = sums + (query + own) * value_width;
        Index at = is_shared ? value_width : 0;
        for (; at + 4 * LANES <= value_width; at += 4 * LANES)
          weigh_alone<4>(scores + own * PAGE, own_values + at, value_width, visit, from + at, of_keys);
        for (; at < value_width; at += LANES)
          weigh_alone<1>(scores + own * PAGE, own_values + at, value_width, visit, from + at, of_keys);
        for (at = 0, of_keys = nullptr; at < value_width; at += LANES)
          store(to + at, load(to + at) * fadings[own] + load(from + at));
      }
    }
  }

  const Tensor keys, values;
  const Index head, width, value_width, count;
  float *key_copy = room(), *value_copy = key_copy + PAGE * width, *scores = value_copy + PAGE * value_width;
  float *weighted = scores + STRIP * PAGE, *vectors = weighted + STRIP * value_width,
        *sums = vectors + count * width;
  float *totals = sums + count * value_width, *tops = totals + count, fadings[STRIP];

 private:
  Tensor page(const Tensor& pool, Visit visit) const {
    return {pool.address(pool.at(visit.place, head)), pool.is_bf16, {}, {pool.stride[2], 1}};
  }

  // `[PAGE, stride]` floats, of which the visited rows are right.
  const float* as_floats(const Tensor& pool, Visit visit, Index stride, float* copy) const {
    if (!pool.is_bf16 && pool.size[3] == stride) return page(pool, visit).floats();
    pack(page(pool, visit), visit.first, visit.end - visit.first, 0, pool.size[3],
         copy + visit.first * stride, stride);
    return copy;
  }

  // Turn a query's scores into weights. Returns by how much its earlier ones fade.
  float to_weights(Index query, float* own, Visit visit) {
#define OWN(lane) lane
    const Integers lanes{EACH_LANE(OWN)};
    Vector highest = all(tops[query]), total = {};
    for (Index key = visit.first / LANES * LANES; key < visit.end; key += LANES) {
      Integers margin = (lanes + int32_t(key - visit.first)) | (int32_t(visit.end - 1 - key) - lanes);
      store(own + key, margin < 0 ? all(-INFINITE) : load(own + key));
      highest = larger(load(own + key), highest);
    }
    float top = largest(highest), fading = exponential(all(tops[query] - top))[0];
    for (Index key = visit.first / LANES * LANES; key < visit.end; key += LANES)
      store(own + key, exponential(load(own + key) - top)), total += load(own + key);
    totals[query] = totals[query] * fading + sum(total), tops[query] = top;
    return fading;
  }
};

// The rows' new keys and values are written to the pool first. `spans` is `[rows, most pages, 3]`, and `seen`
// has each row's first visible position and its own.
KERNEL void attend_to_pages(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& keys,
                            const Tensor& values, const Tensor& spans, const Tensor& seen, float scale,
                            const Tensor& out) {
  Index rows = seen.size[0], heads = key.size[1], group = query.size[1] / heads, pages = spans.size[1],
        size = MOST_ROWS;
  while (size > 1 && (size * group > 64 || heads * parts_of(rows, size) < 2 * threads())) size /= 2;
  auto visit = [&](Index row, Index column) {
    Span span = ((Span*)spans.data)[row * pages + smaller(column, pages - 1)];
    Index first_seen = seen.integers()[2 * row], position = seen.integers()[2 * row + 1];
    return Visit{span.place, larger<Index>(first_seen - span.start, 0),
                 smaller<Index>(span.end, position + 1) - span.start};
  };
  for (Index row = 0; row < rows; row++) {
    const Span* span = (Span*)spans.data + row * pages;
    Index position = seen.integers()[2 * row + 1];
    while (span->end <= position) span++;
    for (Index head = 0; head < heads; head++) {
      auto write = [&](const Tensor& from, const Tensor& pool) {
        memcpy(pool.address(pool.at(span->place, head, position - span->start)),
               from.address(from.at(row, head)), from.address(from.size[2]) - from.data);
      };
      write(key, keys), write(value, values);
    }
  }

  Index parts = parts_of(rows, size);
  in_parallel(heads * parts, [&](Index task) {
    Index head = task / parts, top = task % parts * size, count = smaller(size, rows - top);
    Queries own(keys, values, head, count * group);
    for (Index index = 0; index < own.count; index++)
      for (Index at = 0, entry = query.at(top + index / group, head * group + index % group); at < own.width;
           at += LANES)
        store(own.vectors + index * own.width + at, query.read(entry + at, query.size[2] - at) * scale);
    for (Index column = 0; column < pages; column++)
      for (Index begin = 0, end; begin < count; begin = end) {
        Visit page = visit(top + begin, column);
        for (end = begin + 1; end < count && visit(top + end, column) == page;) end++;
        Visit next = end < count ? visit(top + end, column) : visit(top, column + 1);
        if (page.first < page.end) own.attend(begin * group, end * group, page, next.place);
      }
    for (Index index = 0; index < own.count; index++)
      for (Index at = 0, entry = out.at(top + index / group, head * group + index % group);
           at < value.size[2]; at += LANES)
        out.write(entry + at, load(own.sums + index * own.value_width + at) / own.totals[index],
                  value.size[2] - at);
  });
}
