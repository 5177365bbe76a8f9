// Forward of rms_norm, layer_norm, dyt and swiglu.
//
// Tiling:  a thread keeps 16 columns, with their parameters, while rows pass by. A row has as many threads as that
//          takes, from one lane to a cluster of blocks; plan.h deals them out. All warps do the same work.
// Memory:  96 KB a multiprocessor of rows on their way in, and 32 bytes for each warp that helps to add up a row.
#include "kernels/rows/formulas.cuh"
#include "kernels/rows/launch.cuh"

namespace torchweld::rows {
namespace {

template <bool kCentered, class Team>
__device__ __forceinline__ bool normalize(Team& team, int row, float eps, Values& x) {
  if (kCentered && !center(team, row, x)) return false;
  Floats<1 + kCentered> means{dot(x, x)};
  if constexpr (kCentered) means[1] = sum_of(x);
  if (!team.average(row, kCentered, means)) return false;
  const float mean = kCentered ? means[kCentered] : 0, scale = inverse_deviation(means[0], mean, eps);
#pragma unroll
  for (float& value : x.values) value = (value - mean) * scale;
  return true;
}

template <class T, Formula kFormula, bool kAligned>
__global__ void __launch_bounds__(Team<T, kFormula, false, kAligned>::kVariant.resident_threads(), 1)
    forward(const __grid_constant__ Params params) {
  using Mine = Team<T, kFormula, false, kAligned>;
  constexpr Variant kVariant = Mine::kVariant;
  Mine team(params);
  auto feed = team.start_feed();
  const Values weight = team.weight(), bias = team.bias();
  const float alpha = kFormula == Formula::kDyt ? load(params.alpha, 0) : 0;

  for (int turns = team.turns(), row = team.first_row(); turns > 0; --turns, row += params.plan.row_step()) {
    Values inputs[Mine::kInputs];
    feed.take(inputs);
    Values& x = inputs[Mine::kInput];
    if constexpr (kVariant.rounds() > 0) {
      if (!normalize<kFormula == Formula::kLayerNorm>(team, row, params.eps, x)) continue;
    }
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) {
      if constexpr (kFormula == Formula::kDyt) x[i] = tanh_for<T>(alpha * x[i]);
      if constexpr (kFormula != Formula::kSwiglu) x[i] *= weight[i];
      if constexpr (kVariant.has_bias()) x[i] += bias[i];
      if constexpr (kVariant.is_gated()) x[i] *= open_gate<T>(inputs[Mine::kGate][i], params.gate_is_silu).value;
    }
    team.store(params.result, row, x);
  }
}

struct Forward {
  static constexpr bool kBackward = false;
  template <class T, Formula kFormula, bool kAligned>
  static Kernel kernel() {
    return forward<T, kFormula, kAligned>;
  }
};

}  // namespace

bool has_clusters() {
  // A newer GPU that runs code compiled for Ampere has clusters, but that code does not use them.
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, forward<bfloat16, Formula::kRmsNorm, true>) == cudaSuccess &&
         attributes.ptxVersion >= 90;
}

cudaError_t launch_forward(const Params& planned, cudaStream_t stream) {
  Params params = planned;
  return launch_rows<Forward>(params, stream);
}

}  // namespace torchweld::rows
