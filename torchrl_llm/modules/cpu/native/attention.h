// Attention over a prefix tree, forward and backward. attention.py describes the arguments.
//
// A lane is one head of one query. A task takes a block of lanes that share a key head, and goes through the
// keys that they see, a chunk at a time. Scores are `[keys, lanes]`, so the softmax needs no sum across
// lanes.
#pragma once
#include "tiles.h"

constexpr Index KEYS = 64, MOST_LANES = 96, WIDEST_HEAD = 512;

struct Run {
  int32_t key, count, position, first_query, end_query;
};

struct Query {
  int32_t first_seen, position;
};

class Block {
 public:
  Block(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& runs,
        const Tensor& queries, float scale, Index key_head, Index start)
      : key(key),
        value(value),
        runs(runs),
        queries((Query*)queries.data),
        group(query.size[1] / key.size[1]),
        key_head(key_head),
        start(start),
        count(smaller(MOST_LANES, queries.size[0] * group - start)),
        lanes(rounded_up(count, 16)),
        width(rounded_up(query.size[2], 16)),
        value_width(rounded_up(value.size[2], 16)) {
    for (Index lane = 0; lane < lanes; lane++) {
      Query own = lane < count ? this->queries[(start + lane) / group] : Query{0, -1};
      first_seen[lane] = own.first_seen, positions[lane] = own.position;
      numbers[lane] = (start + lane) / group, heads[lane] = key_head * group + (start + lane) % group;
    }
    gather(query, scale, width, query_rows, query_columns);
  }

  void forward(const Tensor& out, const Tensor& totals) {
    float *sums = zeros(value_width * lanes), *weights = zeros(lanes), *tops = take(lanes);
    for (Index lane = 0; lane < lanes; lane++) tops[lane] = -3e38f;
    for_each_chunk([&](Index size) {
      for (Index lane = 0; lane < lanes; lane += LANES) {
        Vector before = load(tops + lane), top = before, total = {};
        for (Index k = 0; k < size; k++) top = larger(load(scores + k * lanes + lane), top);
        for (float* own = scores + lane; own < scores + size * lanes; own += lanes) {
          Vector weight = exponential(load(own) - top);
          store(own, weight), total += weight;
        }
        Vector fading = exponential(before - top);
        store(tops + lane, top), store(weights + lane, load(weights + lane) * fading + total);
        for (float* own = sums + lane; own < sums + value_width * lanes; own += lanes)
          store(own, load(own) * fading);
      }
      product({values, 1, value_width}, value_width, scores, size, lanes, sums, true);
    });
    for (Index lane = 0; lane < count; lane++) {
      totals.floats()[totals.at(numbers[lane], heads[lane])] = tops[lane] + __builtin_logf(weights[lane]);
      weights[lane] = 1 / weights[lane];
    }
    scatter(sums, weights, value_width, take(lanes * value_width), out);
  }

  void backward(const Tensor& grad, const Tensor& out, const Tensor& totals, float scale,
                const Tensor& query_grad, const Tensor& key_grad, const Tensor& value_grad, Index part) {
    float *grad_rows = take(lanes * value_width), *grad_columns = take(value_width * lanes);
    float *log_totals = zeros(lanes), *means = zeros(lanes), *scales = take(lanes);
    float *sums = zeros(width * lanes), *slopes = take(KEYS * lanes),
          *of_chunk = take(KEYS * larger(width, value_width));
    gather(grad, 1, value_width, grad_rows, grad_columns);
    for (Index lane = 0; lane < count; lane++) {
      Vector products = {};
      for (Index at = 0; at < value_width; at += LANES)
        products += load(grad_rows + lane * value_width + at) *
                    out.read(out.at(numbers[lane], heads[lane], at), out.size[2] - at);
      means[lane] = sum(products), scales[lane] = scale;
      log_totals[lane] = totals.floats()[totals.at(numbers[lane], heads[lane])];
    }
    for_each_chunk([&](Index size) {
      product({values, value_width, 1}, size, grad_columns, value_width, lanes, slopes, false);
      for (Index k = 0; k < size; k++)
        for (Index lane = 0, at = k * lanes; lane < lanes; lane += LANES, at += LANES) {
          Vector weight = exponential(load(scores + at) - load(log_totals + lane));
          store(scores + at, weight), store(slopes + at, weight * (load(slopes + at) - load(means + lane)));
        }
      product({keys, 1, width}, width, slopes, size, lanes, sums, true);
      auto add = [&](const float* factors, const float* of_lanes, Index stride, const Tensor& to) {
        product({factors, lanes, 1}, size, of_lanes, count, stride, of_chunk, false);
        for (Index k = 0; k < size; k++)
          for (Index at = 0, left = to.size[3]; left > 0; at += LANES, left -= LANES) {
            Index entry = to.at(part, key_head, chunk[k].key) + at;
            to.write(entry, to.read(entry, left) + load(of_chunk + k * stride + at), left);
          }
      };
      add(slopes, query_rows, width, key_grad);
      add(scores, grad_rows, value_width, value_grad);
    });
    scatter(sums, scales, width, query_rows, query_grad);
  }

 private:
  const Tensor key, value, runs;
  const Query* queries;
  const Index group, key_head, start, count, lanes, width, value_width;
  alignas(64) int32_t heads[MOST_LANES], numbers[MOST_LANES], first_seen[MOST_LANES], positions[MOST_LANES];
  Run chunk[KEYS];  // Runs of one key.
  float* unused = room();
  float *query_rows = take(lanes * width), *query_columns = take(width * lanes), *scores = take(KEYS * lanes);
  float *keys = take(KEYS * width), *values = take(KEYS * value_width);
  static_assert((5 * MOST_LANES + 3 * KEYS) * WIDEST_HEAD + (2 * KEYS + 3) * MOST_LANES <= ROOM);

