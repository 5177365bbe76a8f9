// What the Python bindings may ask of the op library. No torch here, so the bindings compile in seconds.
#pragma once

#include <functional>
#include <string>

#include "ops/common/backends.h"

namespace torchweld {

// Answers for the op that `call_on_meta_tensors` calls, as if its tensors lay on `target`.
TORCHWELD_EXPORT Selection explain(const std::function<void()>& call_on_meta_tensors, const Target& target);

// Until a handler is set, backend warnings go through TORCH_WARN.
using WarningHandler = void (*)(const std::string&);
TORCHWELD_EXPORT void set_warning_handler(WarningHandler handler);

// What a forward call does with its selection's warning.
TORCHWELD_EXPORT void warn_once(const std::string& warning);

// Lets each warning be given once more.
TORCHWELD_EXPORT void forget_warnings();

}  // namespace torchweld
