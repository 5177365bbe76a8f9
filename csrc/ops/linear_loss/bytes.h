// Typed views of a buffer of bytes.
#pragma once

#include "ops/common/tensors.h"

namespace torchweld::linear_loss {

// `bytes` is contiguous, and `offset` counts from its start.
inline Tensor view_of(const Tensor& bytes, int64_t offset, at::ScalarType dtype, at::IntArrayRef shape) {
  const auto element = static_cast<int64_t>(c10::elementSize(dtype));
  const int64_t size = c10::multiply_integers(shape) * element, start = bytes.storage_offset() + offset;
  if (!bytes.is_cuda() || start % element != 0 || offset + size > bytes.numel())
    return bytes.narrow(0, offset, size).view(dtype).view(shape);
  // Each of those operators costs the host about a microsecond, and a small call makes a dozen such views.
  const Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(bytes.storage()), bytes.key_set(),
                                                               c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  view.unsafeGetTensorImpl()->set_storage_offset(start / element);
  return view;
}

}  // namespace torchweld::linear_loss
