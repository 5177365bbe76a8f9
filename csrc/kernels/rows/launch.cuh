// Picks and launches the compiled variant of a row kernel.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/rows/params.h"

namespace torchweld::rows {

using Kernel = void (*)(Params);

template <class Direction, class T>
Kernel kernel_for(const Params& params) {
  const auto of = [&]<Formula kFormula>() -> Kernel {
    return params.aligned ? Direction::template kernel<T, kFormula, true>()
                          : Direction::template kernel<T, kFormula, false>();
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
inline cudaError_t drop_waiting_clusters(Kernel kernel, RowPlan& plan) {
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(plan.slices), 1, 1};
  const cudaLaunchConfig_t config{
      .gridDim = dim3(plan.slices), .blockDim = dim3(plan.threads()), .attrs = &cluster, .numAttrs = 1};
  int resident = 0;
  if (plan.slices > 8) TORCHWELD_TRY(allow_large_clusters(kernel));
  TORCHWELD_TRY(cudaOccupancyMaxActiveClusters(&resident, kernel, &config));
  plan.runs = std::clamp(resident, 1, plan.runs);
  return cudaSuccess;
}

// May lower `params.plan.runs`.
template <class Direction>
cudaError_t launch_rows(Params& params, cudaStream_t stream) {
  return with_type(params.dtype, [&]<class T>() {
    const Variant variant{params.formula, Direction::kBackward, params.aligned, sizeof(T)};
    const Kernel kernel = kernel_for<Direction, T>(params);
    RowPlan& plan = params.plan;
    if (plan.meeting == Meeting::kCluster) TORCHWELD_TRY(drop_waiting_clusters(kernel, plan));
    const Grid grid{int64_t{plan.runs} * plan.slices, plan.threads(),
                    plan.shared_bytes(variant.ring_bytes_per_thread()), plan.cluster()};
    for (int known = plan.meeting == Meeting::kWorkspace ? 0 : variant.rounds(); known <= variant.rounds(); ++known) {
      params.known_rounds = known;
      TORCHWELD_TRY(launch(kernel, grid, stream, params));
    }
    return cudaSuccess;
  });
}

}  // namespace torchweld::rows
