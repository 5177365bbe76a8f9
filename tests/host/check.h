// The host tests need no framework: each is a program that exits with an error at the first failed check.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <source_location>

inline void check(bool holds, const char* claim, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: not true: %s\n", where.file_name(), where.line(), claim);
  std::exit(1);
}
