// The small operations of a layer, each in one pass over its rows. layers.py says what they compute.
#pragma once
#include "vectors.h"

#define FOR_EACH_VECTOR(width) for (Index at = 0, left = width; left > 0; at += LANES, left -= LANES)

INLINE float inverse_rms(const Tensor& states, Index row, float epsilon) {
  Vector squares = {};
  FOR_EACH_VECTOR (states.size[1]) {
    Vector x = states.read(states.at(row, at), left);
    squares += x * x;
  }
  return 1 / __builtin_sqrtf(sum(squares) / states.size[1] + epsilon);
}

// The normalised states are rounded to their own dtype before they are scaled, as Llama's are.
KERNEL void rms_norm(const Tensor& states, const Tensor& weight, float offset, float epsilon,
                     const Tensor& out) {
  for_each_row(states.size[0], states.size[1], [=](Index row) {
    float scale = inverse_rms(states, row, epsilon);
    FOR_EACH_VECTOR (states.size[1]) {
      Vector normal = states.rounded(states.read(states.at(row, at), left) * scale);
      out.write(out.at(row, at), normal * (weight.read(at, left) + offset), left);
    }
  });
}

// Each row of `weight_grads` gets the sum over one part of the rows, so that no sum depends on the threads.
KERNEL void rms_norm_backward(const Tensor& grad, const Tensor& states, const Tensor& weight, float offset,
                              float epsilon, const Tensor& states_grad, const Tensor& weight_grads) {
  Index rows = states.size[0], width = states.size[1], size = parts_of(rows, weight_grads.size[0]);
  in_parallel(weight_grads.size[0], [=](Index part) {
    for (Index row = part * size; row < smaller(rows, (part + 1) * size); row++) {
      float scale = inverse_rms(states, row, epsilon);
      Vector products = {};
      FOR_EACH_VECTOR (width) {
        Vector own = grad.read(grad.at(row, at), left) * states.read(states.at(row, at), left) * scale;
        products += own * (weight.read(at, left) + offset);
        weight_grads.write(weight_grads.at(part, at),
                           weight_grads.read(weight_grads.at(part, at), left) + own, left);
      }
      float along = sum(products) / width * scale;
      FOR_EACH_VECTOR (width) {
        Vector scaled = grad.read(grad.at(row, at), left) * (weight.read(at, left) + offset);
        states_grad.write(states_grad.at(row, at),
                          (scaled - states.read(states.at(row, at), left) * along) * scale, left);
      }
    }
  });
}

INLINE Vector sigmoid(Vector x) { return 1 / (1 + exponential(-x)); }

KERNEL void gated(const Tensor& gate, const Tensor& up, float linear, float cubic, const Tensor& out) {
  for_each_row(gate.size[0], gate.size[1], [=](Index row) {
    FOR_EACH_VECTOR (gate.size[1]) {
      Vector x = gate.read(gate.at(row, at), left);
      Vector active = gate.rounded(x * sigmoid(x * (linear + cubic * x * x)));
      out.write(out.at(row, at), active * up.read(up.at(row, at), left), left);
    }
  });
}

KERNEL void gated_backward(const Tensor& grad, const Tensor& gate, const Tensor& up, float linear,
                           float cubic, const Tensor& gate_grad, const Tensor& up_grad) {
  for_each_row(gate.size[0], gate.size[1], [=](Index row) {
    FOR_EACH_VECTOR (gate.size[1]) {
      Vector x = gate.read(gate.at(row, at), left), own = grad.read(grad.at(row, at), left);
      Vector open = sigmoid(x * (linear + cubic * x * x));
      Vector slope = open * (1 + (1 - open) * x * (linear + 3 * cubic * x * x));
      gate_grad.write(gate_grad.at(row, at), own * up.read(up.at(row, at), left) * slope, left);
      up_grad.write(up_grad.at(row, at), own * gate.rounded(x * open), left);
    }
  });
}

// States are `[rows, heads, tokens, width]`, and the tables `[rows, tokens, width]`.
KERNEL void rotate(const Tensor& states, const Tensor& cos, const Tensor& sin, int backward,
                   const Tensor& out) {
  Index heads = states.size[1], tokens = states.size[2], half = states.size[3] / 2;
  for_each_row(states.size[0] * tokens, 2 * half * heads, [=](Index index) {
    Index row = index / tokens, token = index % tokens, of_table = cos.size[0] == 1 ? 0 : row;
    FOR_EACH_VECTOR (half) {
      auto of = [&](const Tensor& table, Index side) {
        return table.read(table.at(of_table, token, at + side * half), left);
      };
      Vector first_cos = of(cos, 0), second_cos = of(cos, 1);
      Vector first_sin = backward ? of(sin, 1) : -of(sin, 0),
             second_sin = backward ? -of(sin, 0) : of(sin, 1);
      for (Index head = 0; head < heads; head++) {
        Index from = states.at(row, head, token) + at, to = out.at(row, head, token) + at;
        Vector first = states.read(from, left), second = states.read(from + half, left);
        out.write(to, out.rounded(first * first_cos) + out.rounded(second * first_sin), left);
        out.write(to + half, out.rounded(second * second_cos) + out.rounded(first * second_sin), left);
      }
    }
  });
}
