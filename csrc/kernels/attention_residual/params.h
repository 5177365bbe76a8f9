#pragma once

#include <cuda_runtime_api.h>

#include "kernels/attention_residual/statistics.h"
#include "kernels/common/arguments.h"
#include "kernels/common/row_plan.h"

namespace torchweld::attention_residual {

constexpr int kMostValues = 128;  // their addresses must fit a launch's 4 KB of parameters

// A thread with a narrow row to itself takes several.
constexpr int batch_for(int columns) {
  return columns > kNarrowRow ? 1 : std::clamp(usual_columns(true) / columns, 2, 8);
}

// The threads that a multiprocessor's registers hold. They take a row of 8192.
constexpr int resident_threads(bool backward, const Dealing& dealing, int element_bytes) {
  if (dealing.columns * dealing.batch <= usual_columns(dealing.is_staged)) return backward ? 512 : 768;
  return backward ? 384 : dealing.is_staged && element_bytes == 2 ? 640 : 512;
}

inline Dealing deal_rows(bool backward, int width, int element_bytes, bool is_aligned) {
  if (width <= kNarrowRow) {
    const int columns = width <= 5 ? width : width <= kShortRow ? kShortRow : kNarrowRow;
    return {columns, true, batch_for(columns)};
  }
  if (is_aligned && element_bytes == 4) return {usual_columns(false)};
  const bool is_staged = !is_aligned;
  const auto threads_with = [&](int columns) {
    return resident_threads(backward, {columns, is_staged}, element_bytes);
  };
  const Dealing dealing =
      deal_shared_rows(width, is_staged, threads_with(usual_columns(is_staged)), threads_with(more_columns(is_staged)));
  return element_bytes == 2 && dealing.columns == more_columns(true) ? spare_columns(dealing, width) : dealing;
}

constexpr int ring_bytes_per_thread(bool backward, const Dealing& dealing, int element_bytes) {
  const int bytes = dealing.ring_bytes(element_bytes);
  const int usual = kRingBytes / resident_threads(backward, dealing, element_bytes) / bytes * bytes;
  // Forward needs three staged rows on their way, beside its result, even if that takes more than the usual ring.
  return std::max(usual, backward ? 2 * dealing.columns * 4 : dealing.is_staged && element_bytes == 2 ? 4 * bytes : 0);
}

inline RowPlan plan_launch(bool backward, int tokens, int width, const Dealing& dealing, int element_bytes,
                           const Gpu& gpu) {
  const int by_memory = gpu.shared_bytes / ring_bytes_per_thread(backward, dealing, element_bytes) / 32 * 32;
  const int resident = std::min(resident_threads(backward, dealing, element_bytes), by_memory);
  return plan_rows(tokens, width, dealing, resident, resident, gpu.multiprocessors);
}

// Contiguous rows at one stride.
struct Matrix {
  const void* data;
  int64_t stride;  // in bytes
};

// Results are dense.
struct Params {
  Dtype dtype;
  int tokens, width, depth;
  RowPlan plan;
  AnyFloats query, norm_weight;
  float eps, share_of_column;
  float2* statistics;  // [1 + depth, tokens], or [1, tokens]; see statistics.h
  // What a token streams: its values, which in backward follow the upstream gradient and the output.
  int input_count;
  Matrix inputs[2 + kMostValues];
  void* results[kMostValues];  // out, or each value's gradient

  // Backward only.
  AnyFloats grad_query, grad_norm_weight;
  float *query_partials, *norm_weight_partials;  // [runs, width]
};

static_assert(sizeof(Params) <= 4096);

cudaError_t launch_forward(const Params& params, cudaStream_t stream);
cudaError_t launch_backward(const Params& params, cudaStream_t stream);

}  // namespace torchweld::attention_residual
