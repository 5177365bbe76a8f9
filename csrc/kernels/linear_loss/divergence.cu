// The statistics and the 16-bit gradient of a divergence between two rows of float32 logits. An ignored token's logits
// are not read.
//
// scan_rows       a block of up to 512 threads streams one pair of rows three times: for the two denominators, for
//                 the divergence and the pull, and for the gradient. It has under 1 KB of shared memory.
// write_gradient  a block of up to 256 threads takes up to 4096 classes of a row
#include "kernels/common/launch.cuh"
#include "kernels/common/logsumexp.cuh"
#include "kernels/linear_loss/rows.cuh"

namespace torchweld::linear_loss {
namespace {

constexpr int kScanThreads = 512;
constexpr int kInFlight = 2;

template <int kSize>
struct Logits {
  Floats<kSize> student, teacher;
};

struct Denominators {
  RunningSum student, teacher;
};

struct Sums {
  float divergence, pull;

  __device__ Sums operator+(const Sums& other) const { return {divergence + other.divergence, pull + other.pull}; }
};

struct Statistics {
  float largest, log_sum, teacher_largest, teacher_log_sum;
  Sums sums;
};
static_assert(sizeof(Statistics) == kDivergenceStatistics * sizeof(float));

// expm1f and log1pf would take most of the kernel's time. These take x <= 0, and err by about 2e-6 of their result.
constexpr float kSeriesReach = -0.125f;

__device__ __forceinline__ float exp_minus_one(float x, float exp_x) {
  const float series = x * (1 + x * (1.f / 2 + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120)))));
  return x > kSeriesReach ? series : exp_x - 1;
}

__device__ __forceinline__ float log_of_one_plus(float x) {
  const float series = x * (1 - x * (1.f / 2 - x * (1.f / 3 - x * (1.f / 4 - x * (1.f / 5 - x * (1.f / 6))))));
  return x > kSeriesReach ? series : __logf(fmaxf(1 + x, FLT_MIN));
}

// kMixes: neither model's share is 0.
template <bool kMixes>
struct Token {
  const DivergenceParams& params;
  int64_t index;
  float inverse_temperature = params.inverse_temperature[index];

  template <class Use>
  __device__ __forceinline__ void walk(Range range, const Use& use) const {
    const float *student = row_of<float>(params.logits, index), *teacher = row_of<float>(params.teacher_logits, index);
    walk_row<kInFlight>(
        range,
        [&]<int kSize>(int column, Width<kSize>) {
          return Logits<kSize>{Run<float, kSize>::load(student + column).unpack(),
                               Run<float, kSize>::load(teacher + column).unpack()};
        },
        use);
  }

  struct Terms : Sums {
    float student;
  };

  // Everything is found from the larger probability and the log of the ratio, which keeps close ones precise.
  __device__ __forceinline__ Terms compare(const Statistics& known, float logit, float teacher_logit) const {
    const float log_ratio = (logit - teacher_logit - (known.largest - known.teacher_largest)) * inverse_temperature -
                            (known.log_sum - known.teacher_log_sum);
    const bool student_leads = log_ratio > 0;
    const float log_leader =
        student_leads ? (logit - known.largest) * inverse_temperature - known.log_sum
                      : (teacher_logit - known.teacher_largest) * inverse_temperature - known.teacher_log_sum;
    const float ratio = fast_exp2(-fabsf(log_ratio) * kLog2e);
    const float leader = fast_exp2(log_leader * kLog2e), follower = leader * ratio;
    const float student = student_leads ? leader : follower, teacher = student_leads ? follower : leader;
    const float shortfall = exp_minus_one(-fabsf(log_ratio), ratio);

    if constexpr (!kMixes) {
      const float surplus = (student_leads ? -leader : leader) * shortfall;  // student - teacher
      if (params.teacher_share == 0) return {{surplus - teacher * log_ratio, surplus}, student};
      return {{student * log_ratio - surplus, student * log_ratio}, student};
    }
    const float leader_over_mixture =
        -log_of_one_plus(shortfall * (student_leads ? params.teacher_share : params.student_share));
    const float pull = params.student_share * student * (leader_over_mixture + fminf(log_ratio, 0.f));
    return {{pull + params.teacher_share * teacher * (leader_over_mixture - fmaxf(log_ratio, 0.f)), pull}, student};
  }

