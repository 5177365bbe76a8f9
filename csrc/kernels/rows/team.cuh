// A RowTeam that knows the row ops' tensors, and takes rows too wide for blocks that run at once.
#pragma once

#include "kernels/common/row_team.cuh"
#include "kernels/rows/params.h"
#include "kernels/rows/relay.cuh"

namespace torchweld::rows {

template <class T, Formula kFormula, bool kBackward, int kColumns, bool kStaged, Meeting kMeeting = Meeting::kNowhere>
class Team : public RowTeam<T, kColumns, kStaged, batch_for(kColumns), sums_of(kFormula, kBackward),
                            (kMeeting == Meeting::kGrid)> {
  static constexpr bool kLags = kMeeting == Meeting::kGrid, kInWorkspace = kMeeting == Meeting::kWorkspace;

 public:
  using Element = T;
  static constexpr int kBatch = batch_for(kColumns), kSums = sums_of(kFormula, kBackward);
  static constexpr Variant kVariant{kFormula, kBackward, sizeof(T), {kColumns, kStaged, kBatch}, kMeeting};
  static constexpr int kInputs = kVariant.inputs();
  static constexpr int kInput = 0, kGate = 1, kGradOut = kInputs - 1;  // positions among a turn's rows

  __device__ __forceinline__ explicit Team(const Params& params)
      : Team::RowTeam(params.plan, params.rows, params.width, kRingBytesPerThread, kBuffers), params_(params) {}

  __device__ __forceinline__ auto start_feed() const {
    std::array<const char*, kInputs> starts;
#pragma unroll
    for (int input = 0; input < kInputs; ++input)
      starts[input] = this->start_in(tensor(input).data) + tensor(input).offset(this->first_fed_row());
    const auto cursor = [this, starts, row = this->first_fed_row()]() mutable {
      std::array<Source, kInputs> sources{};
      const int next = row + params_.plan.row_step;
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        sources[input] = {pinned(starts[input]), params_.rows - row};
        starts[input] += tensor(input).turn_stride;
      }
      if (params_.has_bundles) [[unlikely]] {
#pragma unroll
        for (int input = 0; input < kInputs; ++input) starts[input] += tensor(input).gaps_between(pinned(row), next);
      }
      row = next;
      return sources;
    };
    return this->template feed<kInputs, kVariant.depth(), kLags>(this->turns(), cursor);
  }

  // Calls `visit(row, inputs, store)`, which may then call `store(result, values, index among the results)`.
  template <class Feed, class Visit>
  __device__ __forceinline__ void for_each_row(Feed& feed, const Visit& visit) const
    requires(!kLags)
  {
#pragma unroll 1
    for (int turns = this->turns(), row = this->first_row(); turns > 0; --turns, row += params_.plan.row_step) {
#pragma unroll
      for (int in_batch = 0; in_batch < kBatch; ++in_batch) {
        Floats<kColumns> inputs[kInputs];
        feed.take(inputs, in_batch);
        visit(row + in_batch * kWarpSize, inputs, [&](void* result, const Floats<kColumns>& values, int index = 0) {
          this->store(result, row, values, in_batch, kBatch > 1 ? index : 0);
        });
      }
    }
  }

  // With a lag, each row is visited twice. The first visit ends at `average`. In the second, the compiler drops the
  // sums that lead up to it.
  template <class Feed, class Visit>
  __device__ __forceinline__ void for_each_row(Feed& feed, const Visit& visit)
    requires(kLags)
  {
    relay_.open(params_.plan, this->slice(), shared_address(this->ring()) + blockDim.x * kRingBytesPerThread);
    int row = this->first_row();
    const auto store = [&](void* result, const Floats<kColumns>& values, int = 0) { this->store(result, row, values); };
    Floats<kColumns> inputs[kInputs];
    const auto peek = [&] {
      relay_.look_for_posts();
      feed.peek(inputs);
      is_peeking_ = true;
      visit(row, inputs, store);
    };
    peek();
    feed.skip();
#pragma unroll 1
    for (int turns = this->turns(); turns > 0; --turns) {
      peek();
      feed.take(inputs);
      is_peeking_ = false;
      visit(row, inputs, store);
      row += params_.plan.row_step;
    }
  }

  // Turns each thread's sums over its columns into means over the row. False if that takes another launch.
  __device__ __forceinline__ bool average(int row, int round, Floats<kSums>& sums) {
    if constexpr (kLags) {
      if (is_peeking_) {
        totals_ = relay_.pass(sums);
        return false;
      }
      sums = round == 0 ? totals_ : relay_.add_at_once(sums);
    } else if (kInWorkspace && round < params_.known_rounds) {
      sums = add_slices(row, round);
    } else {
      sums = this->add_row(sums);
      if (kInWorkspace) {
        if (threadIdx.x == 0) of_slices(row, round)[this->slice()] = sums;
        return false;
      }
    }
#pragma unroll
    for (float& sum : sums.values) sum *= params_.share_of_column;
    return true;
  }

 private:
  static constexpr int kRingBytesPerThread = kVariant.ring_bytes_per_thread(), kBuffers = kVariant.buffers();

  __device__ __forceinline__ const RowTensor& tensor(int input) const {
    return input == kInput ? params_.input : kBackward && input == kGradOut ? params_.grad_out : params_.gate;
  }

  __device__ __forceinline__ Floats<kSums>* of_slices(int row, int round) const {
    const int64_t first = (int64_t{round} * params_.rows + row) * params_.plan.slices;
    return reinterpret_cast<Floats<kSums>*>(params_.slice_sums + first);
  }

  __device__ __forceinline__ Floats<kSums> add_slices(int row, int round) const {
    Floats<kSums> sums{};
#pragma unroll 1
    for (int slice = lane_index(); slice < params_.plan.slices; slice += kWarpSize) {
      sums = plus(sums, of_slices(row, round)[slice]);
    }
    return add_lanes(sums);
  }

  const Params& params_;
  Relay<kSums> relay_{};
  Floats<kSums> totals_{};
  bool is_peeking_ = false;
};

}  // namespace torchweld::rows
