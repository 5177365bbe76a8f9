// TMA loads that land at the same address in several blocks of a cluster.
#pragma once

#include "kernels/common/sm90/tma.cuh"

namespace torchweld::sm90 {

// Head 0 of one span of a HeadMap, addressed as in a SpanView.
class MulticastView {
 public:
  __device__ __forceinline__ MulticastView(const HeadMap& map, const TokenSpan& span)
      : descriptor_(&map.descriptor),
        origin_(map.axis_length - span.length),
        offset_(span.batch * map.batch_bytes + (span.first - origin_ * map.dilation) * map.token_bytes) {}

  // `blocks` has a bit for each rank that gets the box. Each one's own barrier counts its bytes.
  __device__ __forceinline__ void load_box(uint32_t destination, int token, int feature, Barrier& barrier,
                                           uint16_t blocks) const {
    const int low = offset_ % (uint64_t{1} << kHighOffsetShift) >> kLowOffsetShift, high = offset_ >> kHighOffsetShift;
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
        "[%1, {%2, 0, %3, %4, %5}], [%6], %7;" ::"r"(destination),
        "l"(descriptor_), "r"(feature), "r"(origin_ + token), "r"(low), "r"(high), "r"(barrier.address()), "h"(blocks)
        : "memory");
  }

 private:
  const CUtensorMap* descriptor_;
  int origin_;
  uint64_t offset_;
};

}  // namespace torchweld::sm90
