// The gate's activation, which every kernel applies as it reads g.
#pragma once

#include "kernels/common/rowwise/columns.cuh"
#include "kernels/gated_delta_rule/params.h"

namespace torchweld::gated_delta_rule {

struct Gate {
  float log_decay;
  float slope;  // its derivative by g
};

// Both are accurate in relative terms, since a long memory is made of gates near 0.
struct Logistic {
  float softplus, sigmoid, sigmoid_slope;

  __device__ __forceinline__ explicit Logistic(float x) {
    const float small = fast_exp2(-fabsf(x) * kLog2e), reciprocal = fast_reciprocal(1 + small);
    const float series = small * fmaf(small, fmaf(small, 1.f / 3, -0.5f), 1);
    softplus = fmaxf(x, 0) + (small < 0x1p-6f ? series : fast_log2(1 + small) * kLn2);
    sigmoid = x < 0 ? small * reciprocal : reciprocal;
    sigmoid_slope = small * reciprocal * reciprocal;
  }
};

// That of one head. Its argument is g plus the bias.
class GateActivation {
 public:
  __device__ __forceinline__ GateActivation(const Params& params, int head)
      : params_(params), a_log_(load_or(params.a_log, head, 0)) {}

  // Calls `use(activate)` with the activation that applies, so that many gates share the branch.
  template <class Use>
  __device__ __forceinline__ void dispatch(const Use& use) const {
    if (!params_.a_log.data) return use([](float x) { return Gate{x, 1}; });
    const float rate = fast_exp2(a_log_ * kLog2e), bound = params_.gate_lower_bound;
    if (bound < 0) {
      use([&](float x) {
        const Logistic logistic(rate * x);
        return Gate{bound * logistic.sigmoid, bound * rate * logistic.sigmoid_slope};
      });
    } else {
      use([&](float x) {
        const Logistic logistic(x);
        return Gate{-rate * logistic.softplus, -rate * logistic.sigmoid};
      });
    }
  }

  __device__ __forceinline__ Gate operator()(float x) const {
    Gate gate;
    dispatch([&](const auto& activate) { gate = activate(x); });
    return gate;
  }

 private:
  const Params& params_;
  float a_log_;
};

// A gate that forgets everything has no gradient, and must not keep the rounding errors of the sums that give it.
struct Decay {
  float factor, slope;

  __device__ __forceinline__ explicit Decay(const Gate& gate)
      : factor(fast_exp2(gate.log_decay * kLog2e)), slope(factor == 0 ? 0.f : gate.slope) {}
};

// Eight adjacent numbers of any dtype, not yet unpacked so that they can be in flight.
struct RawEight {
  uint4 vectors[2];

  // `index` is a multiple of 8.
  __device__ __forceinline__ static const uint4* address(const AnyFloats& tensor, int64_t index) {
    return static_cast<const uint4*>(tensor.data) + (index >> (tensor.dtype == Dtype::kFloat32 ? 2 : 3));
  }

  __device__ __forceinline__ static RawEight load(const AnyFloats& tensor, int64_t index, bool exists = true) {
    const uint4* first = address(tensor, index);
    return {{exists ? __ldg(first) : uint4{}, exists && tensor.dtype == Dtype::kFloat32 ? __ldg(first + 1) : uint4{}}};
  }

  __device__ __forceinline__ Floats<8> unpack(Dtype dtype) const {
    if (dtype == Dtype::kBFloat16) return Vector<bfloat16>{vectors[0]}.unpack();
    if (dtype == Dtype::kFloat16) return Vector<float16>{vectors[0]}.unpack();
    Floats<8> values;
    memcpy(&values, vectors, sizeof(values));
    return values;
  }
};

__device__ __forceinline__ void store_eight(const AnyFloats& tensor, int64_t index, const Floats<8>& values) {
  uint4* first = const_cast<uint4*>(RawEight::address(tensor, index));
  if (tensor.dtype == Dtype::kFloat32) {
    __stwb(first, Vector<float>::pack({values[0], values[1], values[2], values[3]}).bits);
    __stwb(first + 1, Vector<float>::pack({values[4], values[5], values[6], values[7]}).bits);
  } else {
    __stwb(first,
           tensor.dtype == Dtype::kBFloat16 ? Vector<bfloat16>::pack(values).bits : Vector<float16>::pack(values).bits);
  }
}

struct EightDecays {
  Floats<8> decays, slopes;
};

// For one token and head, the channels from `first`.
__device__ __forceinline__ EightDecays load_channel_gates(const Params& params, const GateActivation& activation,
                                                          int64_t gate_index, int head, int first) {
  const int64_t key_dim = params.sizes.key_dim;
  const RawEight raw_bias = RawEight::load(params.gate_bias, head * key_dim + first, params.gate_bias.data);
  const Floats<8> raw = RawEight::load(params.g, gate_index * key_dim + first).unpack(params.g.dtype);
  const Floats<8> bias = raw_bias.unpack(params.gate_bias.dtype);
  EightDecays gates;
  activation.dispatch([&](const auto& activate) {
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const Decay decay(activate(raw[index] + bias[index]));
      gates.decays[index] = decay.factor;
      gates.slopes[index] = decay.slope;
    }
  });
  return gates;
}

}  // namespace torchweld::gated_delta_rule
