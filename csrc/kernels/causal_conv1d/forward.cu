// Forward of causal_conv1d.
//
// Tiling:  a thread takes 16 bytes' worth of channels along a run of tokens, with their filter and the last three
//          inputs in registers. The runs fill the GPU once. Warps share nothing, so there is no barrier.
// Memory:  24 KB a block, for each thread's next 12 tokens.
#include "kernels/causal_conv1d/run.cuh"

namespace torchweld::causal_conv1d {
namespace {

template <class T, bool kAligned>
__global__ void __launch_bounds__(kBlockThreads, resident_blocks(false))
    forward(const __grid_constant__ Params params) {
  using Mine = Run<T, kAligned>;
  using Values = typename Mine::Values;
  __shared__ uint4 ring[kRingVectors * kBlockThreads];
  Mine run(params);
  run.check_bounds();
  if (!run.exists()) return;

  run.for_each_segment([&](const Segment& segment) {
    const int64_t stride = params.x.token_stride;
    int turns = segment.end - segment.begin;
    const auto cursor = [&, stride, position = segment.begin - kHistory - 1,
                         x = run.start_of(params.x, segment) + (segment.begin - kHistory - 1) * stride]() mutable {
      ++position;
      return std::array{
          Source<T>{x += stride, position >= 0, is_near_end(segment.first_token + position, params.tokens)}};
    };
    auto feed = feed_rows<1, kDepth<kAligned>>(run.columns, ring, kHistory + turns, cursor);
    run.load_filter();
    typename Mine::Window window;
#pragma unroll
    for (int tap = 0; tap < kHistory; ++tap) {
      Values fed[1];
      feed.take(fed);
      window[tap] = run.input_at(segment, segment.begin - kHistory + tap, fed[0]);
    }
    T* out = run.result_of(segment.first_token + segment.begin);

    const auto step = [&]<bool kUsual>(std::bool_constant<kUsual>) {
      Values current[1];
      feed.template take<!kUsual>(current);
      Values z = run.template convolve<kUsual>(window, current[0]);
      if (kUsual || params.silu) {
#pragma unroll
        for (float& value : z.values) value = activate<T, Activation::kSilu>(value);
      }
      run.columns.store(out, z);
      out += params.channels;
      --turns;
#pragma unroll
      for (int tap = 0; tap < kHistory; ++tap) window[tap] = tap + 1 < kHistory ? window[tap + 1] : current[0];
    };
    const bool may_end = !kAligned && is_near_end(segment.first_token + segment.end, params.tokens);
    const int fewest_usual = kTaps + (may_end ? kRowsNearEnd + kDepth<kAligned> : 0);
#pragma unroll 1
    while (run.is_usual() && turns >= fewest_usual) {
#pragma unroll
      for (int turn = 0; turn < kTaps; ++turn) step(std::true_type{});
    }
#pragma unroll 1
    while (turns > 0) step(std::false_type{});
    if (segment.ends_sequence()) run.store_state_result(segment.sequence, window);
  });
}

}  // namespace

cudaError_t launch_forward(const Params& params, cudaStream_t stream) {
  return with_type(params.dtype, [&]<class T>() {
    return launch(params.by_vectors ? forward<T, true> : forward<T, false>, grid_for(params.plan), stream, params);
  });
}

}  // namespace torchweld::causal_conv1d
