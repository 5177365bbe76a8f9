// Argument checks. Each message names the op, the argument, what is accepted and what came.
#pragma once

#include <optional>
#include <string_view>

#include "ops/common/tensors.h"

namespace torchweld {

class Checks {
 public:
  // Every other tensor must lie on the device of `leader`, which must be floating.
  Checks(std::string_view op, std::string_view leader_name, const Tensor& leader);

  // For the one op that also takes float8_e4m3fn.
  static Checks of_float8(std::string_view op, std::string_view leader_name, const Tensor& leader);

  void floating(std::string_view name, const Tensor& tensor) const;
  void indices(std::string_view name, const Tensor& tensor) const;
  void dtype(std::string_view name, const Tensor& tensor, at::ScalarType expected) const;
  // A small optional operand, such as a weight or a gate: the leader's dtype, or float32 mixed with a 16-bit one.
  void parameter(std::string_view name, const OptionalTensor& tensor, c10::SymIntArrayRef expected_shape,
                 std::string_view axes) const;
  void rank(std::string_view name, const Tensor& tensor, int64_t expected, std::string_view axes) const;
  void shape(std::string_view name, const Tensor& tensor, c10::SymIntArrayRef expected, std::string_view axes) const;

  // The dtype and shape of a tensor that a private op is handed back, such as a gradient.
  void matches(std::string_view name, const Tensor& tensor, at::ScalarType expected_dtype,
               c10::SymIntArrayRef expected_shape) const;

  // The bounds of sequences that are packed along the tokens of one batch entry. Their values are checked where used.
  void packing(std::string_view name, const Tensor& bounds, const c10::SymInt& batch) const;

  // Each head of `narrow` must serve equally many, and at least one, of `wide`.
  void head_groups(std::string_view wide, const c10::SymInt& wide_heads, std::string_view narrow,
                   const c10::SymInt& narrow_heads) const;

  // Real options. One that is None passes.
  void positive(std::string_view name, std::optional<double> value) const;
  void at_least_zero(std::string_view name, double value) const;
  void finite(std::string_view name, std::optional<double> value) const;

  template <class... Parts>
  void that(bool holds, const Parts&... message) const {
    TORCH_CHECK_VALUE(holds, op_, ": ", message...);
  }

  template <class... Parts>
  void that(const c10::SymBool& holds, const Parts&... message) const {
    that(holds.expect_true(__FILE__, __LINE__), message...);
  }

 private:
  Checks(std::string_view op, std::string_view leader_name, at::Device device, at::ScalarType dtype)
      : op_(op), leader_name_(leader_name), device_(device), dtype_(dtype) {}

  void device(std::string_view name, const Tensor& tensor) const;
  void within(std::string_view name, double value, std::string_view kind, double least) const;

  std::string_view op_, leader_name_;
  at::Device device_;
  at::ScalarType dtype_;
};

// For a check of tensors' values. On the CPU it raises; elsewhere the device asserts, so that the host need not wait.
void require_all(const Tensor& holds, const std::string& message);

}  // namespace torchweld
