#pragma once

#include "ops/attention/args.h"
#include "ops/common/cuda.h"

namespace torchweld::attention {

// A call's Geometry with its bounds as the kernels read them. It owns the copies that this may need.
class DeviceGeometry {
 public:
  explicit DeviceGeometry(const Args& args)
      : cu_seqlens_q_(contiguous_or_undefined(args.cu_seqlens_q)),
        cu_seqlens_k_(contiguous_or_undefined(args.cu_seqlens_k)),
        seqused_k_(contiguous_or_undefined(args.seqused_k)),
        leftpad_k_(contiguous_or_undefined(args.leftpad_k)),
        geometry_(args.geometry()) {
    geometry_.cu_seqlens_q = any_indices(cu_seqlens_q_);
    geometry_.cu_seqlens_k = any_indices(cu_seqlens_k_);
    geometry_.seqused_k = any_indices(seqused_k_);
    geometry_.leftpad_k = any_indices(leftpad_k_);
  }

  const Geometry& get() const { return geometry_; }

 private:
  Tensor cu_seqlens_q_, cu_seqlens_k_, seqused_k_, leftpad_k_;
  Geometry geometry_;
};

}  // namespace torchweld::attention
