// What forward and backward share: a thread's channels, its filter, and the sequences that its run of tokens meets.
#pragma once

#include <cassert>

#include "kernels/causal_conv1d/params.h"
#include "kernels/common/activation.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/row_feed.cuh"

namespace torchweld::causal_conv1d {

constexpr int kHistory = kTaps - 1;

// The vectors that a thread has on their way for each tensor. An unaligned token takes two.
constexpr int kRingVectors = 12;
template <bool kAligned>
constexpr int kDepth = kAligned ? kRingVectors : kRingVectors / 2;

__device__ __forceinline__ unsigned thread_in_grid() { return blockIdx.x * kBlockThreads + threadIdx.x; }

// A run's part of one sequence. Positions count from the sequence's first token.
struct Segment {
  int sequence, first_token, length;
  int begin, end;

  __device__ __forceinline__ bool ends_sequence() const { return end == length; }
};

template <class T, bool kAligned>
class Run {
 public:
  static constexpr int kChannels = kVectorSize<T>;
  using Channels = Columns<T, kChannels, kAligned ? Alignment::kAligned : Alignment::kAny>;
  using Values = Floats<kChannels>;
  using Window = Values[kHistory];  // oldest first

  __device__ __forceinline__ explicit Run(const Params& params)
      : index(thread_in_grid() / params.plan.team),
        columns(deal_columns(thread_in_grid() % params.plan.team, params)),
        params_(params) {
    if (kAligned) __builtin_assume(columns.has(0));
  }

  __device__ __forceinline__ bool exists() const { return index < params_.plan.runs; }

  // The kernels have a loop without branches for what most models use: all taps, and SiLU.
  __device__ __forceinline__ bool is_usual() const { return params_.width == kTaps && params_.silu; }

  template <bool kUsual = false>
  __device__ __forceinline__ bool has_tap(int tap) const {
    return kUsual || tap >= kTaps - params_.width;
  }

  // For when the first tokens are on their way. Later calls do nothing.
  __device__ __forceinline__ void load_filter() {
    if (has_filter_) return;
    has_filter_ = true;
    with_elements(params_.weight, [&]<class Element>(const Element* elements) {
      if (kAligned && params_.width == kTaps) {
        constexpr int kCount = kChannels * kTaps;
        const Floats<kCount> mine = Columns<Element, kCount>{0, 1, kCount}.load(elements + columns[0] * kTaps);
#pragma unroll
        for (int i = 0; i < kCount; ++i) weight[i % kTaps][i / kTaps] = mine[i];
      } else {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          weight[tap] = has_tap(tap) ? columns.gather(elements + tap + params_.width - kTaps, params_.width) : Values{};
        }
      }
    });
    bias = columns.parameter(params_.bias);
  }

  // Absent taps are skipped, not zero, so that a NaN reaches no further than the filter does.
  template <bool kUsual>
  __device__ __forceinline__ Values convolve(const Window& window, const Values& current) const {
    Values z = bias;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap == kHistory || has_tap<kUsual>(tap)) add_product(z, weight[tap], tap < kHistory ? window[tap] : current);
    }
    return z;
  }

  __device__ __forceinline__ static void add_product(Values& sum, const Values& a, const Values& b) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sum[i] = fmaf(a[i], b[i], sum[i]);
  }

  // The row of a sequence's first token.
  __device__ __forceinline__ const T* start_of(const TokenTensor& tensor, const Segment& segment) const {
    return static_cast<const T*>(tensor.data) + (params_.cu_seqlens.data ? segment.first_token * tensor.token_stride
                                                                         : segment.sequence * tensor.batch_stride);
  }

  __device__ __forceinline__ T* result_of(int token) const {
    return static_cast<T*>(params_.result) + int64_t{token} * params_.channels;
  }

  // Entry `tap` of the window that a state stands for. What the state lacks is zero.
  __device__ __forceinline__ Values load_state(const void* states, int sequence, int tap) const {
    if (!states || !has_tap(tap)) return {};
    return columns.gather(static_cast<const T*>(states) + state_offset(sequence, tap), params_.width - 1);
  }

  __device__ __forceinline__ void store_state_result(int sequence, const Window& window) const {
#pragma unroll
    for (int tap = 0; tap < kHistory; ++tap) {
      if (!params_.state_result || !has_tap(tap)) continue;
      columns.scatter(static_cast<T*>(params_.state_result) + state_offset(sequence, tap), window[tap],
                      params_.width - 1);
    }
  }

  // The input at `position`, which may lie before the sequence by up to kHistory.
  __device__ __forceinline__ Values input_at(const Segment& segment, int position, const Values& fed) const {
    return position >= 0 ? fed : load_state(params_.initial_state, segment.sequence, kHistory + position);
  }

  // Visits this run's segments in order, and zeroes its results past the last sequence. An empty sequence goes to the
  // run that holds the token before it, or else to the first.
  template <class Visit>
  __device__ __forceinline__ void for_each_segment(const Visit& visit) const {
    const int first = index * params_.plan.run_tokens, last = min(first + params_.plan.run_tokens, params_.tokens);
    int sequence = index == 0 ? 0 : sequence_at(first), start = bound(sequence);
#pragma unroll 1
    for (; sequence < params_.sequences && start <= last; ++sequence) {
      const int end = max(start, bound(sequence + 1));
      if (start == last && end > last) break;
      visit(Segment{sequence, start, end - start, max(first - start, 0), min(last, end) - start});
      start = end;
    }
#pragma unroll 1
    for (int token = max(first, start); token < last; ++token) columns.store(result_of(token), {});
  }

  // The grid checks all bounds between its threads. `bound` keeps bad ones from becoming addresses meanwhile.
  __device__ __forceinline__ void check_bounds() const {
    if (!params_.cu_seqlens.data) return;
#pragma unroll 1
    for (int entry = thread_in_grid(); entry <= params_.sequences; entry += gridDim.x * kBlockThreads) {
      const int64_t value = load(params_.cu_seqlens, entry);
      const bool rises = entry == 0 ? value == 0 : value >= load(params_.cu_seqlens, entry - 1);
      assert(rises && value <= params_.tokens && "cu_seqlens must rise from 0 to at most the token count");
    }
  }

  int index;
  Channels columns;
  Values weight[kTaps], bias;

 private:
  // Of unaligned channels, each warp has one stretch.
  __device__ __forceinline__ static Channels deal_columns(int thread, const Params& params) {
    if (kAligned) return {thread, params.plan.team, params.channels};
    return {thread / kWarpSize * kWarpSize * kChannels + thread % kWarpSize, kWarpSize, params.channels};
  }

  __device__ __forceinline__ int64_t state_offset(int sequence, int tap) const {
    return int64_t{sequence} * params_.channels * (params_.width - 1) + tap + params_.width - kTaps;
  }

  __device__ __forceinline__ int bound(int entry) const {
    if (!params_.cu_seqlens.data) return entry * params_.batch_tokens;
    return static_cast<int>(min(max(load(params_.cu_seqlens, entry), int64_t{0}), int64_t{params_.tokens}));
  }

  // The sequence that holds `token`, or the number of sequences if none does.
  __device__ __forceinline__ int sequence_at(int token) const {
    if (!params_.cu_seqlens.data) return token / params_.batch_tokens;
    int low = 0, high = params_.sequences;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (bound(middle + 1) > token) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  const Params& params_;
  bool has_filter_ = false;
};

inline Grid grid_for(const Plan& plan) {
  return {ceil_div(int64_t{plan.team} * plan.runs, kBlockThreads), kBlockThreads};
}

}  // namespace torchweld::causal_conv1d
