// What a call needs to know about each token. One block does it all, since the point is to spare the host a dozen
// launches: the products take thousands of times as long for each token.
#include <cassert>

#include "kernels/common/launch.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/linear_loss/params.h"

namespace torchweld::linear_loss {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads) describe_tokens(const TokenParams params) {
  int64_t counted = 0;
  for (int64_t token = threadIdx.x; token < params.tokens; token += kThreads) {
    const int64_t given = params.given_target ? params.given_target[token] : 0;
    const bool is_ignored = params.given_target && given == params.ignore_index;
    counted += !is_ignored;
    params.ignored[token] = is_ignored;
    params.one_where_counted[token] = is_ignored ? 0.f : 1.f;
    params.inverse_temperatures[token] = params.inverse_temperature;
#pragma unroll
    for (int column = 0; column < kCoefficients; ++column)
      params.coefficients[token * kCoefficients + column] = column == kOfTarget ? params.of_target : 0.f;
    if (!params.target) continue;
    const bool is_class = given >= 0 && given < params.classes;
    assert((is_class || is_ignored) && "each target must be in [0, classes) or equal ignore_index");
    params.target[token] = is_class ? given : 0;
  }
  counted = reduce_block(counted);
  if (threadIdx.x > 0) return;
  *params.divisor = static_cast<float>(counted > 0 ? counted : 1);
  *params.zero = 0;
  *params.one = 1;
}

}  // namespace

cudaError_t launch_describe_tokens(const TokenParams& params, cudaStream_t stream) {
  return launch(describe_tokens, {1, kThreads}, stream, params);
}

}  // namespace torchweld::linear_loss
