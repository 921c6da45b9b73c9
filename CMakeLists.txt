# Upstream's PyTorch extension, with the defines and flags of upstream's own build.
# build_tools/extension.py runs this, and sets the variables that are not set here.

cmake_minimum_required(VERSION 3.16)
project(transformer_engine_torch LANGUAGES CXX)

file(GLOB_RECURSE sources "${UPSTREAM_DIR}/csrc/*.cpp")
add_library(extension MODULE ${sources})

# Most of a source's compile time goes into PyTorch's headers, which a batch reads only once.
set_target_properties(extension PROPERTIES
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 9
  OUTPUT_NAME transformer_engine_torch
  PREFIX ""
  DEFINE_SYMBOL ""
  SKIP_BUILD_RPATH ON)

target_include_directories(extension PRIVATE
  ${CUDA_INCLUDE_DIRS}
  "${UPSTREAM_DIR}/common_headers"
  "${UPSTREAM_DIR}/common_headers/common"
  "${UPSTREAM_DIR}/common_headers/common/include"
  "${UPSTREAM_DIR}/csrc"
  ${TORCH_INCLUDE_DIRS}
  ${PYTHON_INCLUDE_DIR})
target_compile_definitions(extension PRIVATE
  TORCH_API_INCLUDE_EXTENSION_H
  TORCH_EXTENSION_NAME=transformer_engine_torch
  USE_C10D_NCCL)
# SHELL: keeps CMake from dropping a repeated flag, where the last one must win.
target_compile_options(extension PRIVATE
  "SHELL:${PYTHON_COMPILE_FLAGS}" ${TORCH_COMPILE_FLAGS} "SHELL:-O3 -fvisibility=hidden")
target_link_options(extension PRIVATE "SHELL:${PYTHON_LINK_FLAGS}")
# The core library is not linked: Python loads it first, with its symbols global.
target_link_directories(extension PRIVATE ${TORCH_LIBRARY_DIRS})
target_link_libraries(extension PRIVATE c10 torch torch_cpu torch_python)

# These let BOLT rewrite the binary.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-fno-reorder-blocks-and-partition HAS_NO_PARTITION)
target_compile_options(extension PRIVATE
  -fno-jump-tables $<$<BOOL:${HAS_NO_PARTITION}>:-fno-reorder-blocks-and-partition>)
target_link_options(extension PRIVATE -Wl,--emit-relocs -Wl,-z,now)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  target_compile_options(extension PRIVATE -mno-fix-cortex-a53-835769 -mno-fix-cortex-a53-843419)
  target_link_options(extension PRIVATE -mno-fix-cortex-a53-843419)
endif()

if(NVTE_BUILD_DEBUG)
  target_compile_options(extension PRIVATE "SHELL:-g -UNDEBUG")
else()
  target_compile_options(extension PRIVATE -g0)
endif()
if(NVTE_WITH_NCCL_EP)
  target_compile_definitions(extension PRIVATE NVTE_WITH_NCCL_EP USE_NCCL)
endif()
if(NVTE_WITH_CUBLASMP)
  target_compile_definitions(extension PRIVATE NVTE_WITH_CUBLASMP)
endif()
if(NVTE_UB_WITH_MPI)
  target_compile_definitions(extension PRIVATE NVTE_UB_WITH_MPI)
  target_include_directories(extension PRIVATE "${MPI_HOME}/include")
endif()
if(NVTE_ENABLE_NVSHMEM)
  target_compile_definitions(extension PRIVATE NVTE_ENABLE_NVSHMEM)
  target_include_directories(extension PRIVATE "${NVSHMEM_HOME}/include")
  target_link_directories(extension PRIVATE "${NVSHMEM_HOME}/lib")
  target_link_libraries(extension PRIVATE nvshmem_host)
endif()
