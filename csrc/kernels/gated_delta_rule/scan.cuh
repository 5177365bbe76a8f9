// The sequential part of the delta rule, which carries a state from chunk to chunk in registers. docs/kernels.md draws
// the schedule.
//
// Tiling:  there is a block for each segment, value head and one or two value blocks of kBlockV = 64 columns.
//          Everything is transposed, so that a warpgroup's 64 rows are value columns. Each GEMM then takes its A
//          operand from registers, and warpgroups exchange nothing. Backward runs two scans side by side. Where a
//          packed call may have very many segments, a block takes several in turn.
// Roles:   one consumer warpgroup takes each value block. On Hopper a producer thread loads the chunks by TMA.
// Memory:  at K = 128, a stage takes 58 KB for one value block or 66 KB for two, and each value block has 24 KB for its
//          outgoing tiles. Hopper has two or three stages. Other GPUs have one, and write states straight from
//          registers. Channel gates add a third tile of 16 KB to a stage.
#pragma once

#include "kernels/gated_delta_rule/scanner.cuh"

namespace torchweld::gated_delta_rule {
namespace {

template <class T, int kKeyDim, Gating kGating, int kValueBlocks,
          class Shape = ScanShape<kKeyDim, kGating, kValueBlocks>>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksInSm)
    scan_outputs(const __grid_constant__ ForwardParams params, const __grid_constant__ Maps maps,
                 const __grid_constant__ ScanGrid grid) {
  Scanner<T, kKeyDim, kGating, kValueBlocks, Scan::kOutputs>(params, maps, grid, {params, grid}, grid.value_blocks)
      .run([&](const ScanItem& item) { return item.entering_state(params); },
           [&](const ScanItem& item) {
             const Segment& segment = item.segment;
             return segment.is_last() ? params.state_in(params.final_state, segment.sequence, item.head) : nullptr;
           });
  if (threadIdx.x == 0) pdl_wait();  // or a later kernel could overtake it
}

template <class T, int kKeyDim, Gating kGating, int kValueBlocks,
          class Shape = ScanShape<kKeyDim, kGating, kValueBlocks>>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksInSm)
    scan_states(const __grid_constant__ BackwardParams params, const __grid_constant__ Maps maps,
                const __grid_constant__ ScanGrid grid) {
  if (kHopper && params.plan.saved_steps) pdl_launch_dependents();
  const ScanItem first(params, grid);
  if (first.scan == 0) {
    const auto entering = [&](const ScanItem& item) {
      return item.segment.is_last() ? params.state_in(params.grad_final_state, item.segment.sequence, item.head)
                                    : params.state_in(params.plan.entering_gradients, item.entry + 1, item.head);
    };
    const auto leaving = [&](const ScanItem& item) {
      const Segment& segment = item.segment;
      return segment.is_first() ? params.state_in(params.grad_initial_state, segment.sequence, item.head) : nullptr;
    };
    Scanner<T, kKeyDim, kGating, kValueBlocks, Scan::kStateGradients>(params, maps, grid, first, grid.value_blocks)
        .run(entering, leaving);
  } else {
    Scanner<T, kKeyDim, kGating, kValueBlocks, Scan::kStates>(params, maps, grid, first, grid.value_blocks)
        .run([&](const ScanItem& item) { return item.entering_state(params); },
             [](const ScanItem&) { return nullptr; });
  }
}

// Scans each segment of a split sequence from zero, or from the true state where that is known, for chain.cu.
template <class T, int kKeyDim, Gating kGating, int kValueBlocks,
          class Shape = ScanShape<kKeyDim, kGating, kValueBlocks>>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksInSm)
    summarize(const __grid_constant__ Params params, const __grid_constant__ Maps maps,
              const __grid_constant__ ScanGrid grid, const float* grad_final_state) {
  const int value_blocks = params.sizes.value_blocks();
  const ScanItem item(params, grid);
  const Segment& segment = item.segment;
  if (item.scan == 0 && !segment.is_last()) {
    Scanner<T, kKeyDim, kGating, kValueBlocks, Scan::kSummary>(params, maps, grid, item,
                                                               segment.is_first() ? value_blocks : grid.value_blocks)
        .run([&](const ScanItem&) { return segment.is_first() ? item.entering_state(params) : nullptr; },
             [&](const ScanItem&) { return params.state_in(params.plan.leaving_states, item.entry, item.head); });
  } else if (item.scan == 1 && !segment.is_first()) {
    const float* entering =
        segment.is_last() ? params.state_in(grad_final_state, segment.sequence, item.head) : nullptr;
    Scanner<T, kKeyDim, kGating, kValueBlocks, Scan::kGradientSummary>(params, maps, grid, item, value_blocks)
        .run([&](const ScanItem&) { return entering; },
             [&](const ScanItem&) { return params.state_in(params.plan.entering_gradients, item.entry, item.head); });
  }
}

template <class T, int kKeyDim, Gating kGating>
cudaError_t launch_output_scan(const ForwardParams& params, const Maps& maps, cudaStream_t stream) {
  return with_scan_shape<kKeyDim>(params, 1, [&]<int kValueBlocks>(const ScanGrid& scans) {
    Grid grid = launch_grid<kKeyDim, kGating, kValueBlocks>(params, scans);
    grid.uses_pdl = kHopper && params.plan.progress;
    return launch(scan_outputs<T, kKeyDim, kGating, kValueBlocks>, grid, stream, params, maps, scans);
  });
}

template <class T, int kKeyDim, Gating kGating>
cudaError_t launch_state_scans(const BackwardParams& params, const Maps& maps, cudaStream_t stream) {
  const int64_t counters = 1 + (params.plan.saved_steps ? SavedSteps::counters(params.sizes) : 0);
  TORCHWELD_TRY(cudaMemsetAsync(params.plan.claimed_items, 0, sizeof(int) * counters, stream));
  return with_scan_shape<kKeyDim>(params, 2, [&]<int kValueBlocks>(const ScanGrid& scans) {
    const Grid grid = launch_grid<kKeyDim, kGating, kValueBlocks>(params, scans);
    return launch(scan_states<T, kKeyDim, kGating, kValueBlocks>, grid, stream, params, maps, scans);
  });
}

template <class T, int kKeyDim, Gating kGating>
cudaError_t launch_summaries(const Params& params, const Maps& maps, const float* grad_final_state,
                             cudaStream_t stream) {
  constexpr int kValueBlocks = kMaxValueBlocks<kKeyDim>;
  const int entries = params.plan.chunking.split_segments;
  const ScanGrid scans{entries,
                       params.plan.entering_gradients ? 2 : 1,
                       params.sizes.value_blocks() + params.sizes.key_blocks(),
                       entries,
                       {kValueBlocks, kValueBlocks}};
  const Grid grid = launch_grid<kKeyDim, kGating, kValueBlocks>(params, scans);
  return launch(summarize<T, kKeyDim, kGating, kValueBlocks>, grid, stream, params, maps, scans, grad_final_state);
}

}  // namespace
}  // namespace torchweld::gated_delta_rule
