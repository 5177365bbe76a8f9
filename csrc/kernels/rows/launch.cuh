// Picks and launches the compiled variant of a row kernel.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/rows/team.cuh"
#include "kernels/rows/tile_team.cuh"

namespace torchweld::rows {

using Kernel = void (*)(Params);

template <class Direction, class T>
Kernel kernel_for(const Params& params) {
  const auto of = [&]<Formula kFormula>() -> Kernel {
    if constexpr (sizeof(T) == 2) {
      if (params.tiles.count > 0) return Direction::template kernel<TileTeam<T, kFormula, Direction::kBackward>>();
    }
    return with_alignment(params.alignment, [&]<Alignment kAlignment>() {
      return Direction::template kernel<Team<T, kFormula, Direction::kBackward, kAlignment>>();
    });
  };
  switch (params.formula) {
    case Formula::kRmsNorm:
      return of.template operator()<Formula::kRmsNorm>();
    case Formula::kGatedRmsNorm:
      return of.template operator()<Formula::kGatedRmsNorm>();
    case Formula::kLayerNorm:
      return of.template operator()<Formula::kLayerNorm>();
    case Formula::kDyt:
      return of.template operator()<Formula::kDyt>();
    default:
      return of.template operator()<Formula::kSwiglu>();
  }
}

inline cudaError_t allow_large_clusters(Kernel kernel) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}

// A cluster must fit inside one group of multiprocessors, so fewer may be resident than the plan counts on.
inline cudaError_t drop_waiting_clusters(Kernel kernel, RowPlan& plan, int rows) {
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(plan.slices), 1, 1};
  const cudaLaunchConfig_t config{
      .gridDim = dim3(plan.slices), .blockDim = dim3(plan.threads()), .attrs = &cluster, .numAttrs = 1};
  int resident = 0;
  if (plan.slices > 8) TORCHWELD_TRY(allow_large_clusters(kernel));
  TORCHWELD_TRY(cudaOccupancyMaxActiveClusters(&resident, kernel, &config));
  plan.fit_runs(std::max(resident, 1), rows);
  return cudaSuccess;
}

// May lower `params.plan.runs`.
template <class Direction>
cudaError_t launch_rows(Params& params, cudaStream_t stream) {
  return with_type(params.dtype, [&]<class T>() {
    const Variant variant{params.formula, Direction::kBackward, params.alignment, sizeof(T), params.tiles.count > 0};
    const Kernel kernel = kernel_for<Direction, T>(params);
    RowPlan& plan = params.plan;
    if (plan.meeting == Meeting::kCluster) TORCHWELD_TRY(drop_waiting_clusters(kernel, plan, params.rows));
    const Grid grid{int64_t{plan.runs} * plan.slices, plan.threads(),
                    shared_bytes(variant, plan, params.tiles, params.width), plan.cluster()};
    for (int known = plan.meeting == Meeting::kWorkspace ? 0 : variant.rounds(); known <= variant.rounds(); ++known) {
      params.known_rounds = known;
      TORCHWELD_TRY(launch(kernel, grid, stream, params));
    }
    return cudaSuccess;
  });
}

}  // namespace torchweld::rows
