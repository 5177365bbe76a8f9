// Forward of rms_norm, layer_norm, dyt and swiglu.
//
// Tiling:  a thread keeps 16 columns, with their parameters, while rows pass by. A row has as many threads as that
//          takes, from one lane to a cluster of blocks; plan.h deals them out. All warps do the same work.
//          Short rows that suit no team go in flat tiles instead; see tile_team.cuh.
// Memory:  96 KB a multiprocessor of rows on their way in, and 32 bytes for each warp that helps to add up a row.
#include "kernels/rows/formulas.cuh"
#include "kernels/rows/launch.cuh"

namespace torchweld::rows {
namespace {

template <bool kCentered, class Team>
__device__ __forceinline__ bool normalize(Team& team, int row, float eps, Values& x) {
  float mean = 0, scale;
  if constexpr (kCentered) {
    Floats<2> means;
    if (!centered_means(team, row, x, means, [&] { return Floats<2>{sum_of(x), dot(x, x)}; })) return false;
    mean = means[0];
    scale = inverse_deviation(means[1], mean, eps);
  } else {
    Floats<1> mean_square{dot(x, x)};
    if (!team.average(row, 0, mean_square)) return false;
    scale = rsqrtf(mean_square[0] + eps);
  }
#pragma unroll
  for (float& value : x.values) value = kCentered ? fmaf(value, scale, -mean * scale) : value * scale;
  return true;
}

template <bool kCentered, class T, Formula kFormula>
__device__ __forceinline__ bool normalize(TileTeam<T, kFormula, false>& team, int tile, float eps, Values& x) {
  const auto describe = [&](const auto& row) {
    const float origin = origin_of<kCentered>(row);
    const Floats<1 + kCentered> means = row.template average<1 + kCentered>([&](int column, auto& sums) {
      const float distance = row.at(team.kInput, column) - origin;
      sums[0] = fmaf(distance, distance, sums[0]);
      if constexpr (kCentered) sums[1] += distance;
    });
    const float mean = kCentered ? means[kCentered] : 0;
    return float2{inverse_deviation(means[0], mean, eps), origin + mean};
  };
  team.for_each_with_row(tile, describe, [&](int i, float2 row) { x[i] = (kCentered ? x[i] - row.y : x[i]) * row.x; });
  return true;
}

template <class Mine>
__global__ void __launch_bounds__(Mine::kVariant.resident_threads(), 1) forward(const __grid_constant__ Params params) {
  using T = typename Mine::Element;
  constexpr Variant kVariant = Mine::kVariant;
  constexpr Formula kFormula = kVariant.formula;
  Mine team(params);
  auto&& feed = team.start_feed();
  const Values weight = weight_of(team, params), bias = team.parameter(params.bias);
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
  template <class Mine>
  static Kernel kernel() {
    return forward<Mine>;
  }
};

}  // namespace

int largest_cluster() {
  constexpr int kPortable = 8, kOnHopper = 16;
  const Kernel kernel = forward<Team<bfloat16, Formula::kRmsNorm, false, Alignment::kAligned>>;
  if (!has_hopper_code(reinterpret_cast<const void*>(kernel))) return 1;
  // This kernel's largest block fills a multiprocessor's registers, as every variant's does.
  const cudaLaunchConfig_t config{.gridDim = dim3(kOnHopper), .blockDim = dim3(Variant{}.resident_threads())};
  int size = 0;
  const bool answered = allow_large_clusters(kernel) == cudaSuccess &&
                        cudaOccupancyMaxPotentialClusterSize(&size, kernel, &config) == cudaSuccess;
  if (!answered) cudaGetLastError();
  return answered ? std::min(size, kOnHopper) : kPortable;
}

cudaError_t launch_forward(const Params& planned, cudaStream_t stream) {
  Params params = planned;
  return launch_rows<Forward>(params, stream);
}

}  // namespace torchweld::rows
