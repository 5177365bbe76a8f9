// Attention backward on Hopper. Persistent blocks keep a tile of keys and stream tiles of 64 queries. Scores are
// transposed, so that P and dS feed dV and dK from registers. One thread loads; backward_block.cuh covers dQ.
//
// Backward       to 192/128: 128 keys, of which each of two warpgroups owns 64, with their dK and dV.
//                At 192/128: K 48 + V 32 + Q 2 x 24 + dO 2 x 16 + dS 2 x 16 + dQ 32 KB.
// WideBackward   at 256, where dK and dV of 64 keys would fill a warpgroup's registers: 64 keys. One warpgroup makes P
//                and dV, and the other dS and dK. K 32 + V 32 + Q 2 x 32 + dO 2 x 32 + P 2 x 8 + dS 2 x 8 KB.
#pragma once

#include <optional>

#include "kernels/attention/sm90/backward_block.cuh"

namespace torchweld::attention {

template <class T, int kKeyDim, int kValueDim, bool kGeneral>
class Backward : public BackwardBlock<T, kKeyDim, kValueDim> {
  using Block = BackwardBlock<T, kKeyDim, kValueDim>;
  using Block::params_, Block::shared_, Block::turn_;

 public:
  __device__ __forceinline__ Backward(const BackwardParams& params, const Maps& maps) : Block(params) {
    this->start(maps, [&] { shared_.queue.follow([&](const typename Block::Item& item) { compute(item); }); });
  }

 private:
  // Whether there are registers to keep two products in flight at every point.
  static constexpr bool kRoomy = kKeyDim <= 128 && !kGeneral;

  __device__ __forceinline__ void compute(const typename Block::Item& item) {
    const int first_row = this->warpgroup_ * kWarpgroupRows;
    Accumulator<kKeyDim> grad_k{};
    Accumulator<kValueDim> grad_v{};

    this->for_each_step(item, [&]<bool kFirst>(const BackwardStep& step, bool masked, const auto& add_previous) {
      const uint32_t stage = shared_.q_ring.wait(turn_);
      Accumulator<kBackwardRows> scores, grad_weights;
      const auto start_grad_weights = [&] {
        multiply<T>(grad_weights, rows(shared_.v, first_row), rows(shared_.grad_out[stage]));
      };
      const PerColumn log2_sum(shared_.row_terms[stage].log2_sum);  // ahead of the products, which crowd shared memory
      multiply<T>(scores, rows(shared_.k, first_row), rows(shared_.q[stage]));
      shared_.grad_out_ring.wait(turn_);
      if constexpr (kRoomy) start_grad_weights();
      finish<kRoomy>(scores);

      const Weights<T, kGeneral, kBackwardRows> weights(params_, item, step, step.first_query(), masked,
                                                        item.first_key + first_row + warp_row(), scores, log2_sum);
      const auto load_delta = [&] { return PerColumn(shared_.row_terms[stage].delta); };
      std::optional<PerColumn<kBackwardRows>> early_delta;
      if constexpr (kRoomy) early_delta = load_delta();
      if constexpr (!kRoomy && !kGeneral) start_grad_weights();
      multiply_add<T>(grad_v, weights.kept, columns(shared_.grad_out[stage]));
      if constexpr (kGeneral) {
        finish(grad_v);  // frees the registers of P
        start_grad_weights();
      }
      finish<!kGeneral>(grad_weights);

      const auto grad_scores =
          score_gradients<kGeneral>(params_, weights.slopes(), grad_weights, kRoomy ? *early_delta : load_delta());
      typename Block::GradQ grad_q;
      if constexpr (kRoomy && !kFirst) {
        this->publish_grad_scores(grad_scores, first_row);
        finish(grad_v);
        shared_.grad_out_ring.release(turn_);
        this->start_grad_q(grad_q);
        multiply_add<T>(grad_k, grad_scores, columns(shared_.q[stage]));
        finish<1>(grad_q);
        add_previous(grad_q);
        finish(grad_k);
        shared_.q_ring.release(turn_);
      } else {
        multiply_add<T>(grad_k, grad_scores, columns(shared_.q[stage]));
        this->publish_grad_scores(grad_scores, first_row);
        finish<1>(grad_v);
        shared_.grad_out_ring.release(turn_);
        finish(grad_k);
        shared_.q_ring.release(turn_);
        if constexpr (!kFirst) {
          this->start_grad_q(grad_q);
          finish(grad_q);
          add_previous(grad_q);
        }
      }
    });
    write_grad_v<T>(params_, item.work, item.first_key + first_row + warp_row(), grad_v);
    write_grad_k<T>(params_, item.work, item.first_key + first_row + warp_row(), grad_k);
  }
};

template <class T, int kDim, bool kGeneral>
class WideBackward : public BackwardBlock<T, kDim, kDim> {
  using Block = BackwardBlock<T, kDim, kDim>;
  using Block::params_, Block::shared_, Block::turn_;

