// Picks and launches the compiled variant of a row kernel.
#pragma once

#include "kernels/common/residency.cuh"
#include "kernels/rows/team.cuh"

namespace torchweld::rows {

using Kernel = void (*)(Params);

template <class Direction, class T, Formula kFormula>
Kernel kernel_for(const RowPlan& plan) {
  static constexpr Variant kVariant{kFormula, Direction::kBackward, sizeof(T)};
  const auto of = [&]<int kColumns, bool kStaged, Meeting kMeeting = Meeting::kNowhere>() {
    return Direction::template kernel<Team<T, kFormula, Direction::kBackward, kColumns, kStaged, kMeeting>>();
  };
  const auto sharing = [&]<bool kStaged>() {
    if constexpr (kVariant.rounds() > 0) {
      if (plan.meeting == Meeting::kGrid)
        return of.template operator()<kVariant.lagging_columns(kStaged), kStaged, Meeting::kGrid>();
    }
    if constexpr (kVariant.offers_more_columns(kStaged)) {
      if (plan.dealing.columns == more_columns(kStaged))
        return of.template operator()<more_columns(kStaged), kStaged>();
    }
    return of.template operator()<usual_columns(kStaged), kStaged>();
  };
  if constexpr (kVariant.rounds() > 0) {
    if (plan.meeting == Meeting::kWorkspace)
      return of.template operator()<usual_columns(true), true, Meeting::kWorkspace>();
  }
  if constexpr (kVariant.spares_columns()) {
    constexpr int kFewer = usual_columns(true) - kSparedColumns, kBetween = more_columns(true) - kSparedColumns;
    if (plan.dealing.columns == kFewer) return of.template operator()<kFewer, true>();
    if (plan.dealing.columns == kBetween && plan.meeting == Meeting::kGrid)
      return of.template operator()<kBetween, true, Meeting::kGrid>();
    if (plan.dealing.columns == kBetween) return of.template operator()<kBetween, true>();
  }
  if (plan.dealing.columns == 1) return of.template operator()<1, true>();
  if (plan.dealing.columns == 2) return of.template operator()<2, true>();
  if (plan.dealing.columns == 4) return of.template operator()<4, true>();
  if (plan.dealing.columns == kShortRow) return of.template operator()<kShortRow, true>();
  return plan.dealing.is_staged ? sharing.template operator()<true>() : sharing.template operator()<false>();
}

template <class Direction, class T>
Kernel kernel_for(Formula formula, const RowPlan& plan) {
  using enum Formula;
  switch (formula) {
    case kRmsNorm:
      return kernel_for<Direction, T, kRmsNorm>(plan);
    case kGatedRmsNorm:
      return kernel_for<Direction, T, kGatedRmsNorm>(plan);
    case kLayerNorm:
      return kernel_for<Direction, T, kLayerNorm>(plan);
    case kDyt:
      return kernel_for<Direction, T, kDyt>(plan);
    default:
      return kernel_for<Direction, T, kSwiglu>(plan);
  }
}

// May change `params.plan.runs`, though never past what a workspace was sized for.
template <class Direction>
cudaError_t launch_rows(Params& params, cudaStream_t stream) {
  return with_type(params.dtype, [&]<class T>() {
    RowPlan& plan = params.plan;
    const Variant variant{params.formula, Direction::kBackward, sizeof(T), plan.dealing, plan.meeting};
    const Kernel kernel = kernel_for<Direction, T>(params.formula, plan);
    Grid grid{0, plan.threads(), plan.shared_bytes(variant.ring_bytes_per_thread()), plan.cluster()};
    if (plan.meeting == Meeting::kCluster || plan.meeting == Meeting::kGrid) {
      int resident = 0;
      TORCHWELD_TRY(count_resident(reinterpret_cast<const void*>(kernel), grid, resident));
      if (!Direction::kBackward && plan.meeting == Meeting::kCluster) plan.runs = resident;
      plan.set_runs(std::min(plan.runs, resident * plan.cluster() / plan.slices), params.rows);
    }
    if (plan.posts) TORCHWELD_TRY(cudaMemsetAsync(plan.posts, 0, plan.post_count() * sizeof(*plan.posts), stream));
    grid.blocks = int64_t{plan.runs} * plan.slices;
    for (RowTensor* tensor : {&params.input, &params.gate, &params.grad_out}) {
      tensor->turn_stride = plan.row_step * tensor->row_stride;
      params.has_bundles |= tensor->gap != 0;
    }
    for (int known = plan.meeting == Meeting::kWorkspace ? 0 : variant.rounds(); known <= variant.rounds(); ++known) {
      params.known_rounds = known;
      TORCHWELD_TRY(launch(kernel, grid, stream, params));
    }
    return cudaSuccess;
  });
}

}  // namespace torchweld::rows
