// The work for each token that ops/linear_loss/tokens.h describes. One block of 1024 threads does each step, since the
// point is to spare the host launches: the products take thousands of times as long for each token.
#include <cassert>

#include "kernels/common/launch.cuh"
#include "kernels/linear_loss/rows.cuh"

namespace torchweld::linear_loss {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads) describe_tokens(const DescribeParams params) {
  int64_t counted = 0;
  for (int64_t token = threadIdx.x; token < params.tokens; token += kThreads) {
    const int64_t given = params.given_target ? params.given_target[token] : 0;
    const bool is_ignored = params.given_target && given == params.ignore_index;
    counted += !is_ignored;
    params.ignored[token] = is_ignored;
    params.inverse_temperatures[token] = params.inverse_temperature;
#pragma unroll
    for (int column = 0; column < kCoefficients; ++column)
      params.coefficients[token * kCoefficients + column] = column == kOfTarget ? params.of_target : 0.f;
    if (!params.target) continue;
    const bool is_class = given >= 0 && given < params.classes;
    assert((is_class || is_ignored) && "each target must be in [0, weight.shape[0]) or equal ignore_index");
    params.target[token] = is_class ? given : 0;
  }
  counted = reduce_block(counted);
  if (threadIdx.x == 0) *params.counted = static_cast<float>(counted > 0 ? counted : 1);
}

__global__ void __launch_bounds__(kThreads) write_terms(const TermParams params) {
  double sum = 0;
#pragma unroll 4
  for (int64_t token = threadIdx.x; token < params.tokens; token += kThreads) {
    const float term = number_or(params.terms, token, 0) - number_or(params.less, token, 0);
    sum += term;
    if (!params.is_summed) params.out[token] = term;
  }
  sum = reduce_block(sum);
  if (threadIdx.x == 0 && params.is_summed) *params.out = static_cast<float>(sum / number_or(params.divisor, 0, 1));
}

__global__ void __launch_bounds__(kThreads) find_row_factors(const FactorParams params) {
  const float divisor = number_or(params.divisor, 0, 1);
#pragma unroll 4
  for (int64_t token = threadIdx.x; token < params.tokens; token += kThreads) {
    const float upstream = number_or(params.upstream, token, 1) / divisor, left = number_or(params.left_out, token, 0);
    params.factors[token] = params.ignored[token] ? 0.f : upstream * (left == 0 ? 1.f : left);
  }
}

}  // namespace

cudaError_t launch_describe_tokens(const DescribeParams& params, cudaStream_t stream) {
  return launch(describe_tokens, {1, kThreads}, stream, params);
}

cudaError_t launch_write_terms(const TermParams& params, cudaStream_t stream) {
  return launch(write_terms, {1, kThreads}, stream, params);
}

cudaError_t launch_row_factors(const FactorParams& params, cudaStream_t stream) {
  return launch(find_row_factors, {1, kThreads}, stream, params);
}

}  // namespace torchweld::linear_loss
