// The log-softmax of `[tokens, vocabulary]` logits and its gradient, in place, while a row is in the cache.
#pragma once
#include "layers.h"

// Entries past the row's end are -inf, like those of tokens that are ruled out.
INLINE Vector read_logits(const Tensor& logits, Index entry, Index left) {
  Vector values = logits.read(entry, left);
  for (Index lane = left; lane < LANES; lane++) values[lane] = -INFINITE;
  return values;
}

KERNEL void log_softmax(const Tensor& logits, const Tensor& temperatures, const Tensor& entropies) {
  Index width = logits.size[1], block = 64 * LANES;
  for_each_row(logits.size[0], width, [=](Index row) {
    float scale = 1 / temperatures.floats()[temperatures.at(row)];
    Vector tops = all(-INFINITE);
    FOR_EACH_VECTOR (width) tops = larger(read_logits(logits, logits.at(row, at), left), tops);
    float top = largest(tops);

    // One running sum in fp32 would lose the many small terms, so blocks are summed in fp64.
    double total = 0, weighted = 0;
    for (Index start = 0; start < width; start += block) {
      Vector weights = {}, terms = {};
      FOR_EACH_VECTOR (smaller(block, width - start)) {
        Vector centred = (read_logits(logits, logits.at(row, start + at), left) - top) * scale;
        Vector weight = exponential(centred);
        weights += weight, terms += weight * larger(centred, all(-1e4f));
      }
      total += sum(weights), weighted += sum(terms);
    }
    float log_total = __builtin_log(total);
    entropies.floats()[entropies.at(row)] = log_total - weighted / total;
    FOR_EACH_VECTOR (width)
      logits.write(logits.at(row, at), (logits.read(logits.at(row, at), left) - top) * scale - log_total,
                   left);
  });
}

// Each log-prob becomes p (a + b log p), where a and b are its row's `factors`.
KERNEL void softmax_backward(const Tensor& log_probs, const Tensor& factors) {
  for_each_row(log_probs.size[0], log_probs.size[1], [=](Index row) {
    float constant = factors.floats()[factors.at(row, 0)], slope = factors.floats()[factors.at(row, 1)];
    FOR_EACH_VECTOR (log_probs.size[1]) {
      Vector own = log_probs.read(log_probs.at(row, at), left);
      log_probs.write(log_probs.at(row, at), exponential(own) * (constant + slope * larger(own, all(-1e4f))),
                      left);
    }
  });
}