  template <class T>
  __device__ __forceinline__ void write_gradient(const Statistics& known, Range range) const {
    const float coefficient = params.coefficients[index * kCoefficients + kOfTarget];
    T* destination = row_of<T>(params.gradient, index);
    walk(range, [&]<int kSize>(int column, const Logits<kSize>& logits) {
      Floats<kSize> gradient;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const Terms terms = compare(known, logits.student[i], logits.teacher[i]);
        gradient[i] = coefficient * (terms.pull - terms.student * known.sums.pull);
      }
      store_run(destination + column, gradient);
    });
  }
};

template <class T, bool kMixes>
__global__ void __launch_bounds__(kScanThreads, 2) scan_rows(const __grid_constant__ DivergenceParams params) {
  __shared__ Denominators denominators_of_warps[kScanThreads / kWarpSize];
  __shared__ Sums sums_of_warps[kScanThreads / kWarpSize];
  if (params.ignored[blockIdx.x]) return write_ignored<T>(params, blockIdx.x, kDivergenceStatistics);
  const Token<kMixes> token{params, blockIdx.x};
  const Range all{0, params.classes};
  const float rate = token.inverse_temperature * kLog2e;

  const Denominators empty{RunningSum::empty(), RunningSum::empty()};
  Denominators both = empty;
  token.walk(all, [&](int /*column*/, const auto& logits) {
    both.student.add(logits.student, rate);
    both.teacher.add(logits.teacher, rate);
  });
  both = reduce_for_all(both, empty, denominators_of_warps, [&](const Denominators& a, const Denominators& b) {
    return Denominators{a.student.joined(b.student, rate), a.teacher.joined(b.teacher, rate)};
  });
  Statistics known{both.student.largest, logf(both.student.sum), both.teacher.largest, logf(both.teacher.sum)};

  Sums sums{};
  token.walk(all, [&]<int kSize>(int /*column*/, const Logits<kSize>& logits) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums = sums + token.compare(known, logits.student[i], logits.teacher[i]);
  });
  known.sums = reduce_for_all(sums, Sums{}, sums_of_warps, Sum{});
  if (threadIdx.x == 0) reinterpret_cast<Statistics*>(params.statistics)[token.index] = known;
  if (params.gradient_classes > 0) token.template write_gradient<T>(known, {0, params.gradient_classes});
}

template <class T, bool kMixes>
__global__ void __launch_bounds__(Segments::kMostThreads)
    write_gradient(const __grid_constant__ DivergenceParams params, const Segments segments) {
  const Token<kMixes> token{params, segments.row()};
  if (params.ignored[token.index]) return write_zeros(row_of<T>(params.gradient, token.index), segments.range());
  const Statistics known = reinterpret_cast<const Statistics*>(params.statistics)[token.index];
  token.template write_gradient<T>(known, segments.range());
}

bool mixes(const DivergenceParams& params) { return params.teacher_share != 0 && params.student_share != 0; }

}  // namespace

cudaError_t launch_divergence_scan(const DivergenceParams& params, cudaStream_t stream) {
  return with_16_bit_type(params.dtype, [&]<class T>() {
    return launch(mixes(params) ? scan_rows<T, true> : scan_rows<T, false>,
                  {params.tokens, threads_for(params.classes, kInFlight, kScanThreads)}, stream, params);
  });
}

cudaError_t launch_divergence_gradient(const DivergenceParams& params, cudaStream_t stream) {
  const Segments segments(params.classes, kInFlight);
  return with_16_bit_type(params.dtype, [&]<class T>() {
    return launch(mixes(params) ? write_gradient<T, true> : write_gradient<T, false>,
                  {params.tokens * segments.per_row, segments.threads}, stream, params, segments);
  });
}

}  // namespace torchweld::linear_loss
