// Short sequences that have no initial or final state, forward and backward, for either kind of gate.
// With S = 0 and D = 0, the formulas of a chunk hold only products of two tokens, so nothing of size K x V is formed
// and there is no workspace. All is float32, and the work grows with the longest sequence of a tile.
//
// Tiling:  a block takes a tile, the short sequences among 32 adjacent tokens, one token for each lane, and the
//          value heads of one key head. A warp takes 16 key and 16 value features. A matrix of pairs is held by
//          diagonals, so a token meets the one `distance` before it by a shuffle. Predicates keep sequences apart, and
//          never a multiplication by zero, so that no NaN crosses a bound.
// Memory:  16 KB for the matrices, and 8 KB through which the warps' sums are reduced.
#include "kernels/common/host/launch.cuh"
#include "kernels/common/mma/fragment.cuh"
#include "kernels/gated_delta_rule/gate.cuh"

namespace torchweld::gated_delta_rule {
namespace {

constexpr int kFeatures = 16, kMaxWarps = 256 / kFeatures;

// One pair of numbers for each token.
using Diagonal = float2[kWarpSize];

struct SharedStorage {
  Diagonal products[kWarpSize];   // P and L
  Diagonal gradients[kWarpSize];  // E and N. The main diagonal has the gradient of beta in the place of N.
  Diagonal of_warps[2][kMaxWarps];
  Diagonal totals;
};

template <int kSize>
__device__ __forceinline__ float dot(const Floats<kSize>& left, const Floats<kSize>& right) {
  float sum = 0;
#pragma unroll
  for (int index = 0; index < kSize; ++index) sum = fmaf(left[index], right[index], sum);
  return sum;
}

// Gives `value_at(index)` for each index.
template <int kSize, class ValueAt>
__device__ __forceinline__ Floats<kSize> make_floats(const ValueAt& value_at) {
  Floats<kSize> values;
#pragma unroll
  for (int index = 0; index < kSize; ++index) values[index] = value_at(index);
  return values;
}

template <int kSize>
__device__ __forceinline__ Floats<kSize> from_lane(const Floats<kSize>& values, int lane) {
  return make_floats<kSize>([&](int index) { return __shfl_sync(kFullWarpMask, values[index], lane & 31); });
}

template <int kSize>
__device__ __forceinline__ Floats<kSize> times(const Floats<kSize>& values, float factor) {
  return make_floats<kSize>([&](int index) { return values[index] * factor; });
}

template <int kSize>
__device__ __forceinline__ void add_multiple(Floats<kSize>& sums, float factor, const Floats<kSize>& values) {
  sums = make_floats<kSize>([&](int index) { return fmaf(factor, values[index], sums[index]); });
}

// Turns each token's key from `distance` tokens back, as decayed since, into that from one token further back.
template <int kSize>
__device__ __forceinline__ void step_back(Floats<kSize>& keys, const Floats<kSize>& decays) {
  const Floats<kSize> earlier = from_lane(keys, lane_index() - 1);
  keys = make_floats<kSize>([&](int index) { return earlier[index] * decays[index]; });
}

// The work of one block on one tile.
template <class T>
class PairwiseTile {
  using Slice = Floats<kFeatures>;

 public:
  // Bit i of the masks tells whether token `first + i` starts one of the tile's sequences, and whether it is in one.
  __device__ __forceinline__ PairwiseTile(const Params& params, SharedStorage& smem, int batch, int first,
                                          uint32_t starts, uint32_t tokens, int key_head)
      : params_(params),
        smem_(smem),
        span_{batch, first, kWarpSize},
        key_head_(key_head),
        lane_(lane_index()),
        exists_(tokens >> lane_ & 1) {
    const uint32_t through_own = (2u << lane_) - 1, later = (starts | ~tokens) & ~through_own;
    before_ = exists_ ? lane_ - (31 - __clz(starts & through_own)) : 0;
    after_ = exists_ ? (later ? __ffs(later) - 1 : kWarpSize) - lane_ - 1 : 0;
    farthest_ = warp_reduce(before_, kWarpSize, [](int a, int b) { return max(a, b); });
    __syncthreads();  // the tile before has been read
    if (!params.normalize) return;
    const Slice q = queries<kFeatures>(), k = keys<kFeatures>();
    const float2 squares = total({dot(q, q), dot(k, k)});
    inverse_norms_ = {rsqrtf(squares.x + kNormEpsilon), rsqrtf(squares.y + kNormEpsilon)};
  }

  __device__ __forceinline__ void run(const ForwardParams& params) {
    for (int head = first_head(); head < first_head() + params.sizes.group(); ++head) {
      Slice deltas = load_row<kFeatures>(params.v, head, params.sizes.value_dim), out{};
      const float beta = beta_of(head);
      form_products(head);
      substitute(deltas, beta, &out);
      store_row(params.out, head, params.sizes.value_dim, times(out, params.scale));
    }
  }

