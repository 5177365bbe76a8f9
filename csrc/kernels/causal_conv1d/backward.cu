// Backward of causal_conv1d.
//
// Tiling:  as in forward.cu, but a thread walks its run from the last token down. It recomputes the activation's input,
//          and carries the unfinished gradients of three earlier inputs. Those start as the final state's gradient and
//          end as the initial state's. Each run leaves partial sums for the filter, which a second kernel adds in
//          order.
// Memory:  48 KB a block, for each thread's next 12 inputs and upstream gradients.
#include "kernels/causal_conv1d/run.cuh"
#include "kernels/common/column_sums.h"

namespace torchweld::causal_conv1d {
namespace {

TORCHWELD_HOST_DEVICE float* partials_of(const Params& params, int tap_or_bias) {
  return params.partials + int64_t{tap_or_bias} * params.plan.runs * params.channels;
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kBlockThreads, resident_blocks(true))
    backward(const __grid_constant__ Params params) {
  using Mine = Run<T, kAligned>;
  using Values = typename Mine::Values;
  __shared__ uint4 ring[2 * kRingVectors * kBlockThreads];
  Mine run(params);
  if (!run.exists()) return;
  Values grad_weight[kTaps] = {}, grad_bias{};

  run.for_each_segment([&](const Segment& segment) {
    // The next run's first tokens also send gradients to this one's last.
    const int top = min(segment.end + kHistory, segment.length) - 1;
    const int64_t x_stride = params.x.token_stride, grad_stride = params.grad_out.token_stride;
    // Inputs run kHistory turns ahead of upstream gradients.
    const auto cursor =
        [&, top, x_stride, grad_stride, oldest = top + 1, x = run.start_of(params.x, segment) + (top + 1) * x_stride,
         grad_out = run.start_of(params.grad_out, segment) + (top + 1 + kHistory) * grad_stride]() mutable {
          const int newest = --oldest + kHistory;
          return std::array{Source<T>{x -= x_stride, oldest >= 0},
                            Source<T>{grad_out -= grad_stride, newest <= top,
                                      is_near_end(segment.first_token + newest, params.tokens)}};
        };
    auto feed = feed_rows<2, kDepth<kAligned>>(run.columns, ring, kHistory + top + 1 - segment.begin, cursor);
    run.load_filter();
    // At the start of a turn, both are of the three positions up to that turn's.
    typename Mine::Window inputs, unfinished;
#pragma unroll
    for (int tap = kHistory - 1; tap >= 0; --tap) {
      Values fed[2];
      feed.take(fed);
      inputs[tap] = run.input_at(segment, top + 1 - kHistory + tap, fed[0]);
      unfinished[tap] =
          run.load_state(top + 1 == segment.length ? params.grad_final_state : nullptr, segment.sequence, tap);
    }

    int position = top + 1;
    T* result = run.result_of(segment.first_token + position);

    // A usual step also lies within the segment, and has its whole history within the sequence.
    const auto step = [&]<bool kUsual>(std::bool_constant<kUsual>) {
      --position;
      result -= params.channels;
      Values fed[2];
      feed.template take<!kUsual>(fed);
      Values &oldest = fed[0], &gradient = fed[1];
      if (!kUsual) oldest = run.input_at(segment, position - kHistory, oldest);
      const Values current = inputs[kHistory - 1];
      Values grad_x = unfinished[kHistory - 1];
#pragma unroll
      for (int tap = kHistory - 1; tap >= 0; --tap) {
        inputs[tap] = tap > 0 ? inputs[tap - 1] : oldest;
        unfinished[tap] = tap > 0 ? unfinished[tap - 1] : Values{};
      }

      if (kUsual || params.silu) {
        const Values z = run.template convolve<kUsual>(inputs, current);
#pragma unroll
        for (int i = 0; i < Mine::kChannels; ++i)
          gradient[i] = through_activation<T, Activation::kSilu>(gradient[i], z[i]);
      }
#pragma unroll
      for (int tap = 0; tap < kHistory; ++tap) {
        if (run.template has_tap<kUsual>(tap)) Mine::add_product(unfinished[tap], run.weight[tap], gradient);
      }
      if (!kUsual && position >= segment.end) return;
      Mine::add_product(grad_x, run.weight[kHistory], gradient);
      run.columns.store(result, grad_x);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap)
        Mine::add_product(grad_weight[tap], gradient, tap < kHistory ? inputs[tap] : current);
#pragma unroll
      for (int i = 0; i < Mine::kChannels; ++i) grad_bias[i] += gradient[i];
    };
#pragma unroll 1
    while (position > segment.begin) {
      step(std::false_type{});
      const bool may_end = !kAligned && is_near_end(segment.first_token + position - kDepth<kAligned>, params.tokens);
      const int lowest_usual =
          run.is_usual() && position <= segment.end && !may_end ? max(segment.begin, kHistory) : position;
#pragma unroll 1
      while (position - kTaps >= lowest_usual) {
#pragma unroll
        for (int turn = 0; turn < kTaps; ++turn) step(std::true_type{});
      }
    }
    if (segment.begin == 0) run.store_state_result(segment.sequence, unfinished);
  });

  let_next_kernel_start();
#pragma unroll
  for (int tap = 0; tap <= kTaps; ++tap) {
    if (tap < kTaps ? !run.has_tap(tap) : !params.bias.data) continue;
    float* partials = partials_of(params, tap) + int64_t{run.index} * params.channels;
    const Values& sums = tap < kTaps ? grad_weight[tap] : grad_bias;
    if constexpr (kAligned) {
      Columns<float, Mine::kChannels>{0, 1, Mine::kChannels}.store(partials + run.columns[0], sums);
    } else {
      run.columns.scatter(partials, sums);
    }
  }
}

}  // namespace

cudaError_t launch_backward(const Params& params, cudaStream_t stream) {
  TORCHWELD_TRY(with_type(params.dtype, [&]<class T>() {
    return launch(params.by_vectors ? backward<T, true> : backward<T, false>, grid_for(params.plan), stream, params);
  }));
  ColumnSumsBatch batch{};
  for (int tap = 0; tap < params.width; ++tap) {
    const float* partials = partials_of(params, tap + kTaps - params.width);
    batch.jobs[tap] = {partials, params.plan.runs, params.channels, params.grad_weight, tap, params.width};
  }
  batch.jobs[kTaps] = {partials_of(params, kTaps), params.plan.runs, params.channels, params.grad_bias};
  return launch_column_sums(batch, stream);
}

}  // namespace torchweld::causal_conv1d
