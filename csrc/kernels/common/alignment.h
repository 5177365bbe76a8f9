// How the rows of a call's large tensors lie against 16-byte boundaries. Results are dense, and start on one.
#pragma once

#include <cstdint>

#include "kernels/common/integer.h"

namespace torchweld {

enum class Alignment {
  kAligned,  // every row starts and ends on a boundary
  kInPhase,  // every row starts as far past a boundary as the result's row does: its phase
  kAny,
};

// In elements, for a dense matrix.
TORCHWELD_HOST_DEVICE int phase_of(int64_t row, int width, int element_bytes) {
  return static_cast<uint32_t>(row) * width % (16 / element_bytes);
}

// The columns from the boundary before a row to its end, at most.
constexpr int width_with_phase(int width, int element_bytes) {
  const int vector = 16 / element_bytes, step = width & -width;
  return step >= vector ? width : width + vector - step;
}

// Collects what is known of a call's tensors.
class AlignmentOfRows {
 public:
  AlignmentOfRows(int64_t width, int element_bytes) : width_(width), element_bytes_(element_bytes) {}

  // `gap` is any further distance that comes between some of the rows.
  void add(const void* data, int64_t row_stride, int64_t gap = 0) {
    offsets_ |= reinterpret_cast<uintptr_t>(data) | ((row_stride - width_) | gap) * element_bytes_;
  }

  Alignment alignment() const {
    if (offsets_ % 16 != 0) return Alignment::kAny;
    return width_ * element_bytes_ % 16 == 0 ? Alignment::kAligned : Alignment::kInPhase;
  }

 private:
  int64_t width_;
  int element_bytes_;
  uint64_t offsets_ = 0;
};

// Calls `function.operator()<alignment>()`.
template <class Function>
auto with_alignment(Alignment alignment, const Function& function) {
  if (alignment == Alignment::kAligned) return function.template operator()<Alignment::kAligned>();
  return alignment == Alignment::kInPhase ? function.template operator()<Alignment::kInPhase>()
                                          : function.template operator()<Alignment::kAny>();
}

}  // namespace torchweld