  __device__ __forceinline__ void run(const BackwardParams& params) {
    Floats<8> grad_q[2] = {}, grad_k[2] = {};
    for (int head = first_head(); head < first_head() + params.sizes.group(); ++head) {
      form_products(head);
      form_gradients(params, head);
      float grad_gate = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        grad_gate += through_products(params, head, 8 * half, grad_q[half], grad_k[half]);
      if (params.sizes.gating == Gating::kChannel) continue;
      grad_gate = total({grad_gate, 0}).x;
      if (exists_ && threadIdx.x < kWarpSize) store(params.grad_g, gate_index(head), grad_gate);
    }

    Slice of_q = make_floats<kFeatures>([&](int index) { return grad_q[index / 8][index % 8]; });
    Slice of_k = make_floats<kFeatures>([&](int index) { return grad_k[index / 8][index % 8]; });
    if (params.normalize) {
      const Slice q = queries<kFeatures>(), k = keys<kFeatures>();
      const float2 radial = total({dot(q, of_q), dot(k, of_k)});
      add_multiple(of_q, -radial.x, q);
      add_multiple(of_k, -radial.y, k);
    }
    store_row(params.grad_q, key_head_, params.sizes.key_dim, times(of_q, inverse_norms_.x));
    store_row(params.grad_k, key_head_, params.sizes.key_dim, times(of_k, inverse_norms_.y));
  }

 private:
  __device__ __forceinline__ int first_head() const { return key_head_ * params_.sizes.group(); }
  __device__ __forceinline__ int64_t gate_index(int head) const { return params_.gate_index(span_, lane_, head); }
  __device__ __forceinline__ float beta_of(int head) const {
    return exists_ ? load(params_.beta, gate_index(head)) : 0.f;
  }
  __device__ __forceinline__ static int feature(int offset) { return threadIdx.x / kWarpSize * kFeatures + offset; }

  // Features that do not exist read as zeros.
  template <int kSize>
  __device__ __forceinline__ Floats<kSize> load_row(const HeadTensor& tensor, int head, int size,
                                                    int offset = 0) const {
    const uint4* first = opaque(vector_at(tensor, span_.batch, span_.first + lane_, head, feature(offset)));
    Vector<T> vectors[kSize / 8];
#pragma unroll
    for (int index = 0; index < kSize / 8; ++index)
      vectors[index].bits = exists_ && feature(offset + 8 * index) < size ? __ldg(first + index) : uint4{};
    return make_floats<kSize>([&](int index) { return vectors[index / 8].unpack()[index % 8]; });
  }

  __device__ __forceinline__ void store_row(const HeadTensor& tensor, int head, int size, const Slice& values) const {
#pragma unroll
    for (int offset = 0; offset < kFeatures; offset += 8) {
      const auto packed = Vector<T>::pack(make_floats<8>([&](int index) { return values[offset + index]; }));
      if (exists_ && feature(offset) < size)
        __stwb(vector_at(tensor, span_.batch, span_.first + lane_, head, feature(offset)), packed.bits);
    }
  }

  // These are read again wherever they are needed, to spare registers. The scale goes with out and its gradient.
  template <int kSize>
  __device__ __forceinline__ Floats<kSize> queries(int offset = 0) const {
    return times(load_row<kSize>(params_.q, key_head_, params_.sizes.key_dim, offset), inverse_norms_.x);
  }

  template <int kSize>
  __device__ __forceinline__ Floats<kSize> keys(int offset = 0) const {
    return times(load_row<kSize>(params_.k, key_head_, params_.sizes.key_dim, offset), inverse_norms_.y);
  }

  // The gate of a sequence's first token has nothing to decay, and is not read.
  __device__ __forceinline__ EightDecays gates(int head, int offset) const {
    if (before_ == 0 || feature(offset) >= params_.sizes.key_dim) return {};
    const GateActivation activation(params_, head);
    if (params_.sizes.gating == Gating::kChannel)
      return load_channel_gates(params_, activation, gate_index(head), head, feature(offset));
    const Decay decay(activation(load(params_.g, gate_index(head)) + load_or(params_.gate_bias, head, 0)));
    return {make_floats<8>([&](int) { return decay.factor; }), make_floats<8>([&](int) { return decay.slope; })};
  }

  // The warps take turns at adding their parts. The sums may be read after the next barrier.
  __device__ __forceinline__ void sum_over_warps(const float2& part, Diagonal& sums) {
    const int warps = blockDim.x / kWarpSize, warp = threadIdx.x / kWarpSize;
    auto& parts = smem_.of_warps[buffer_ ^= 1];
    parts[warp][lane_] = part;
    __syncthreads();
    turn_ = turn_ + 1 == warps ? 0 : turn_ + 1;
    if (warp != turn_) return;
    float2 sum{};
    for (int other = 0; other < warps; ++other) sum = {sum.x + parts[other][lane_].x, sum.y + parts[other][lane_].y};
    sums[lane_] = sum;
  }

