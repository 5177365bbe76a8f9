#include "ops/common/checks.h"

namespace torchweld {
namespace {

// Options are multiplied and inverted in float32, where a larger one would turn results into NaN or 0.
constexpr double kLargestNumber = 1e30;

std::string python_name(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

}  // namespace

Checks::Checks(std::string_view op, std::string_view leader_name, const Tensor& leader)
    : Checks(op, leader_name, leader.device(), leader.scalar_type()) {
  floating(leader_name, leader);
}

Checks Checks::of_float8(std::string_view op, std::string_view leader_name, const Tensor& leader) {
  return {op, leader_name, leader.device(), at::kBFloat16};  // that of the results, which parameters go by
}

void Checks::device(std::string_view name, const Tensor& tensor) const {
  that(tensor.device() == device_, name, " must be on the device of ", leader_name_, ", ", device_, ", but is on ",
       tensor.device());
}

void Checks::floating(std::string_view name, const Tensor& tensor) const {
  device(name, tensor);
  const at::ScalarType type = tensor.scalar_type();
  TORCH_CHECK_TYPE(type == at::kBFloat16 || type == at::kHalf || type == at::kFloat || type == at::kDouble, op_, ": ",
                   name, " must be bfloat16, float16, float32 or float64, but is ", python_name(type));
}

void Checks::indices(std::string_view name, const Tensor& tensor) const {
  device(name, tensor);
  const at::ScalarType type = tensor.scalar_type();
  TORCH_CHECK_TYPE(type == at::kInt || type == at::kLong, op_, ": ", name, " must be int32 or int64, but is ",
                   python_name(type));
}

void Checks::dtype(std::string_view name, const Tensor& tensor, at::ScalarType expected) const {
  device(name, tensor);
  TORCH_CHECK_TYPE(tensor.scalar_type() == expected, op_, ": ", name, " must be ", python_name(expected), " for this ",
                   leader_name_, ", but is ", python_name(tensor.scalar_type()));
}

void Checks::parameter(std::string_view name, const OptionalTensor& tensor, c10::SymIntArrayRef expected_shape,
                       std::string_view axes) const {
  if (!is_given(tensor)) return;
  floating(name, *tensor);
  const bool mixed_precision = c10::elementSize(dtype_) * tensor->element_size() == 4 * 2;
  if (!mixed_precision) dtype(name, *tensor, dtype_);
  shape(name, *tensor, expected_shape, axes);
}

void Checks::rank(std::string_view name, const Tensor& tensor, int64_t expected, std::string_view axes) const {
  that(tensor.dim() == expected, name, " must have ", expected, " dimensions, ", axes, ", but has shape ",
       tensor.sym_sizes());
}

void Checks::shape(std::string_view name, const Tensor& tensor, c10::SymIntArrayRef expected,
                   std::string_view axes) const {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  bool equal = sizes.size() == expected.size();
  for (size_t axis = 0; equal && axis < sizes.size(); ++axis) {
    equal = sizes[axis].sym_eq(expected[axis]).expect_true(__FILE__, __LINE__);
  }
  that(equal, name, " must have shape ", axes, axes.empty() ? "" : " = ", expected, ", but has shape ", sizes);
}

void Checks::matches(std::string_view name, const Tensor& tensor, at::ScalarType expected_dtype,
                     c10::SymIntArrayRef expected_shape) const {
  dtype(name, tensor, expected_dtype);
  shape(name, tensor, expected_shape, "");
}

void Checks::packing(std::string_view name, const Tensor& bounds, const c10::SymInt& batch) const {
  indices(name, bounds);
  rank(name, bounds, 1, "[sequences + 1]");
  that(bounds.sym_size(0).sym_gt(0), name, " must start with 0, but is empty");
  that(batch.sym_eq(1), name, " needs a batch of 1, but got ", batch);
}

void Checks::head_groups(std::string_view wide, const c10::SymInt& wide_heads, std::string_view narrow,
                         const c10::SymInt& narrow_heads) const {
  const bool grouped = narrow_heads == 0 ? wide_heads == 0 : wide_heads > 0 && wide_heads % narrow_heads == 0;
  that(grouped, "the heads of ", wide, " must be a multiple of the ", narrow_heads, " heads of ", narrow, ", but are ",
       wide_heads);
}

void Checks::positive(std::string_view name, std::optional<double> value) const {
  if (value) within(name, *value, "positive and finite", 1 / kLargestNumber);
}

void Checks::at_least_zero(std::string_view name, double value) const {
  within(name, value, "finite and at least 0", 0);
}

void Checks::finite(std::string_view name, std::optional<double> value) const {
  if (value) within(name, *value, "finite", -kLargestNumber);
}

void Checks::within(std::string_view name, double value, std::string_view kind, double least) const {
  that(value >= least && value <= kLargestNumber, name, " must be ", kind, ", in [", least, ", ", kLargestNumber,
       "], but got ", value);
}

void require_all(const Tensor& holds, const std::string& message) {
  if (holds.is_cpu()) {
    TORCH_CHECK_VALUE(holds.all().item<bool>(), message);
  } else {
    at::_assert_async(holds.all(), message);
  }
}

}  // namespace torchweld
