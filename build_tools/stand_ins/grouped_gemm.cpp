// The one function that NVIDIA's core library needs, and that cuBLAS lacks before release 13.2.

constexpr int CUBLAS_STATUS_NOT_SUPPORTED = 15;

// The real function takes arguments. C's calling convention lets this one ignore them.
extern "C" int cublasLtGroupedMatrixLayoutInit_internal() { return CUBLAS_STATUS_NOT_SUPPORTED; }