  __device__ __forceinline__ float2 total(const float2& part) {
    sum_over_warps(part, smem_.totals);
    __syncthreads();
    return smem_.totals[lane_];
  }

  __device__ __forceinline__ void form_products(int head) {
    const Slice q = queries<kFeatures>(), k = keys<kFeatures>();
    const Floats<8> halves[] = {gates(head, 0).decays, gates(head, 8).decays};
    const Slice decays = make_floats<kFeatures>([&](int index) { return halves[index / 8][index % 8]; });
    Slice earlier = k;
#pragma unroll 1
    for (int distance = 0; distance <= farthest_; ++distance) {
      sum_over_warps({dot(q, earlier), dot(k, earlier)}, smem_.products[distance]);
      step_back(earlier, decays);
    }
    __syncthreads();
  }

  // Turns V into U. Each step takes the write of one token of each sequence out of the later ones.
  __device__ __forceinline__ void substitute(Slice& deltas, float beta, Slice* out = nullptr) const {
#pragma unroll 1
    for (int distance = before_; distance >= before_ - farthest_; --distance) {
      const Slice pivot = from_lane(deltas, lane_ - distance);
      const float pivot_beta = __shfl_sync(kFullWarpMask, beta, (lane_ - distance) & 31);
      if (distance < 0) continue;
      const float2 products = smem_.products[distance][lane_];
      if (out) add_multiple(*out, products.x * pivot_beta, pivot);
      if (distance > 0) add_multiple(deltas, -products.y * pivot_beta, pivot);
    }
  }

  // Finds Z by back substitution, writes the gradients of v and beta, and leaves E and N.
  __device__ __forceinline__ void form_gradients(const BackwardParams& params, int head) {
    const int size = params.sizes.value_dim;
    const float beta = beta_of(head);
    const Slice grad_out = times(load_row<kFeatures>(params.grad_out, head, size), params.scale);
    Slice z = times(grad_out, smem_.products[0][lane_].x);
#pragma unroll 1
    for (int distance = farthest_ - before_; distance > -before_; --distance) {
      const bool is_later = distance > 0 && distance <= after_;
      const float2 products = is_later ? smem_.products[distance][lane_ + distance] : float2{};
      const float pivot_beta = __shfl_sync(kFullWarpMask, beta, (lane_ + distance) & 31);
#pragma unroll
      for (int index = 0; index < kFeatures; ++index) {
        const float upstream = __shfl_sync(kFullWarpMask, grad_out[index], (lane_ + distance) & 31);
        const float pivot = __shfl_sync(kFullWarpMask, z[index], (lane_ + distance) & 31);
        if (is_later) z[index] = fmaf(products.x, upstream, fmaf(-products.y * pivot_beta, pivot, z[index]));
      }
    }
    store_row(params.grad_v, head, size, times(z, beta));

    Slice deltas = load_row<kFeatures>(params.v, head, size);
    substitute(deltas, beta);
#pragma unroll 1
    for (int distance = 0; distance <= farthest_; ++distance) {
      const float earlier_beta = __shfl_sync(kFullWarpMask, beta, (lane_ - distance) & 31);
      sum_over_warps(
          {earlier_beta * dot(grad_out, deltas), (distance == 0 ? 1 : -beta * earlier_beta) * dot(z, deltas)},
          smem_.gradients[distance]);
      deltas = from_lane(deltas, lane_ - 1);
    }
    __syncthreads();
    if (exists_ && threadIdx.x < kWarpSize) store(params.grad_beta, gate_index(head), smem_.gradients[0][lane_].y);
  }

  // Adds one head's part to the gradients of 8 features of q and k. Writes those of their gates, or gives their sum.
  __device__ __forceinline__ float through_products(const BackwardParams& params, int head, int offset,
                                                    Floats<8>& grad_q, Floats<8>& grad_k) const {
    const Floats<8> q = queries<8>(offset), k = keys<8>(offset);
    const EightDecays gate = gates(head, offset);
    // A pair counts for the gates after its earlier token through its later one.
    Floats<8> gate_terms{}, earlier = k;
#pragma unroll 1
    for (int distance = 1; distance <= farthest_; ++distance) {
      step_back(earlier, gate.decays);
      if (distance > before_) continue;
      const float2 pair = smem_.gradients[distance][lane_];
      add_multiple(grad_q, pair.x, earlier);
      add_multiple(grad_k, pair.y, earlier);
#pragma unroll
      for (int index = 0; index < 8; ++index)
        gate_terms[index] = fmaf(fmaf(pair.x, q[index], pair.y * k[index]), earlier[index], gate_terms[index]);
    }
    // The same pairs for their earlier token, by Horner's rule.
    Floats<8> from_later{};
#pragma unroll 1
    for (int distance = farthest_; distance > 0; --distance) {
      const float2 pair = smem_.gradients[distance][lane_];
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        const float sum = fmaf(pair.x, q[index], fmaf(pair.y, k[index], from_later[index]));
        const float received = __shfl_down_sync(kFullWarpMask, sum * gate.decays[index], 1);
        from_later[index] = after_ > 0 ? received : 0.f;
      }
    }
    const float own_pair = smem_.gradients[0][lane_].x;
    add_multiple(grad_q, own_pair, k);
    add_multiple(grad_k, own_pair, q);
    add_multiple(grad_k, 1, from_later);

