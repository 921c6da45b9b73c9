# Small libraries that stand in for what NVIDIA's core library links to but never calls.
# transformer_engine/_cuda_libraries.py loads each of them only where the real thing is missing.

cmake_minimum_required(VERSION 3.16)
project(transformer_engine_stand_ins LANGUAGES CXX)

add_library(grouped_gemm_stand_in SHARED grouped_gemm.cpp)

# These have the names of cuDNN's engines, which may need a GPU driver in order to load.
foreach(engine cudnn_engines_precompiled cudnn_engines_runtime_compiled)
  add_library(${engine} SHARED empty.cpp)
  set_target_properties(${engine} PROPERTIES SUFFIX ".so.9")
endforeach()
