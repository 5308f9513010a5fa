// What CUDA C++ has built in, for g++. threads.cpp runs the threads.

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define memcpy __builtin_memcpy

struct Index { unsigned x; };
extern Index threadIdx, blockIdx;

extern "C" {
void __syncthreads();
void exchange(void* value, int bytes, int distance);

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(exp) UNARY(expm1) UNARY(log)
UNARY(exp2)
UNARY(log1p) UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos)
UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) BINARY(fmod) BINARY(pow) BINARY(atan2) BINARY(copysign)
double fma(double, double, double);
float fmaf(float, float, float);
}

template <typename T> T __shfl_xor_sync(unsigned, T x, int distance) { exchange(&x, sizeof x, distance); return x; }
template <typename T> T atomicAdd(T* place, T x) { T old = *place; *place += x; return old; }
template <typename T> T atomicCAS(T* place, T expected, T x) { T old = *place; if (old == expected) *place = x; return old; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float float_of_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short half_of_float(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }

template <typename T> void call(void (*kernel)(T), const void* words) { T given; memcpy(&given, words, sizeof given); kernel(given); }
#define ENTRY(kernel) extern "C" void enter_##kernel(const void* words) { call(kernel, words); }