    gate_terms = make_floats<8>([&](int index) { return fmaf(-k[index], from_later[index], gate_terms[index]); });
#pragma unroll 1
    for (int distance = 1; distance <= farthest_; distance *= 2) {
      const Floats<8> later = from_lane(gate_terms, lane_ + distance);
      if (distance <= after_) add_multiple(gate_terms, 1, later);
    }
    gate_terms = make_floats<8>([&](int index) { return gate_terms[index] * gate.slopes[index]; });
    if (params.sizes.gating == Gating::kChannel && exists_ && feature(offset) < params.sizes.key_dim)
      store_eight(params.grad_g, gate_index(head) * params.sizes.key_dim + feature(offset), gate_terms);
    return dot(gate_terms, make_floats<8>([](int) { return 1.f; }));
  }

  const Params& params_;
  SharedStorage& smem_;
  const TokenSpan span_;
  const int key_head_, lane_;
  const bool exists_;
  int before_, after_;  // the tokens of this lane's sequence on either side of it
  int farthest_;        // the largest distance between two tokens of any sequence
  float2 inverse_norms_{1, 1};
  int buffer_ = 0, turn_ = 0;
};

// A packed call's block looks at up to 32 windows, `stride` apart, since most may have no short sequence. A dense call
// has a block for each sequence.
template <class T, class AnyParams>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    pairwise(const __grid_constant__ AnyParams params, int stride) {
  __shared__ SharedStorage smem;
  const Chunking& chunking = params.plan.chunking;
  const int key_head = blockIdx.x % params.sizes.key_heads, first = blockIdx.x / params.sizes.key_heads;
  const bool is_packed = params.sizes.is_packed;
  const int own = first + lane_index() * stride;
  const bool has_work = is_packed ? own < chunking.windows() && chunking.window_table[own].starts : lane_index() == 0;
  uint32_t windows = __ballot_sync(kFullWarpMask, has_work);
  bool takes_rest = false;
  while (windows) {
    const int index = is_packed ? first + (__ffs(windows) - 1) * stride : 0;
    const Window window =
        is_packed ? chunking.window_table[index] : Window{1, (uint64_t{1} << params.sizes.tokens) - 1};
    // If a window's sequences do not fit the lanes, the last one is a tile of its own.
    const int last = 31 - __clz(window.starts), begin = takes_rest ? last : __ffs(window.starts) - 1;
    takes_rest = window.tokens >> begin >> kWarpSize != 0;
    const uint32_t tokens = (takes_rest ? window.tokens & ((1u << last) - 1) : window.tokens) >> begin;
    PairwiseTile<T>(params, smem, is_packed ? 0 : first, index * kWindow + begin, window.starts >> begin, tokens,
                    key_head)
        .run(params);
    if (!takes_rest) windows &= windows - 1;
  }
}

template <class AnyParams>
cudaError_t launch_pairwise(const AnyParams& params, cudaStream_t stream) {
  constexpr int kWaves = 8;
  const Sizes& sizes = params.sizes;
  const int windows = params.plan.chunking.windows(), filling = ceil_div(kWaves * params.gpu.num_sms, sizes.key_heads);
  const int stride = std::clamp(filling, ceil_div(windows, kWarpSize), windows);
  const Grid grid{int64_t{sizes.is_packed ? stride : sizes.batch} * sizes.key_heads,
                  ceil_div(std::max(sizes.key_dim, sizes.value_dim), kFeatures) * kWarpSize};
  return with_16_bit_type(params.dtype,
                          [&]<class T>() { return launch(pairwise<T, AnyParams>, grid, stream, params, stride); });
}

}  // namespace

cudaError_t launch_pairwise_forward(const ForwardParams& params, cudaStream_t stream) {
  return launch_pairwise(params, stream);
}

cudaError_t launch_pairwise_backward(const BackwardParams& params, cudaStream_t stream) {
  return launch_pairwise(params, stream);
}

}  // namespace torchweld::gated_delta_rule
