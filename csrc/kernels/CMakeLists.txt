# libtorchweld_kernels.a, which depends on neither torch nor Python. scripts/kernel_cache.py keeps it between builds.
option(TORCHWELD_LINEINFO "Keep source lines in the kernels, for profilers" OFF)
set(TORCHWELD_RECIPE "" CACHE STRING "A digest of the compilers and their settings")

set(CMAKE_CUDA_FLAGS_RELEASE "-O3")  # without NDEBUG: index checks are device-side assertions
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# CMake 3.25 drops CUDA_STANDARD 20 without a word.
add_compile_options(-std=c++20 --expt-relaxed-constexpr -Xfatbin=-compress-all
                    $<$<BOOL:${TORCHWELD_LINEINFO}>:-lineinfo>)
# No source reads this. It makes a lasting build folder recompile after a change that Ninja cannot see, such as an
# upgrade of nvcc in place, so that stale objects never reach the cache.
add_compile_definitions(TORCHWELD_RECIPE=${TORCHWELD_RECIPE})
if(TORCHWELD_STRICT)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${PROJECT_SOURCE_DIR}/scripts/strict-nvcc)
endif()

file(GLOB_RECURSE generic_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cu)
set(hopper_sources ${generic_sources})
list(FILTER generic_sources EXCLUDE REGEX "/sm90/")
list(FILTER hopper_sources INCLUDE REGEX "/sm90/")

# An op's own flags live in its folder, so that changing them outdates its entry in tests/gpu-record.json.
file(GLOB op_flags */flags.cmake)
foreach(flags IN LISTS op_flags)
  include(${flags})
endforeach()

add_library(torchweld_kernels STATIC ${generic_sources})
list(TRANSFORM TORCHWELD_ARCHS APPEND -real OUTPUT_VARIABLE generic_archs)
set_target_properties(torchweld_kernels PROPERTIES CUDA_ARCHITECTURES "${generic_archs};${lowest_arch}-virtual")

if(90 IN_LIST TORCHWELD_ARCHS)
  add_library(hopper_kernels OBJECT ${hopper_sources})
  set_target_properties(hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_sources(torchweld_kernels PRIVATE $<TARGET_OBJECTS:hopper_kernels>)
endif()