 public:
  __device__ __forceinline__ WideBackward(const BackwardParams& params, const Maps& maps) : Block(params) {
    this->start(maps, [&] {
      if (this->warpgroup_ == 0) {
        shared_.queue.follow([&](const typename Block::Item& item) { compute_grad_v(item); });
      } else {
        shared_.queue.follow([&](const typename Block::Item& item) { compute_grad_k(item); });
      }
    });
  }

 private:
  // Ends a step whose product into `gradient` is in flight. Its dQ is added while that finishes.
  template <bool kFirst, class AddPrevious>
  __device__ __forceinline__ void end_step(Accumulator<kDim>& gradient, Ring<Block::kStages>& still_read,
                                           const AddPrevious& add_previous) {
    typename Block::GradQ grad_q;
    if constexpr (!kFirst) this->start_grad_q(grad_q);
    finish<!kFirst>(gradient);
    still_read.release(turn_);
    if constexpr (!kFirst) {
      finish(grad_q);
      add_previous(grad_q);
    }
  }

  __device__ __forceinline__ void compute_grad_v(const typename Block::Item& item) {
    Accumulator<kDim> grad_v{};
    this->for_each_step(item, [&]<bool kFirst>(const BackwardStep& step, bool masked, const auto& add_previous) {
      const uint32_t stage = shared_.q_ring.wait(turn_);
      Accumulator<kBackwardRows> scores;
      const PerColumn log2_sum(shared_.row_terms[stage].log2_sum);
      multiply<T>(scores, rows(shared_.k), rows(shared_.q[stage]));
      finish(scores);
      const Weights<T, kGeneral, kBackwardRows> weights(params_, item, step, step.first_query(), masked,
                                                        item.first_key + warp_row(), scores, log2_sum);
      shared_.q_ring.release(turn_);
      Barrier& filled = shared_.weight_ring.acquire(turn_);
      hand_over(weights.slopes(), shared_.weights[shared_.weight_ring.stage(turn_)]);
      filled.arrive();
      multiply_add<T>(grad_v, weights.kept, columns(shared_.grad_out[shared_.grad_out_ring.wait(turn_)]));
      end_step<kFirst>(grad_v, shared_.grad_out_ring, add_previous);
    });
    write_grad_v<T>(params_, item.work, item.first_key + warp_row(), grad_v);
  }

  __device__ __forceinline__ void compute_grad_k(const typename Block::Item& item) {
    Accumulator<kDim> grad_k{};
    this->for_each_step(item, [&]<bool kFirst>(const BackwardStep&, bool, const auto& add_previous) {
      const uint32_t stage = shared_.grad_out_ring.wait(turn_);
      Accumulator<kBackwardRows> grad_weights;
      multiply<T>(grad_weights, rows(shared_.v), rows(shared_.grad_out[stage]));
      finish(grad_weights);
      shared_.grad_out_ring.release(turn_);
      shared_.q_ring.wait(turn_);
      const auto slopes = take_over<Fragment<T, kBackwardRows>>(shared_.weights[shared_.weight_ring.wait(turn_)]);
      const auto grad_scores =
          score_gradients<kGeneral>(params_, slopes, grad_weights, PerColumn(shared_.row_terms[stage].delta));
      shared_.weight_ring.release(turn_);
      this->publish_grad_scores(grad_scores, 0);
      multiply_add<T>(grad_k, grad_scores, columns(shared_.q[stage]));
      end_step<kFirst>(grad_k, shared_.q_ring, add_previous);
    });
    write_grad_k<T>(params_, item.work, item.first_key + warp_row(), grad_k);
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1)
    backward_sm90(const __grid_constant__ BackwardParams params, const __grid_constant__ Maps maps) {
  Kernel(params, maps);
}

template <int kKeyDim, int kValueDim>
cudaError_t launch_backward_kernel(const BackwardParams& params, cudaStream_t stream) {
  return with_variant(params, [&]<class T, bool kGeneral>() {
    using Kernel = std::conditional_t<BackwardBlock<T, kKeyDim, kValueDim>::kWide, WideBackward<T, kKeyDim, kGeneral>,
                                      Backward<T, kKeyDim, kValueDim, kGeneral>>;
    Maps maps{};
    const HeadShape out_shape{params.geometry.q_tokens, params.sizes.q_heads, params.sizes.value_dim,
                              params.geometry.dilation};
    TORCHWELD_TRY(make_maps(maps, params, {kBackwardRows}, {Kernel::kKeys, Kernel::kKeySlab}));
    TORCHWELD_TRY(make_head_map(maps.grad_out, params.grad_out, out_shape, {kBackwardRows}));
    return launch(backward_sm90<Kernel>, {params.plan.schedule.blocks, kThreads, sizeof(typename Kernel::Shared)},
                  stream, params, maps);
  });
}

}  // namespace torchweld::attention