  float* take(Index floats) { return (unused += floats) - floats; }
  float* zeros(Index floats) { return (float*)memset(take(floats), 0, floats * sizeof(float)); }

  // `[rows, depth]` x `[depth, columns]`. Up to a strip of rows too many are read and written.
  static void product(Strip left, Index rows, const float* right, Index depth, Index columns, float* out,
                      bool adds) {
    Ahead nothing;
    for (Index row = 0; row < rows; row += STRIP, left.data += STRIP * left.row_stride)
      multiply_strip(left, right, columns, depth, columns, out + row * columns, columns, adds, nothing);
  }

  // The lanes' vectors of `[rows, heads, width]`, both as `[lanes, stride]` and transposed.
  void gather(const Tensor from, float scale, Index stride, float* as_rows, float* as_columns) {
    for (Index lane = 0; lane < lanes; lane++)
      for (Index at = 0; at < stride; at += LANES) {
        Vector own =
            lane < count ? from.read(from.at(numbers[lane], heads[lane], at), from.size[2] - at) : Vector{};
        store(as_rows + lane * stride + at, own * scale);
      }
    pack({(char*)as_rows, false, {}, {1, stride}}, 0, stride, 0, lanes, as_columns, lanes);
  }

  void scatter(float* columns, const float* scales, Index stride, float* as_rows, const Tensor to) {
    pack({(char*)columns, false, {}, {1, lanes}}, 0, count, 0, stride, as_rows, stride);
    for (Index lane = 0; lane < count; lane++)
      for (Index at = 0, left = to.size[2]; left > 0; at += LANES, left -= LANES)
        to.write(to.at(numbers[lane], heads[lane], at), load(as_rows + lane * stride + at) * scales[lane],
                 left);
  }

  // Fill `chunk`, `keys`, `values` and `scores`, and call `work(size)`, until all visible keys have been
  // there.
  template <class Work>
  void for_each_chunk(const Work& work) {
    Index size = 0;
    for (const Run *run = (Run*)runs.data, *end = run + runs.size[0]; run < end; run++) {
      int32_t low = INT32_MAX, high = -1;
      for (Index number = larger(run->first_query, numbers[0]);
           number < smaller(run->end_query, numbers[count - 1] + 1); number++)
        low = smaller(low, queries[number].first_seen), high = larger(high, queries[number].position);
      for (int32_t at = larger(low, run->position); at <= high && at < run->position + run->count; at++) {
        chunk[size++] = {run->key + at - run->position, 1, at, run->first_query, run->end_query};
        if (size == KEYS) score(size), work(size), size = 0;
      }
    }
    if (size) score(size), work(size);
  }

  void score(Index size) {
    const Tensor key = this->key, value = this->value;
    for (Index k = 0; k < size; k++) {
      Index later = k + 8 < size ? chunk[k + 8].key : chunk[k].key + 8;
      // A weight of 0 would not hide a value that is not finite. So that spoils its key instead, which is
      // hidden.
      Vector spoilt = {};
      for (Index at = 0; at < value_width; at += LANES) {
        __builtin_prefetch(value.address(value.at(later, key_head) + at));
        Vector own = value.read(value.at(chunk[k].key, key_head) + at, value.size[2] - at), zero = own * 0.0f;
        store(values + k * value_width + at, zero == 0.0f ? own : Vector{}), spoilt += zero;
      }
      for (Index at = 0; at < width; at += LANES) {
        __builtin_prefetch(key.address(key.at(later, key_head) + at));
        store(keys + k * width + at,
              key.read(key.at(chunk[k].key, key_head) + at, key.size[2] - at) + spoilt);
      }
    }
    product({keys, width, 1}, size, query_columns, width, lanes, scores, false);
    for (Index lane = 0; lane < lanes; lane += LANES) {
      Integers number = (Integers)load((float*)numbers + lane),
               first = (Integers)load((float*)first_seen + lane);
      Integers last = (Integers)load((float*)positions + lane);
      for (Index k = 0; k < size; k++) {
        Run own = chunk[k];
        // Negative where one of the four conditions fails.
        Integers margin = (number - own.first_query) | (own.end_query - 1 - number) | (own.position - first) |
                          (last - own.position);
        store(scores + k * lanes + lane, margin < 0 ? all(-INFINITE) : load(scores + k * lanes + lane));
      }
    }
  }
};

KERNEL void attend(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& runs,
                   const Tensor& queries, float scale, const Tensor& out, const Tensor& totals) {
  Index blocks = parts_of(queries.size[0] * query.size[1] / key.size[1], MOST_LANES);
  in_parallel(key.size[1] * blocks, [&](Index task) {
    // The last blocks see the most keys, so they go first.
    Index start = (blocks - 1 - task % blocks) * MOST_LANES;
    Block(query, key, value, runs, queries, scale, task / blocks, start).forward(out, totals);
  });
}

// `key_grad` and `value_grad` are zeros, `[parts, key heads, keys, width]`. A part has one thread at a time.
KERNEL void attend_backward(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
                            const Tensor& runs, const Tensor& queries, float scale, const Tensor& out,
                            const Tensor& totals, const Tensor& query_grad, const Tensor& key_grad,
                            const Tensor& value_grad) {
  Index parts = key_grad.size[0], lanes = queries.size[0] * query.size[1] / key.size[1];
  in_parallel(key.size[1] * parts, [&](Index task) {
    for (Index part = task % parts, start = part * MOST_LANES; start < lanes; start += parts * MOST_LANES)
      Block(query, key, value, runs, queries, scale, task / parts, start)
          .backward(grad, out, totals, scale, query_grad, key_grad, value_grad, part);
  });
}
