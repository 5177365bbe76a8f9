// What the forward kernel needs for FP8 operands.
#pragma once

#include "kernels/attention/sm90/common.cuh"

namespace torchweld::attention {

constexpr int kTransposingWarps = 2;

// FP8 products read both operands along the summed axis. This turns one warp's share of `values [keys, features]` into
// `transposed [features, keys]`, with the keys in the order of make_fragment. Both tiles count their columns in pairs.
template <class Values, class Transposed>
__device__ __forceinline__ void transpose_values(const Values& values, Transposed& transposed, int warp) {
  constexpr int kKeys = Values::kRows / kTransposingWarps, kBatch = 2;
  // A matrix takes the even features of 8 and the odd ones of the next 8, or the reverse, which fills all banks.
  const uint32_t lane = lane_index(), matrix = lane / 8, row = lane % 8;
  const uint32_t first_pick = lane < kWarpSize / 2 ? 0x6420 : 0x7531, second_pick = first_pick ^ 0x1111;
  const uint32_t from = Values::offset(warp * kKeys + lane, 0);
  const uint32_t to = Transposed::offset(2 * row + (row / 4 ^ matrix % 2), (warp * kKeys + matrix / 2 * 16) / 2);
  static_assert(kKeys == 32 * kBatch);
#pragma unroll 2
  for (int feature = 0; feature < Transposed::kRows; feature += 16) {
    uint32_t pairs[kBatch][4];
#pragma unroll
    for (int part = 0; part < kBatch; ++part)
      load_matrices<true>(pairs[part], values.address() + Values::moved(from, 32 * part, feature / 2));
#pragma unroll
    for (int part = 0; part < kBatch; ++part) {
      const uint32_t* in = pairs[part];
      const uint32_t out[] = {__byte_perm(in[0], in[1], first_pick), __byte_perm(in[0], in[1], second_pick),
                              __byte_perm(in[2], in[3], first_pick), __byte_perm(in[2], in[3], second_pick)};
      store_matrices<false>(out, transposed.address() + Transposed::moved(to, feature, 16 * part));
    }
  }
}

// FP8 products cut each term to 14 bits of the running sum, so a sum of terms of one sign shrinks by 0.2% for each tile
// of keys. The kernel therefore keeps its sums small by moving them here, to local memory, every few tiles.
template <int kColumns>
class SpilledSums {
 public:
  // `origin(half)` is the logarithm of a row's unit, which never falls.
  template <class Origin>
  __device__ __forceinline__ void maybe_take(Accumulator<kColumns>& sums, int step, const Origin& origin) {
    if (step == 0 || (step != kFirstStep && step % (2 * kFirstStep) != 0)) return;
    // Taking too much starts the next sums below zero, so they stay small for twice as long. The first tiles are taken
    // exactly, since they often hold one huge weight.
    const float excess = step == kFirstStep ? 0.f : 0.75f;
    float* kept = in_memory();
    const float factors[] = {factor(0, origin), factor(1, origin)};
#pragma unroll
    for (int index = 0; index < kColumns / 2; ++index) {
      float& sum = sums.values[index];
      const float total = step == kFirstStep ? sum : fmaf(kept[index], factors[index / 2 % 2], sum);
      sum *= -excess;
      kept[index] = total - sum;
    }
    kept[kColumns / 2] = origin(0);
    kept[kColumns / 2 + 1] = origin(1);
  }

  template <class Origin>
  __device__ __forceinline__ void give_back(Accumulator<kColumns>& sums, int steps, const Origin& origin) {
    if (steps <= kFirstStep) return;
    const float* kept = in_memory();
    const float factors[] = {factor(0, origin), factor(1, origin)};
#pragma unroll
    for (int index = 0; index < kColumns / 2; ++index)
      sums.values[index] = fmaf(kept[index], factors[index / 2 % 2], sums.values[index]);
  }

 private:
  static constexpr int kFirstStep = 8;

  template <class Origin>
  __device__ __forceinline__ float factor(int half, const Origin& origin) {
    return origin(half) == -kInfinity ? 0.f : fast_exp2(in_memory()[kColumns / 2 + half] - origin(half));
  }

  // An index that the compiler cannot know keeps the array out of registers.
  __device__ __forceinline__ float* in_memory() { return memory_ + 4 * blockIdx.y; }

  alignas(16) float memory_[kColumns / 2 + 4];
};

}  // namespace torchweld::attention
