// A decode step's attention: each row's one query over its pages, which are read where they lie in the pool.
//
// A task takes one key head of a few neighbouring rows. Those of a group share their prompt's pages, and
// their queries then make a matrix product with each. On a row's own pages, each query goes alone.
#pragma once
#include "tiles.h"

// From `TOGETHER` queries on a page, a matrix product pays for packing it.
constexpr Index PAGE = 64, MOST_ROWS = 8, TOGETHER = 8;
static_assert(STRIP <= TOGETHER);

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

// Memory to fetch while `readers` queries go over a page. Each fetches its share, so that memory is never
// idle.
struct Stream {
  const char* next;
  Index readers;

  INLINE void fetch(Index share) {
    for (Index done = 0; done < share; done += 64) __builtin_prefetch(next + done, 0, 2);
    next += share;
  }
};

template <bool IS_BF16>
INLINE void score_alone(const float* query, const Tensor& page, Visit visit, float* scores, Stream& ahead) {
  const Tensor keys{page.data, IS_BF16};
  const Index width = page.stride[0], share = parts_of(LANES * LANES * (IS_BF16 ? 2 : 4), ahead.readers);
  for (Index key = visit.first / LANES * LANES; key < visit.end; key += LANES) {
    Vector products[LANES] = {};
    for (Index at = 0; at < width; at += LANES) {
      Vector own = load(query + at);
      UNROLLED for (int lane = 0; lane < LANES; lane++) products[lane] +=
          own * keys.read((key + lane) * width + at);
      ahead.fetch(share);
    }
    store(scores + key, sums_of(products));
  }
}

template <bool IS_BF16, int VECTORS>
INLINE void weigh_columns(const float* weights, const Tensor& page, Index first, Visit visit, float* sums,
                          Stream& given) {
  const Tensor values{page.address(first), IS_BF16};
  const Index width = page.stride[0], share = parts_of(VECTORS * LANES * (IS_BF16 ? 2 : 4), given.readers);
  Vector own[VECTORS] = {};
  Stream ahead = given;
  for (Index key = visit.first; key < visit.end; key++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) own[v] += weights[key] * values.read(key * width + v * LANES);
    ahead.fetch(share);
  }
  given = ahead;
  UNROLLED for (int v = 0; v < VECTORS; v++) store(sums + first + v * LANES, own[v]);
}

template <bool IS_BF16>
INLINE void weigh_alone(const float* weights, const Tensor& page, Visit visit, float* sums, Stream& ahead) {
  Index at = 0;
  for (; at + 4 * LANES <= page.stride[0]; at += 4 * LANES)
    weigh_columns<IS_BF16, 4>(weights, page, at, visit, sums, ahead);
  for (; at < page.stride[0]; at += LANES) weigh_columns<IS_BF16, 1>(weights, page, at, visit, sums, ahead);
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
    if (end - begin < TOGETHER)
      attend_alone(begin, end, visit, {of_values, end - begin}, {of_keys, end - begin});
    else
      attend_together(begin, end, visit,
                      {of_values, 1, 0, values.address(values.at(0, 0, PAGE)) - values.data},
                      {of_keys, 1, 0, keys.address(keys.at(0, 0, PAGE)) - keys.data});
  }

  const Tensor keys, values;
  const Index head, width, value_width, count;
  float *key_copy = room(), *value_copy = key_copy + PAGE * width, *scores = value_copy + PAGE * value_width;
  float *weighted = scores + TOGETHER * PAGE, *vectors = weighted + STRIP * value_width,
        *sums = vectors + count * width;
  float *totals = sums + count * value_width, *tops = totals + count, fadings[TOGETHER];

 private:
  Tensor page(const Tensor& pool, Visit visit) const {
    return {pool.address(pool.at(visit.place, head)), pool.is_bf16, {}, {pool.stride[2], 1}};
  }

  void attend_alone(Index begin, Index end, Visit visit, Stream ahead, Stream later) {
    Tensor own_keys = in_vectors(keys, visit, key_copy, keys.is_bf16);
    for (Index own = 0; own < end - begin; own++) {
      const float* given = vectors + (begin + own) * width;
      if (own_keys.is_bf16)
        score_alone<true>(given, own_keys, visit, scores + own * PAGE, ahead);
      else
        score_alone<false>(given, own_keys, visit, scores + own * PAGE, ahead);
      fadings[own] = to_weights(begin + own, scores + own * PAGE, visit);
    }
    Tensor own_values = in_vectors(values, visit, value_copy, values.is_bf16);
    for (Index own = 0; own < end - begin; own++) {
      if (own_values.is_bf16)
        weigh_alone<true>(scores + own * PAGE, own_values, visit, weighted, later);
      else
        weigh_alone<false>(scores + own * PAGE, own_values, visit, weighted, later);
      add(begin + own, weighted, fadings[own]);
    }
  }

  void attend_together(Index begin, Index end, Visit visit, Ahead ahead, Ahead later) {
    pack(page(keys, visit).transposed(), 0, keys.size[3], 0, visit.end, key_copy, PAGE);
    const float* own_values = nullptr;
    for (Index query = begin; query < end; query += STRIP) {
      Index size = smaller(STRIP, end - query);
      multiply_strip({vectors + query * width, width, 1}, key_copy, PAGE, keys.size[3], visit.end, scores,
                     PAGE, false, ahead);
      for (Index own = 0; own < size; own++)
        fadings[own] = to_weights(query + own, scores + own * PAGE, visit);
      if (!own_values) own_values = in_vectors(values, visit, value_copy, false).floats();
      multiply_strip({scores + visit.first, PAGE, 1}, own_values + visit.first * value_width, value_width,
                     visit.end - visit.first, value_width, weighted, value_width, false, later);
      for (Index own = 0; own < size; own++) add(query + own, weighted + own * value_width, fadings[own]);
    }
  }

  void add(Index query, const float* from, float fading) {
    float* to = sums + query * value_width;
    for (Index at = 0; at < value_width; at += LANES)
      store(to + at, load(to + at) * fading + load(from + at));
  }

  // A page whose rows are whole vectors, of which the visited ones are right. It is in place if it can be.
  Tensor in_vectors(const Tensor& pool, Visit visit, float* copy, bool may_be_bf16) const {
    Index stride = rounded_up(pool.size[3], LANES);
    if (pool.size[3] == stride && pool.is_bf16 == may_be_bf16) return page(pool, visit);
    pack(page(pool, visit), visit.first, visit.end - visit.first, 0, pool.size[3],
         copy + visit.first * stride, stride);
    return {(char*)copy, false, {}, {stride, 1}};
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
